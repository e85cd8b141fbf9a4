"""A pytest plugin that gives the other suites a `RayGPUPoolExecutor` wherever they ask for a `GPUPoolExecutor`."""

import collections
import fnmatch

import psutil
import pytest

import gpupool
from benchmarks import isolation
from gpupool._ray.caller import backend
from gpupool._ray.caller.reservation import Reservation
from gpupool.ray import RayGPUPoolExecutor
from tests.ray import nodes

# Patterns for the tests that do not apply to a cluster, by reason.
SKIPS = {
    "it makes its pools in a program of its own, as test_sessions.py does for a cluster": [
        "contract/test_scripts.py::*",
    ],
    "Ray chooses the devices, so a list of them is refused": [
        "contract/test_workers.py::test_a_bad_argument_is_refused_at_once[[]{'devices': 2}*",
        "contract/test_workers.py::test_workers_are_counted_and_ranked[[]{'devices': [[]*",
    ],
    "a cluster has a CPU worker for each node": [
        "contract/test_workers.py::test_without_a_gpu_the_default_is_one_cpu_worker_and_cuda_is_refused",
        "contract/test_workers.py::test_workers_are_counted_and_ranked[[]{'devices': 'cpu'}*",
    ],
    "each node's workers split its cores, and these two nodes have the same ones": [
        "contract/test_workers.py::test_workers_split_the_cores",
    ],
    "workers take their node's environment": [
        "contract/test_workers.py::test_workers_take_the_environment_that_the_caller_has_now",
    ],
    "a group that spans nodes listens on the cluster's network": [
        "contract/test_run_all.py::test_a_group_listens_on_this_machine_only",
    ],
    "each device has its own fork server, so two pools do not share one": [
        "faults/test_deaths.py::test_a_dead_fork_server_is_replaced",
    ],
    "it expects the caller's own pages, and a node has a copy of them": [
        "sharing/test_snapshots.py::*travels_as_a_handle*",
        "sharing/test_snapshots.py::test_a_handle_works_as_a_global_*",
        "sharing/test_snapshots.py::test_a_map_over_slices_reads_each_in_place",
        "sharing/test_snapshots.py::test_it_outlives_workers_and_pools_*",
        "sharing/test_snapshots.py::test_the_memory_is_freed_when_a_worker_is_last_to_let_go[[]False]",
    ],
    "writable sharing belongs to one machine": ["sharing/test_snapshots.py::test_the_memory_is_freed_*[[]True]"],
}


if psutil.virtual_memory().available < 24 << 30:
    SKIPS["it needs 24 GB free, since both nodes' copies are on this machine"] = ["contract/*over_two_gibibytes"]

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
    for reason, patterns in SKIPS.items():
        for item in items:
            if any(fnmatch.fnmatch(item.nodeid, f"tests/{pattern}") for pattern in patterns):
                item.add_marker(pytest.mark.skip(reason))


@pytest.fixture(scope="session", autouse=True)
def two_nodes():
    from tests.conftest import has_gpu

    # Several pools are open at once and each reserves its own GPU, so Ray has several. A pool sees the one there is.
    count = backend._count
    with nodes.connected(gpus=4 if has_gpu() else 0, store=5 << 30), pytest.MonkeyPatch.context() as patch:
        patch.setattr(backend, "_count", lambda of, kind: min(count(of, kind), 1 if kind == "GPU" else 1000))
        yield
        _idle.clear()
