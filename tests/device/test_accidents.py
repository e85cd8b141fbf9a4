"""Nothing that one task does to CUDA fails the next."""

import contextlib
import os

import pytest
import torch

from gpupool import share
from gpupool._device.upload_cache import checksums
from tests.support.tasks import LARGE


def leave_an_error_unread():
    assert torch.cuda.cudart().cudaHostUnregister(4096) != 0


def synchronize_in_a_capture():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.rand(2, device="cuda").sum().item()


def catch_a_failed_capture():
    with contextlib.suppress(RuntimeError):
        synchronize_in_a_capture()


def raise_in_a_capture():
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        torch.rand(2, device="cuda")
        raise ValueError


def never_end_a_capture():
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.CUDAGraph().capture_begin()
        torch.rand(2, device="cuda")
        raise ValueError


def use_everything(x):
    torch.empty(1 << 28, dtype=torch.uint8, device="cuda")
    torch.cuda.empty_cache()
    was_given_back = torch.cuda.memory_reserved() < 1 << 28
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = x * 2
    graph.replay()
    is_default = torch.cuda.current_stream() == torch.cuda.default_stream()
    return os.getpid(), was_given_back, is_default, (doubled + 0 * torch.rand_like(x)).sum().item()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("accident", "raised"),
    [
        (leave_an_error_unread, type(None)),
        (synchronize_in_a_capture, RuntimeError),
        (catch_a_failed_capture, type(None)),
        (raise_in_a_capture, ValueError),
        (never_end_a_capture, ValueError),
    ],
)
def test_the_next_task_is_unharmed_in_the_same_worker(solo, accident, raised):
    pid = solo.submit(os.getpid).result()
    guilty, innocent = solo.submit(accident), solo.submit(use_everything, torch.ones(LARGE))
    assert isinstance(guilty.exception(), raised)
    assert innocent.result() == (pid, True, True, 2 * LARGE)


@pytest.mark.gpu
def test_a_variable_that_cuda_has_already_read_gets_one_warning(new_pool, notices):
    def configure():
        os.environ["PYTORCH_CUDA_ALLOC_CONF"] = "expandable_segments:True"

    new_pool(2, devices=[0], initializer=configure).run_all(int)
    assert len(notices("PYTORCH_CUDA_ALLOC_CONF", "before the pool is made")) == 1


WRITES = {
    "negate": lambda t: t.neg_(),
    "negate two": lambda t: t[:2].neg_(),
    "negate every other": lambda t: t[::2].neg_(),
    "negate a block": lambda t: t.view(-1, 32)[2:6, 8:16].neg_(),
    "reverse": lambda t: t.copy_(t.flip(0)),
    "swap": lambda t: t[-2:].copy_(t[-2:].flip(0)),
    "move an amount": lambda t: t.view(torch.int64)[:2].add_(torch.tensor([1, -1], device=t.device)),
}


@pytest.mark.parametrize("size", [1024, 1021 * 64, LARGE])
@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_writes_that_keep_the_sum_change_the_checksums(write, size):
    data = torch.arange(1, size + 1, dtype=torch.float64)
    words = data.view(torch.int64)
    total, before = words.sum(), checksums(words)
    write(data)
    assert words.sum() == total
    assert not torch.equal(checksums(words), before)


@pytest.mark.parametrize("write", WRITES.values(), ids=WRITES)
def test_no_later_task_sees_a_hidden_write_to_shared_data(solo, write):
    data = share(torch.arange(1, LARGE + 1, dtype=torch.float64))
    solo.submit(lambda t: write(t.data) is None, data).result()
    assert torch.equal(solo.submit(torch.clone, data).result(), torch.arange(1, LARGE + 1, dtype=torch.float64))
