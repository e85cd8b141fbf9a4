import contextlib
import gc
import importlib.util
import threading

import pytest

from benchmarks import isolation
from tests.ray import nodes as cluster_nodes
from tests.support.gates import eventually


@pytest.fixture(scope="session", autouse=True)
def nodes():
    """Two nodes, with a GPU each in Ray's books, and a session on them."""
    if not isolation.is_inside():
        pytest.skip(cluster_nodes.OUTSIDE)
    if importlib.util.find_spec("ray") is None:
        pytest.skip("needs Ray")
    with (
        cluster_nodes.connected(gpus=1, store=cluster_nodes.SMALL_STORE) as nodes,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("CLUSTER_UNDER_TEST", nodes.address)
        yield nodes


def make_pool(max_workers=1, *, devices="cpu", **options):
    from gpupool.ray import RayGPUPoolExecutor

    return RayGPUPoolExecutor(max_workers=max_workers, devices=devices, **options)


# Autouse puts it before `gates`, so the gates open before these pools are waited for.
@pytest.fixture(autouse=True)
def new_pool():
    with contextlib.ExitStack() as stack:

        def make(*arguments, **options):
            executor = make_pool(*arguments, **options)
            stack.callback(executor.shutdown, cancel_futures=True)
            return executor

        yield make


@pytest.fixture(scope="module")
def pool():
    """One CPU worker on each node."""
    with make_pool(None) as executor:
        yield executor


@pytest.fixture
def pretend_gpus(monkeypatch):
    """Pools reserve Ray's GPUs as ever, and their workers compute on the CPU."""
    from gpupool._ray.caller import backend

    setup = backend.Setup
    monkeypatch.setattr(backend, "Setup", lambda *fields: setup(*fields)._replace(gpu_index=None))


@pytest.fixture
def shut_down_without_room(monkeypatch):
    """Shuts down a pool that has a worker waiting for room. That worker must end because it was asked to.

    One that did not would hold the shutdown up until a deadline: the one to kill it, or the one to leave its thread.
    """
    from gpupool._ray.caller.process import RemoteProcess

    init, kill = RemoteProcess.__init__, RemoteProcess.kill
    listeners, killed_while_waiting = [], []

    def watched_init(process, *arguments, **options):
        init(process, *arguments, **options)
        listeners.append(process.thread)

    def watched_kill(process):
        if not (process.channel.is_open or process.has_ended()):
            killed_while_waiting.append(process)
        kill(process)

    def shut_down(executor, **options):
        executor.shutdown(**options)
        assert killed_while_waiting == []
        assert listeners and not any(listener.is_alive() for listener in listeners)

    monkeypatch.setattr(RemoteProcess, "__init__", watched_init)
    monkeypatch.setattr(RemoteProcess, "kill", watched_kill)
    return shut_down


@pytest.fixture(scope="module", autouse=True)
def nothing_left_in_ray(nodes):
    """Each file of tests ends with no actor, reservation, stored object or thread of gpupool's."""
    yield
    import ray

    def left():
        gc.collect()
        free, total = ray.available_resources(), ray.cluster_resources()
        return [
            *(name for name in ("CPU", "GPU") if free.get(name) != total.get(name)),
            *cluster_nodes.hosts(),
            *(thread for thread in threading.enumerate() if thread.name.startswith("gpupool")),
            *([f"{stored} bytes stored"] if (stored := cluster_nodes.stored_bytes()) else []),
        ]

    try:
        eventually(lambda: not left(), patience=20)
    except AssertionError:
        pytest.fail(f"left behind: {left()}")
