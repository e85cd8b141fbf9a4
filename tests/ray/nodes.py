"""A Ray cluster of several nodes on this machine."""

import contextlib
import os
from unittest import mock

import psutil
import pytest
import torch

from benchmarks import isolation
from gpupool._launch.interpreter import ENTRY
from tests.support import leaks

OUTSIDE = "Ray probes an outside address, so it runs only in the network namespace that .ci/ray makes"
CPUS = 8
SMALL_STORE = 100 << 20
# So that a killed node is pronounced dead in seconds, but not one that is only short of CPU time.
_HEALTH = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 500, "health_check_failure_threshold": 4}


class Nodes:
    """Each node has `gpus` GPUs in Ray's books. All of them stand for this machine's first, if it has one."""

    def __init__(self, gpus, store):
        from ray.cluster_utils import Cluster

        if not isolation.is_inside():
            raise RuntimeError(OUTSIDE)
        self._cluster, self._gpus, self._store = Cluster(), gpus, store
        self.head = self.add(include_dashboard=False, _system_config=_HEALTH)
        self.other = self.add()
        self.address = self._cluster.address

    def add(self, variables=(), **options):
        first = os.environ.get("CUDA_VISIBLE_DEVICES", "0").partition(",")[0] or "0"
        options = {"num_cpus": CPUS, "num_gpus": self._gpus, "object_store_memory": self._store, **options}
        variables = {"CUDA_VISIBLE_DEVICES": ",".join([first] * options["num_gpus"]), **dict(variables)}
        with mock.patch.dict(os.environ, variables):
            return self._cluster.add_node(**options)

    def kill(self, node):
        """As a power cut would: no process of the node gets to report the end of another."""
        first = psutil.Process(raylet(node))
        processes = [first, *first.children(recursive=True)]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for process in processes:
                with contextlib.suppress(psutil.NoSuchProcess):
                    action(process)
        self._cluster.remove_node(node, allow_graceful=False)

    def close(self):
        self._cluster.shutdown()


@contextlib.contextmanager
def connected(gpus, store):
    import ray

    with contextlib.closing(Nodes(gpus, store)) as nodes, pytest.MonkeyPatch.context() as patch:
        # Or Ray replaces `print`, and a worker that is sent it imports Ray, which logs its failed probe.
        patch.setenv("RAY_TQDM_PATCH_PRINT", "0")
        ray.init(nodes.address, logging_level="ERROR")
        # A process's first store opens a pipe of libuv's, which stays.
        torch.distributed.TCPStore("127.0.0.1", 0, None, True, wait_for_workers=False)
        patch.setattr(leaks, "workers", workers)
        patch.setattr(leaks, "descriptors", descriptors)
        try:
            yield nodes
        finally:
            ray.shutdown()


def workers():
    """The process ids of all that descends from the fork servers of any node."""
    pids = set()
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if f"{ENTRY}.forkserver" in " ".join(process.cmdline()):
                pids.update(child.pid for child in process.children(recursive=True))
    return pids


_all_descriptors = leaks.descriptors


def descriptors():
    """Without those that Ray opens as it goes and closes in its own time: connections, logs and its store."""
    rays = "socket:", "anon_inode:", "/dev/shm/plasma", os.environ["RAY_TMPDIR"]
    return {name for name in _all_descriptors() if not name.startswith(rays)}


def hosts():
    """The processes of gpupool's actors."""
    found = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "".join(process.cmdline()).startswith("ray::DeviceActor"):
                found.append(process)
    return found


def host_of(worker):
    """A worker's parent is a fork server, whose parent is an actor, whose parent is a node's raylet."""
    return psutil.Process(worker).parent().parent()


def raylet_of(worker):
    return host_of(worker).ppid()


def raylet(node):
    return node.all_processes["raylet"][0].process.pid


def stored_bytes():
    """In the object stores of all nodes."""
    import ray

    return ray.cluster_resources()["object_store_memory"] - ray.available_resources().get("object_store_memory", 0)
