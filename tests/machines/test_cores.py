"""The cores that workers keep to."""

import os
import shutil
import sys

import pytest

from gpupool._features.map_batches.cpu_pool import default_size
from gpupool._os import affinity
from tests.support.scripts import run_python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which cores a process has")
needs_two_cores = pytest.mark.skipif(sys.platform != "linux" or len(os.sched_getaffinity(0)) < 2, reason="one core")


def ranges(backend):
    assert all(setup.cores == tuple(range(setup.cores[0], setup.cores[-1] + 1)) for setup in backend.setups)
    return " ".join(f"{setup.cores[0]}-{setup.cores[-1]}" for setup in backend.setups)


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "0-31 " * 4 + "32-63 " * 4),
        ({"devices": [5, 1]}, "32-63 0-31"),
        ({"gpus_per_worker": 4}, "0-31 32-63"),
        ({"devices": [[0, 4], [1, 5]]}, "0-63 0-63"),
        ({"devices": [0, "cpu"]}, "0-31 0-63"),
        # Keeping to the node would leave the other's cores unused.
        ({"devices": [3]}, "0-63"),
        ({"devices": [0, 1, 2, 3]}, "0-63 " * 4),
        ({"devices": [0, 1, 2, 7]}, "0-63 0-63 0-63 32-63"),
    ],
    ids=str,
)
def test_a_worker_keeps_to_its_gpus_socket_where_that_costs_it_no_cores(machine, plan, arguments, expected):
    assert ranges(plan(**arguments)) == expected.strip()


def test_where_a_node_is_too_small_its_socket_will_do(new_machine, plan):
    new_machine(nodes=(1, 1, 3, 3), sockets=(0, 0, 1, 1), cores_per_node=16)
    assert ranges(plan()) == "0-31 0-31 32-63 32-63"


def test_only_the_callers_cores_are_used(machine, plan):
    machine.allowed = set(range(24, 40))
    assert ranges(plan([0, 4])) == "24-31 32-39"
    machine.allowed = set(range(8))
    assert ranges(plan([0, 4])) == "0-7 0-7"


def test_a_machine_that_does_not_say_binds_nothing(new_machine, plan):
    machine = new_machine(nodes=(-1, 1))
    assert ranges(plan()) == "0-63 32-63"
    (machine.folder / "devices/system/node/node1/distance").write_text("10")
    assert ranges(plan()) == "0-63 0-63"
    shutil.rmtree(machine.folder)
    assert ranges(plan()) == "0-63 0-63"


@pytest.mark.parametrize("threads", [None, "1"])
def test_cpu_workers_still_fill_the_machine(machine, plan, monkeypatch, threads):
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    if threads:
        monkeypatch.setenv("OMP_NUM_THREADS", threads)
    one, two = plan([0]), plan([0, 4])
    machine.allowed = set(range(32))  # as a worker finds it
    assert [default_size(setup) for setup in one.setups + two.setups] == [63, 31, 31]


def own_cores(*_):
    return sorted(os.sched_getaffinity(0))


@needs_two_cores
def test_real_workers_and_their_cpu_workers_keep_to_their_nodes(new_machine, new_pool):
    real = own_cores()[:2]
    machine = new_machine(nodes=(1, 0), cores_per_node=1)
    machine.allowed = set(real)
    for node, core in enumerate(real):
        (machine.folder / f"devices/system/node/node{node}/cpulist").write_text(str(core))
    executor = new_pool(2, devices="cuda")
    assert executor.run_all(own_cores) == [real[1:], real[:1]]
    rows = executor.map_batches(lambda batch: batch, range(4), preprocess=lambda item: str(own_cores()), batch_size=1)
    assert set(rows) <= {str(real[:1]), str(real[1:])}


PROGRAM = """
import os
allowed = os.sched_getaffinity(0)
import torch
from gpupool import GPUPoolExecutor

def cores_of_all_threads():
    torch.ones(1 << 20).exp()
    return {frozenset(os.sched_getaffinity(int(thread))) for thread in os.listdir("/proc/self/task")}

assert os.sched_getaffinity(0) < allowed, "OpenMP has bound this thread"
with GPUPoolExecutor(1, devices="cpu") as executor:
    assert executor.submit(cores_of_all_threads).result() == {frozenset(allowed)}
    assert executor.submit(torch.get_num_threads).result() == min(len(allowed), int(os.environ["CORES"]))
"""


@needs_two_cores
def test_openmp_binding_the_caller_does_not_bind_its_workers(monkeypatch):
    from gpupool._os import machine

    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert run_python("-c", PROGRAM, OMP_PROC_BIND="true", CORES=str(machine.cores())).returncode == 0


@needs_two_cores
def test_a_new_pool_has_the_callers_new_cores(new_pool):
    before = own_cores()
    assert new_pool().submit(own_cores).result() == before
    os.sched_setaffinity(0, before[-1:])
    try:
        narrow = new_pool()
    finally:
        os.sched_setaffinity(0, before)
    assert narrow.submit(own_cores).result() == before[-1:]


def test_a_variable_that_turns_binding_off_reaches_workers():
    off = {"KMP_AFFINITY": "disabled", "OMP_PROC_BIND": "FALSE"}
    assert affinity.without_binding({**off, "OMP_PLACES": "cores"}) == off
