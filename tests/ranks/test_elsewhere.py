"""Where `ranks` cannot work, `options` says so, and what to use instead."""

import pytest

from gpupool._launch.backend import LocalBackend
from tests.support.skips import windows_only


@pytest.mark.also_ray
def test_a_cluster_refuses_it(solo):
    if isinstance(solo._pool.backend, LocalBackend):
        pytest.skip("this pool is on one machine")
    with pytest.raises(NotImplementedError, match=r"ranks=1 belongs to one machine.*run_all"):
        solo.options(ranks=1)


@pytest.mark.also_windows
@windows_only
def test_windows_refuses_it(solo):
    with pytest.raises(NotImplementedError, match=r"ranks=1 does not work on Windows.*run_all"):
        solo.options(ranks=1)
