"""`devices="free"`, on a simulated machine. Its reservations are real."""

import _thread
import os
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpupool import GPUPoolError
from gpupool._internals import of_torch
from gpupool._os.ipc import name_lock
from tests.machines.simulated import CUDA
from tests.support.gates import eventually
from tests.support.scripts import environment
from tests.support.skips import needs_fork

GB = 1 << 30


def taken(backend):
    return " ".join(device.removeprefix("cuda:") for device in backend.devices)


def occupy(machine, *indices):
    for index in indices:
        machine.cards[index].computing[4000 + index] = GB


def lock_name(card):
    """Other versions of gpupool on the machine must agree on it."""
    return f"gpupool-gpu-{card.uuid}"


@pytest.mark.parametrize(
    ("use", "is_free"),
    [
        ({"computing": {77: GB}}, False),
        ({"computing": {77: 0}}, False),
        ({"hidden": 300 << 20}, False),
        ({"drawing": {5: GB}}, True),
        ({"drawing": {5: GB}, "hidden": GB}, False),
        ({"drawing": {5: 20 * GB}}, False),
        ({"drawing": {5: None}, "computing": {5: None}, "hidden": GB}, True),
        ({"drawing": {5: None}, "computing": {5: None, 77: None}}, False),
        ({"error": 15}, False),
    ],
    ids=["job", "starting job", "hidden", "desktop", "desktop+hidden", "renderer", "Windows", "Windows+job", "lost"],
)
def test_what_counts_as_use(machine, nvml, plan, use, is_free):
    vars(machine.cards[0]).update(use)
    assert taken(plan("free", max_workers=1)) == ("0" if is_free else "1")


@pytest.mark.parametrize(
    ("options", "expected", "left"),
    [
        ({}, "1 2 4 5 7", ""),
        ({"max_workers": 2}, "1 2", "4 5 7"),
        ({"max_workers": 6}, "1 2 4 5 7 1", ""),
        ({"gpus_per_worker": 2}, "1,2 4,5", "7"),
        ({"gpus_per_worker": 3, "workers_per_device": 2}, "1,2,4 1,2,4", "5 7"),
    ],
    ids=str,
)
def test_a_pool_takes_no_more_than_it_will_use(machine, nvml, plan, options, expected, left):
    occupy(machine, 0, 3, 6)
    assert taken(plan("free", **options)) == expected
    assert not left or taken(plan("free")) == left


def test_only_visible_gpus_are_taken_and_they_are_known_by_uuid(machine, nvml, plan, monkeypatch):
    monkeypatch.setenv(CUDA, "6,0,3")
    occupy(machine, 0)
    assert [setup.environment[CUDA] for setup in plan("free").setups] == ["6", "3"]


def test_mig_instances_are_free_one_by_one(machine, nvml, plan, monkeypatch):
    instances = machine.split(0, 3)
    monkeypatch.setenv(CUDA, ",".join(instance.name for instance in instances))
    instances[1].hidden = GB
    assert taken(plan("free")) == "0 2"


@pytest.mark.parametrize("pid", [os.getpid(), 1], ids=["own id", "container"])
def test_the_callers_own_context_does_not_count(machine, nvml, plan, monkeypatch, pid):
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(machine.cards))
    for card in machine.cards:
        card.computing[pid] = GB
    properties = [type("Card", (), {"uuid": card.uuid}) for card in machine.cards]
    monkeypatch.setattr(torch.cuda, "get_device_properties", properties.__getitem__)
    monkeypatch.setattr(of_torch, "has_context", lambda index: index in (2, 3))
    occupy(machine, 3)
    assert taken(plan("free")) == "2"


def test_pools_that_start_together_never_take_the_same_gpu(machine, nvml, plan, monkeypatch):
    """Each finds every GPU unused before any has taken one."""
    together, first_look = threading.Barrier(4), threading.local()
    try_lock = name_lock.try_lock

    def try_together(name):
        if not vars(first_look).setdefault("done", False):
            first_look.done = True
            together.wait(30)
        return try_lock(name)

    monkeypatch.setattr(name_lock, "try_lock", try_together)
    plan()  # discovery's pretend child is not for threads
    with ThreadPoolExecutor(4) as threads:
        backends = list(threads.map(lambda _: plan("free", max_workers=2), range(4)))
    assert sorted(" ".join(map(taken, backends)).split()) == list("01234567")


