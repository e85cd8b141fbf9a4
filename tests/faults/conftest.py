from tests.support.pools import new_pool  # noqa: F401
