"""A worker with several GPUs, and `python -m gpupool`'s checks of them all. Torch's view of the GPUs is pretend."""

import gc
import importlib.util
import json
import os
import types

import pytest
import torch

from gpupool import _doctor, current_worker, share
from gpupool._device import torch_gpu
from gpupool._device.nvidia import pinning, several_gpus
from gpupool._device.nvidia.device import NvidiaGPU
from gpupool._device.nvidia.several_gpus import SeveralGPUs
from gpupool._doctor import together
from gpupool._internals import of_torch
from gpupool._os import machine as limits
from gpupool._os.memory import PAGE, Segment
from gpupool._serialize.layout import Span
from gpupool._shm import common_pages
from tests.machines.simulated import CUDA
from tests.support.tasks import LARGE

GB = 1 << 30


@pytest.fixture
def calls():
    return []


@pytest.fixture
def device(monkeypatch, calls):
    """It sees four GPUs, and has used all but `cuda:2`. `calls` lists what it asks of torch and of the fast path."""

    def figures(index):
        return {name: {"all": {"current": 10**index}} for name in ("reserved_bytes", "allocated_bytes")}

    monkeypatch.setattr(of_torch, "has_context", lambda index: index != 2)
    monkeypatch.setattr(torch_gpu, "_allocator_figures", figures)
    monkeypatch.setattr(torch.cuda, "set_device", lambda index: calls.append(f"choose {index}"))
    monkeypatch.setattr(torch.cuda, "synchronize", lambda index: calls.append(f"wait for {index}"))
    for name in "synchronize", "record_fence", "read", "download":
        monkeypatch.setattr(NvidiaGPU, name, lambda self, *args, name=name: calls.append((name, *args)))
    gpus = object.__new__(SeveralGPUs)
    gpus._index, gpus._others, gpus._clear_error = 0, [1, 2, 3], lambda: None
    gpus._captures = types.SimpleNamespace(unfinished={})
    return gpus


def span_on(index, value, nbytes):
    tensor = torch.full((nbytes,), value, dtype=torch.uint8)
    tensor.get_device = lambda: index
    return Span(tensor, tensor.data_ptr(), nbytes, True)


@pytest.mark.parametrize("call", [("synchronize",), ("record_fence", True)])
def test_every_gpu_in_use_is_waited_for_and_no_other_is_touched(device, calls, call):
    name, *arguments = call
    getattr(device, name)(*arguments)
    assert calls == ["choose 0", "wait for 1", "wait for 3", call]


def test_memory_is_counted_on_them_all(device):
    assert device.reserved_memory() == device.allocated_memory() == 1011


def test_the_fast_path_reads_only_the_first_gpu(device, calls):
    first, other = span_on(0, 5, 4), span_on(1, 7, 4)
    assert device.read([first, other]) == [bytes([5] * 4), bytes([7] * 4)]
    device.read([first])
    memory = torch.zeros(4, dtype=torch.uint8)
    block = types.SimpleNamespace(address=memory.data_ptr())
    device.download([(other, block), (first, None)], True)
    assert memory.tolist() == [7] * 4
    assert [call for call in calls if call != "choose 0"] == [("read", [first]), ("download", [(first, None)], True)]


def become_several(is_elsewhere):
    """In a worker: take its one GPU for the first of several, or for another."""
    (device,) = [one for one in gc.get_objects() if type(one) in (NvidiaGPU, SeveralGPUs)]
    device.__class__, device.read_small, device._others = SeveralGPUs, None, [0]
    if is_elsewhere:
        several_gpus._is_on_another_gpu = lambda span: span.on_gpu


@pytest.mark.gpu
@pytest.mark.timeout(120)
def test_both_ways_of_reading_work_on_a_real_gpu(new_pool):
    executor = new_pool(devices="cuda")
    inputs = [torch.arange(size) for size in (8, LARGE, 32 * LARGE) * 2]
    for is_elsewhere in False, True:
        executor.submit(become_several, is_elsewhere).result()
        assert all(map(torch.equal, executor.map(torch.neg, inputs), [-x for x in inputs]))
        mixed = executor.submit(lambda x: (x + 1, x[::16] + 1, x[::16], x[:2].cpu()), inputs[2]).result()
        assert all(map(torch.equal, mixed, (inputs[2] + 1, inputs[2][::16] + 1, inputs[2][::16], inputs[2][:2])))
        assert together.check_one_worker(executor, ["cuda:0", "cuda:0"])
    assert executor.stats()[0].restarts == 0


# Pinned pages.


