"""Opening a new worker's device, once it has checked that it sees the GPUs that it was given."""

import os

import torch

from gpupool._device.device import Device
from gpupool._device.nvidia import driver
from gpupool._device.nvidia.device import NvidiaGPU
from gpupool._device.nvidia.pinning import PinnedSegments
from gpupool._device.nvidia.several_gpus import SeveralGPUs
from gpupool._device.torch_gpu import TorchGPU
from gpupool._errors import GPUPoolError
from gpupool._internals import of_torch
from gpupool._launch import identity
from gpupool._protocol.messages import Setup
from gpupool._protocol.status_page import StatusPage


def open_device(setup: Setup, status_page: StatusPage) -> Device:
    if setup.gpu_index is None:
        return Device(status_page)
    check_gpus(setup.gpu_uuids, _visible_uuids())
    if setup.own_gpu or not torch.version.cuda:
        return TorchGPU(status_page, setup.own_gpu)
    kind = SeveralGPUs if len(setup.gpu_uuids) > 1 else NvidiaGPU
    return kind(status_page, PinnedSegments(setup.max_pinned, setup.pinning_with))


def _visible_uuids() -> list[str]:
    """It makes no context, so a worker that sees another's GPU takes none of its memory."""
    torch.cuda.init()  # type: ignore[no-untyped-call]
    if torch.version.cuda:
        return [one.uuid for one in identity.identify_all(driver.load())]
    return [""] * of_torch.gpu_count()


def check_gpus(given: tuple[str, ...], seen: list[str]) -> None:
    """Both are UUIDs, of which an empty one is unknown."""
    visible = f"CUDA_VISIBLE_DEVICES is {os.environ.get('CUDA_VISIBLE_DEVICES')!r}"
    if len(seen) != len(given):
        hint = " CUDA may show a process only one MIG instance." if "MIG-" in visible else ""
        raise GPUPoolError(f"this worker sees {len(seen)} GPUs, and should see {len(given)}. Its {visible}.{hint}")
    for expected, found in zip(given, seen, strict=True):
        if expected and found and expected != found:
            raise GPUPoolError(
                f"this worker was given GPU-{expected}, and sees GPU-{found} in its place. Its {visible}. If the "
                "machine's GPUs have changed, as `nvidia-smi -L` would show, start the program again."
            )
