"""Pinning, from a caller that has never initialised CUDA and from one that has."""

from pathlib import Path

import pytest

from tests.support.checks import assert_passes, checks_in

pytestmark = pytest.mark.gpu

WITHOUT_CUDA = Path(__file__).parent / "programs" / "without_cuda.py"
WITH_CUDA = Path(__file__).parent / "programs" / "with_cuda.py"


@pytest.mark.parametrize("name", checks_in(WITHOUT_CUDA))
def test_a_caller_that_never_initialises_cuda(name):
    assert_passes(WITHOUT_CUDA, name)


@pytest.mark.parametrize("name", checks_in(WITH_CUDA))
def test_a_caller_that_uses_cuda_itself(name):
    assert_passes(WITH_CUDA, name)
