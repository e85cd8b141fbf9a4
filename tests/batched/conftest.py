from tests.support.cells import cell  # noqa: F401
from tests.support.pools import new_pool  # noqa: F401
from tests.support.predictors import fork, serve  # noqa: F401
