import pytest

from gpupool import GPUPoolExecutor
from tests.support.cells import cell  # noqa: F401
from tests.support.notices import notices  # noqa: F401
from tests.support.pools import new_pool  # noqa: F401


@pytest.fixture(scope="module")
def on_cpu():
    """One worker whose arguments stay in the memory that they came in."""
    with GPUPoolExecutor(1, devices="cpu") as executor:
        yield executor
