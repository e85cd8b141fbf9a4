"""A pytest plugin that gives the other suites a `RayGPUPoolExecutor` wherever they ask for a `GPUPoolExecutor`."""

import collections
import math

import psutil
import pytest

import gpupool
from benchmarks import isolation
from gpupool._ray.caller import backend
from gpupool._ray.caller.reservation import Reservation
from gpupool.ray import RayGPUPoolExecutor
from tests.ray import nodes

# Hosts between pools, by their arguments.
_idle = collections.defaultdict(collections.deque)


class Routed(RayGPUPoolExecutor):
    def __init__(self, max_workers=None, **options):
        super().__init__(max_workers=max_workers, **options)


class Reused(Reservation):
    """Hands its host on to a later pool, because a new host takes seconds to import torch. Workers are always new."""

    def _create(self):
        idle = _idle[self._arguments]
        return idle.popleft() if idle else super()._create()

    def close(self):
        *_, preload = self._arguments
        if preload:  # its own fork server would count as left behind
            super().close()
        with self._lock:
            if self._actor is not None:
                _idle[self._arguments].append(self._actor)
                self._actor = None


if not isolation.is_inside():
    raise pytest.UsageError(nodes.OUTSIDE)
# On import, which is before any conftest has taken the name.
gpupool.GPUPoolExecutor = Routed
backend.Reservation = Reused


def pytest_collection_modifyitems(items):
    free = psutil.virtual_memory().available
    for item in items:
        for mark in item.iter_markers("not_on_ray"):
            if free < mark.kwargs.get("unless_free", math.inf):
                item.add_marker(pytest.mark.skip(*mark.args))


@pytest.fixture(scope="session", autouse=True)
def two_nodes():
    from tests.conftest import has_gpu

    # Several pools are open at once and each reserves its own GPU, so Ray has several. A pool sees the one there is.
    count = backend._count
    with nodes.connected(gpus=4 if has_gpu() else 0, store=5 << 30) as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("CLUSTER_UNDER_TEST", cluster.address)
        patch.setattr(backend, "_count", lambda of, kind: min(count(of, kind), 1 if kind == "GPU" else 1000))
        yield
        _idle.clear()
