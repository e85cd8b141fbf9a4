from tests.support.cells import cell, new_module  # noqa: F401
from tests.support.pools import new_pool  # noqa: F401
from tests.support.predictors import serve  # noqa: F401