def test_with_none_free_it_says_why_and_waits(machine, nvml, plan, notices):
    ours = plan("free", max_workers=1)
    occupy(machine, 1, 2, 3, 4, 5)
    machine.cards[6].hidden = 2 * GB
    theirs = name_lock.try_lock(lock_name(machine.cards[7]))
    with ThreadPoolExecutor(1) as threads:
        waiting = threads.submit(plan, "free", gpus_per_worker=2)
        try:
            (notice,) = eventually(lambda: notices("waiting for 2 free GPUs"))
            assert not waiting.done()
        finally:
            theirs.close()
            ours.close()
    assert taken(waiting.result()) == "0,7"
    assert notices() == [notice]
    for words in "cuda:0 is held by another pool of this program", "process 4001", "2.1 GB in use", "7 is reserved":
        assert words in notice


def test_ctrl_c_ends_the_wait_and_nothing_stays_reserved(machine, nvml, plan, notices):
    occupy(machine, *range(1, 8))
    interrupter = threading.Thread(target=lambda: eventually(lambda: notices("waiting")) and _thread.interrupt_main())
    interrupter.start()
    with pytest.raises(KeyboardInterrupt):
        plan("free", gpus_per_worker=2)
    interrupter.join()
    assert taken(plan("free")) == "0"


def test_a_pool_gives_its_gpus_back_when_it_ends_or_cannot_start(machine, nvml, plan, new_pool):
    with pytest.raises(GPUPoolError, match="pickle"):
        new_pool(None, devices="free", initializer=print, initargs=[threading.Lock()])
    with new_pool(1, devices="free") as executor:
        assert executor.submit(os.getenv, CUDA).result() == "0"
        assert taken(plan("free", max_workers=1)) == "1"
    assert taken(plan("free", max_workers=1)) == "0"


def test_joblib_has_a_job_for_each_free_gpu(machine, nvml):
    joblib = pytest.importorskip("joblib")
    pytest.importorskip("gpupool.joblib")
    occupy(machine, 0, 1, 2, 4, 5, 7)
    with joblib.parallel_config(backend="gpupool", devices="free"):
        assert joblib.effective_n_jobs(-1) == 2
        assert set(joblib.Parallel()(joblib.delayed(os.getenv)(CUDA) for _ in range(4))) <= {"3", "6"}


def test_only_a_pool_that_asks_for_free_gpus_needs_nvml(machine, nvml, plan, monkeypatch):
    def fail():
        raise nvml.NVMLError(nvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH)

    monkeypatch.setattr(nvml, "nvmlInit", fail)
    with pytest.raises(GPUPoolError, match=r"cannot tell which GPUs are free.*version mismatch"):
        plan("free")
    monkeypatch.setitem(sys.modules, "pynvml", None)
    with pytest.raises(ModuleNotFoundError, match="nvidia-ml-py"):
        plan("free")
    assert len(plan().devices) == 8


def test_what_can_never_be_free_is_refused(machine, plan, monkeypatch):
    with pytest.raises(ValueError, match="needs 9 GPUs"):
        plan("free", gpus_per_worker=9)
    monkeypatch.setenv(CUDA, "")
    with pytest.raises(ValueError, match="there is no GPU"):
        plan("free")


HOLDER = """
import sys
from gpupool._os.ipc.name_lock import try_lock
lock = try_lock(sys.argv[1])
print(bool(lock), flush=True)
input()
"""


@pytest.mark.also_windows
def test_a_reservation_dies_with_its_holder():
    name = f"gpupool-test-{uuid.uuid4()}"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDER, name], env=environment(), **pipes) as holder:
        try:
            assert holder.stdout.readline().strip() == b"True"
            assert name_lock.try_lock(name) is None
        finally:
            holder.kill()
    lock = eventually(lambda: name_lock.try_lock(name))
    assert name_lock.try_lock(name) is None
    lock.close()


@needs_fork
def test_a_fork_does_not_keep_a_reservation(fork, gate):
    name = f"gpupool-test-{uuid.uuid4()}"
    lock = name_lock.try_lock(name)
    fork(gate.hold)
    gate.wait_for()
    lock.close()
    name_lock.try_lock(name).close()
    gate.open()