def test_pages_that_all_workers_pin_are_counted_once(machine, plan, monkeypatch):
    monkeypatch.delenv("GPUPOOL_MAX_LOCKED", raising=False)
    monkeypatch.setattr(limits, "total_memory", lambda: 512 * PAGE)
    monkeypatch.setattr(common_pages, "_common", type(common_pages._common)())
    driver = types.SimpleNamespace(cuMemHostRegister_v2=lambda *_: 0, cuMemHostUnregister=lambda _: 0)
    monkeypatch.setattr(pinning.driver, "load", lambda: driver)

    def new_worker():
        setup = plan().setups[0]
        return pinning.PinnedSegments(setup.max_pinned, setup.pinning_with)

    worker = new_worker()
    shared = [common_pages.add(Segment.create(pages * PAGE)) for pages in (20, 100, 20)]
    assert [worker.pin(segment) for segment in shared] == [True, True, False]
    own = Segment.create(16 * PAGE)
    assert not worker.pin(own)
    for segment in shared:
        worker.unpin(segment)
    assert worker.pin(own)
    monkeypatch.setenv("GPUPOOL_MAX_LOCKED", str(16 * PAGE))
    assert not new_worker().pin(shared[0])


def test_a_worker_learns_that_shared_data_and_arguments_are_common(on_cpu):
    def marks(*_):
        return {one.sharing for one in gc.get_objects() if type(one) is Segment and one.is_common}

    assert on_cpu.submit(marks, share(torch.ones(LARGE)), torch.ones(LARGE)).result() == {"read-only", ""}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["lightning.Trainer", "pytorch_lightning.Trainer", "lightning.Fabric"])
def test_lightning_may_not_run_the_script_again_for_the_other_gpus(machine, new_pool, name):
    package, kind = name.split(".")
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")

    def launch(devices):
        trainer = getattr(importlib.import_module(package), kind)(accelerator="cpu", strategy="ddp", devices=devices)
        return trainer.strategy.launcher.launch(lambda: "ran")

    results = new_pool(devices=[[0, 1]]).map(launch, [2, 1], return_exceptions=True)
    assert "options(ranks=2)" in str(next(results)) and next(results) == "ran"


# The checks of all GPUs together.


@pytest.fixture
def examine(new_machine, monkeypatch, capsys):
    """Checks two GPUs, whose workers compute on the CPU. Returns the exit status and the report."""
    new_machine(nodes=(0, 1))
    check = together.check_one_worker

    def each_works(report, device):
        report.devices.append(_doctor.DeviceReport(device, works=True))

    monkeypatch.setattr(_doctor, "_check_device", each_works)
    monkeypatch.setattr(together, "_own_uuid", lambda: os.environ[CUDA])
    monkeypatch.setattr(together, "check_one_worker", lambda executor, devices: check(executor, ["cpu"] * len(devices)))
    monkeypatch.setattr(together, "_LENGTH", LARGE)
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: False)
    return lambda: (_doctor.main(["--json"]), json.loads(capsys.readouterr().out))


def test_gpus_that_work_together(examine):
    status, report = examine()
    assert (status, report["problems"]) == (0, [])
    assert report["together"] == {"distinct": True, "collective": True, "ranks": True, "one_worker": True}
    assert "2 workers have 2 different GPUs; a sum across them is right" in report["notes"][0]


def test_gpus_that_do_not(examine, monkeypatch):
    monkeypatch.setattr(together, "_own_uuid", lambda: "same")
    monkeypatch.setattr(together, "_sum_ranks", lambda: ("NCCL", [current_worker().rank + 2, 3]))
    monkeypatch.setattr(together, "_sum_in_own_group", lambda values: values * (3 - current_worker().rank))
    monkeypatch.setattr(together, "_copy_round_and_add", lambda values, devices: [(values, values[:8])])
    status, report = examine()
    assert status == 1 and not any(report["together"].values())
    expected = "same, same", "rank 0 got wrong", "rank 1 got wrong", "came back with"
    for problem, words in zip(report["problems"], expected, strict=True):
        assert words in problem["what"]


def test_a_check_that_hangs_is_ended(monkeypatch, gate):
    monkeypatch.setattr(_doctor, "_STEP_TIMEOUT", 0.1)
    with pytest.raises(RuntimeError, match="no answer"), _doctor._pool_with_time_limit(["cpu"]) as executor:
        executor.run_all(gate.hold)


@pytest.mark.gpu
@pytest.mark.timeout(120)
def test_the_checks_run_on_a_real_gpu(new_pool):
    alone = new_pool(devices=[0])
    assert "1 different" in together.check_distinct(alone)
    assert "NCCL" in together.check_collective(alone)
    pair = new_pool(2, devices=[0])
    with pytest.raises(RuntimeError, match="UUIDs"):
        together.check_distinct(pair)
    assert "ranks=2" in together.check_ranks(pair)
