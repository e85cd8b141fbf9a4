"""Manners on a real GPU. These need it to themselves, so they are `slow`: run them with no other tests."""

import subprocess
import sys
import threading
from concurrent.futures import Future

import pytest
import torch

from gpupool import GPUPoolExecutor, share
from gpupool._launch.free import usage
from tests.support.gates import eventually

pytestmark = [pytest.mark.gpu, pytest.mark.slow, pytest.mark.timeout(100)]

PATIENCE = 40
MB = 1 << 20
# It takes all of the GPU's memory but so many MB, or with no argument just a little, until its input ends.
OCCUPANT = """
import sys, torch
held = [torch.ones(1, device="cuda")]
for step in (1024, 64, 2) if sys.argv[1:] else ():
    try:
        while torch.cuda.mem_get_info()[0] >> 20 > int(sys.argv[1]) + step:
            held.append(torch.empty(step << 20, dtype=torch.uint8, device="cuda"))
    except torch.OutOfMemoryError:
        pass
print("holding", flush=True)
sys.stdin.read()
"""


@pytest.fixture
def gpu(plan, monkeypatch):
    """The first, which is then the only one visible, once it is free."""
    pytest.importorskip("pynvml")
    (first,) = plan(max_workers=1).places[0].gpus
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", first.entry)
    eventually(lambda: not usage.other_use(first), f"a free GPU, where it {usage.other_use(first)}", PATIENCE)
    return first


@pytest.fixture
def occupy(gpu):
    started = []

    def start(*arguments):
        command = [sys.executable, "-c", OCCUPANT, *arguments]
        started.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        assert started[-1].stdout.readline().strip() == b"holding"
        return started[-1]

    yield start
    for process in started:
        with process:
            process.kill()


def used_bytes(gpu):
    with usage._open_nvml() as nvml:
        handle = nvml.nvmlDeviceGetHandleByUUID(f"GPU-{gpu.identity.uuid}")
        return nvml.nvmlDeviceGetMemoryInfo(handle, nvml.nvmlMemory_v2).used


def test_a_pool_waits_while_another_process_holds_the_gpu(occupy, notices):
    occupant = occupy()
    made = Future()
    threading.Thread(target=lambda: made.set_result(GPUPoolExecutor(devices="free")), daemon=True).start()
    eventually(lambda: notices("waiting for a free GPU", "cuda:0"), "the warning", PATIENCE)
    assert not made.done()
    occupant.kill()
    with made.result(PATIENCE) as executor:
        assert executor.submit(lambda x: x.is_cuda, torch.ones(1)).result(PATIENCE)
    assert not torch.cuda.is_initialized()


def test_an_idle_pool_leaves_none_of_its_memory_in_use(gpu, new_pool, gate):
    before = used_bytes(gpu)
    executor = new_pool(devices="free", idle_timeout=1)
    data = share(torch.ones(64 * MB))
    running = executor.submit(lambda x: gate.hold(x.sum().item()), data)
    gate.wait_for()
    assert used_bytes(gpu) > before + data.nbytes and usage.other_use(gpu)
    gate.open()
    assert running.result(PATIENCE) == pytest.approx(64 * MB)
    eventually(lambda: executor.stats()[0].state == "dormant", "the worker to end", PATIENCE)
    eventually(lambda: used_bytes(gpu) <= before + 4 * MB and not usage.other_use(gpu), "its memory", PATIENCE)
    assert executor.submit(lambda x: x.is_cuda, data).result(PATIENCE)


def test_a_worker_starts_once_a_full_gpu_has_room(occupy, new_pool, notices):
    occupant = occupy("32")
    future = new_pool(devices=[0]).submit(lambda x: x.is_cuda, torch.ones(1))
    eventually(lambda: notices("waiting for room", "out of memory") or future.done(), "the warning", PATIENCE)
    assert not future.done(), future.exception()
    occupant.kill()
    assert future.result(PATIENCE)
