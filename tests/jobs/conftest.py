from tests.support.cells import cell, new_module  # noqa: F401
from tests.support.notices import notices  # noqa: F401
from tests.support.pools import new_pool  # noqa: F401
