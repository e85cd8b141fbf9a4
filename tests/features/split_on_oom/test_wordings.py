"""Which errors count as running out of memory, for splitting, retries and back-off."""

import sys
import types

import pytest
import torch

from gpupool import split_on_oom
from gpupool._errors import is_out_of_memory

SCRIPT = """
def task(rows: Tensor, size: int, most: int) -> Tensor:
    # CUDA out of memory
    scratch = torch.empty([size if rows.size(0) > most else 1], dtype=torch.uint8, device=rows.device)
    return rows + scratch[:1].fill_(1)
"""


@pytest.mark.parametrize(
    "text",
    [
        "The following operation failed in the TorchScript interpreter.\nRuntimeError: CUDA out of memory. Tried to",
        "backend='inductor' raised:\nOutOfMemoryError: HIP out of memory. Tried to allocate 2.00 GiB",
        "CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported",
        "CUDA driver error: out of memory",
        "HIP error: out of memory",
        "CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`",
        "cuDNN error: CUDNN_STATUS_ALLOC_FAILED",
        "cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED",
        "cuFFT error: CUFFT_ALLOC_FAILED",
        "cusolver error: CUSOLVER_STATUS_ALLOC_FAILED, when calling `cusolverDnCreate(handle)`",
        "Triton Error [CUDA]: out of memory",
        "DefaultCPUAllocator: not enough memory: you tried to allocate 85684224 bytes.",
        "RESOURCE_EXHAUSTED: Out of memory while trying to allocate 11.88GiB",
    ],
)
def test_each_allocators_wording(text):
    assert is_out_of_memory(RuntimeError(text))
    assert not is_out_of_memory(ValueError(text))


@pytest.mark.parametrize(
    "error",
    [
        MemoryError("out of memory"),
        RuntimeError(),
        RuntimeError(2),
        RuntimeError("the database is out of memory"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("CUDA error: CUBLAS_STATUS_NOT_INITIALIZED when calling `cublasCreate(handle)`"),
        RuntimeError("out of resource: shared memory, Required: 294912, Hardware limit: 232448"),
        RuntimeError("RESOURCE_EXHAUSTED: Quota exceeded"),
        RuntimeError("DataLoader worker (pid 7) is killed by signal: Bus error. It is out of shared memory."),
    ],
    ids=repr,
)
def test_other_errors_do_not_count(error):
    assert not is_out_of_memory(error)


def test_cupys_error_counts_though_it_is_a_memory_error(monkeypatch):
    kind = type("OutOfMemoryError", (MemoryError,), {})
    monkeypatch.setitem(sys.modules, "cupy.cuda.memory", types.SimpleNamespace(OutOfMemoryError=kind))
    assert is_out_of_memory(kind())


def test_torchscript_on_the_cpu_counts_by_its_error_and_not_by_the_source_that_it_quotes():
    task = torch.jit.CompilationUnit(SCRIPT).task
    assert split_on_oom(task)(torch.arange(5), 2**60, 2).tolist() == [1, 2, 3, 4, 5]
    with pytest.raises(RuntimeError, match="CUDA out of memory") as caught:
        task(torch.arange(5), -1, 2)
    assert not is_out_of_memory(caught.value)


@pytest.mark.gpu
def test_torchscript_on_a_full_gpu_is_split_and_retried(new_pool, tmp_path):
    def cramp():
        torch.cuda.set_per_process_memory_fraction(2**28 / torch.cuda.mem_get_info()[1])

    def task(rows, source=SCRIPT):
        with open(tmp_path / "calls", "a") as calls:
            print(len(rows), file=calls)
        return torch.jit.CompilationUnit(source).task(rows, 2**30, 4)

    pool = new_pool(devices=[0], initializer=cramp, retries=1)
    assert pool.submit(split_on_oom(task), torch.arange(8)).result().tolist() == list(range(1, 9))
    error = pool.submit(task, torch.arange(9)).exception()
    assert isinstance(error, RuntimeError)
    assert "Tried to allocate" in str(error)
    assert (tmp_path / "calls").read_text().split() == ["8", "4", "4", "9", "9"]
