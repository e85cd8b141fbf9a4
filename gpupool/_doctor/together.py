"""Checking a machine's GPUs together. Each check raises if it fails, and otherwise says what it has shown."""

import itertools
import os
from typing import Any

import torch

from gpupool._device.nvidia import driver
from gpupool._executor import GPUPoolExecutor
from gpupool._launch import identity
from gpupool._worker_info import current_worker

_LENGTH = 1 << 22
# Enough additions that a GPU is still busy when its task returns.
_STEPS = 200


def _own_uuid() -> str:
    """In a worker. Torch may give a MIG instance the UUID of its card."""
    if torch.version.cuda:
        return identity.identify_all(driver.load())[0].uuid
    return str(torch.cuda.get_device_properties(0).uuid)


def check_distinct(executor: GPUPoolExecutor) -> str:
    uuids = executor.run_all(_own_uuid)
    if len(set(uuids)) < len(uuids):
        raise RuntimeError(f"by rank, they have the UUIDs {', '.join(uuids)}")
    return f"{len(uuids)} workers have {len(uuids)} different GPUs"


def _sum_ranks() -> tuple[str, list[int]]:
    """In a worker. Returns the group's back end, and the values in the sum."""
    worker = current_worker()
    assert worker is not None
    values = torch.full((_LENGTH,), worker.rank + 1, dtype=torch.int32, device=worker.device)
    torch.distributed.all_reduce(values)
    backend = "NCCL" if "nccl" in str(torch.distributed.get_backend()) else "gloo"
    return backend, [int(values.min()), int(values.max())]


def check_collective(executor: GPUPoolExecutor) -> str:
    results = executor.run_all(_sum_ranks, process_group=True)
    expected = sum(range(len(results) + 1))
    for rank, (backend, values) in enumerate(results):
        if values != [expected, expected]:
            raise RuntimeError(f"with {backend}, rank {rank} got wrong values")
    return f"a sum across them is right, with {results[0][0]}"


def _sum_in_own_group(values: torch.Tensor) -> torch.Tensor:
    """In a rank of a group, as code for `torchrun` would."""
    worker = current_worker()
    assert worker is not None
    if values.device != worker.device or (values.is_cuda and values.get_device() != int(os.environ["LOCAL_RANK"])):
        raise RuntimeError(f"the argument of rank {worker.rank} arrived on {values.device}")
    torch.distributed.init_process_group("nccl" if values.is_cuda else "gloo")
    total = values * (worker.rank + 1)
    torch.distributed.all_reduce(total)
    torch.distributed.destroy_process_group()
    return total


def check_ranks(executor: GPUPoolExecutor) -> str:
    """Only here does a process compute on another of its GPUs than the first."""
    count = len(executor.stats())
    values = torch.arange(_LENGTH, dtype=torch.int64)
    results: Any = executor.options(ranks=count).submit(_sum_in_own_group, values).result()
    for rank, total in enumerate(results):
        if not torch.equal(total, values * sum(range(count + 1))):
            raise RuntimeError(f"rank {rank} got wrong values")
    return f"a task runs on them with ranks={count}"


def _copy_round_and_add(values: torch.Tensor, devices: list[str]) -> list[tuple[torch.Tensor, torch.Tensor]]:
    """In a worker. Returns a large and a small result from each device, which is still computing them."""
    for source, target in itertools.permutations(devices, 2):
        if not torch.equal(values.to(source).to(target).cpu(), values.cpu()):
            raise RuntimeError(f"a copy from {source} to {target} has wrong values")
    results = []
    for step, device in enumerate(devices):
        total = values.to(device, copy=True)
        stream = torch.cuda.Stream(device) if total.is_cuda else None  # type: ignore[no-untyped-call]
        if stream is not None:
            stream.wait_stream(torch.cuda.current_stream(device))
        with torch.cuda.stream(stream):
            for _ in range(_STEPS):
                total += step + 1
            results.append((total, total[:8].clone()))
    return results


def check_one_worker(executor: GPUPoolExecutor, devices: list[str]) -> str:
    """Its only worker sees `devices`."""
    values = torch.arange(_LENGTH, dtype=torch.int32)
    results = executor.submit(_copy_round_and_add, values, devices).result()
    for step, (large, small) in enumerate(results):
        expected = values + _STEPS * (step + 1)
        if not (torch.equal(large, expected) and torch.equal(small, expected[:8])):
            raise RuntimeError(f"a result from {devices[step]} came back with wrong values")
    return "one worker can compute on them all, and copy between them"
