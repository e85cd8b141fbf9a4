"""Which GPUs the caller can see, found without initialising CUDA in it."""

import contextlib
import subprocess
import sys
from typing import NamedTuple

import torch

from gpupool._launch.launcher import Launcher
from gpupool._os import interruptible, platform
from gpupool._protocol.messages import GPUCount, Probe

_CUDA, _HIP = "CUDA_VISIBLE_DEVICES", "HIP_VISIBLE_DEVICES"
_PROBE_SECONDS = 300
_ATTEMPTS = 2
_COUNT_GPUS = """
import ctypes
driver, version, count = ctypes.CDLL({!r}), ctypes.c_int(), ctypes.c_int()
if not (driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version))) and version.value // 1000 >= {}:
    driver.cuDeviceGetCount(ctypes.byref(count))
print(count.value)
"""


class GPUs(NamedTuple):
    # For each of the caller's indices, the entry that makes a process see that GPU alone.
    entries: list[str]
    why_none: str = ""


_found: dict[tuple[str | None, ...], GPUCount] = {}


def with_gpu_assigned(environment: dict[str, str], entry: str) -> dict[str, str]:
    """An empty `entry` hides every GPU."""
    entry = entry or platform.NO_GPU
    return {**environment, _CUDA: entry, **({_HIP: entry} if torch.version.hip else {})}


def has_unused_gpu(environment: dict[str, str]) -> bool:
    """Whether the machine has a GPU that the user has not hidden."""
    hidden = any(environment.get(name, "0").strip() in ("", "-1") for name in (_CUDA, _HIP))
    return not hidden and platform.has_gpu_hardware()


def find_gpus(launcher: Launcher) -> GPUs:
    if not (torch.version.cuda or torch.version.hip):
        return GPUs([], f"torch {torch.__version__} was built without CUDA")
    if torch.version.cuda and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        # The variable may have changed since CUDA read it.
        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        return GPUs([f"{'MIG' if 'MIG' in card.name else 'GPU'}-{card.uuid}" for card in cards])
    environment = launcher.environment
    key = tuple(environment.get(name) for name in (_CUDA, _HIP, "ROCR_VISIBLE_DEVICES"))
    found = _found.get(key) or _probe(launcher)
    if found.gpus:
        _found[key] = found
    visible = environment.get(_HIP if torch.version.hip and _HIP in environment else _CUDA)
    entries = map(str, range(found.gpus)) if visible is None else visible.split(",")[: found.gpus]
    why_none = found.why_none or ("torch finds no GPU" if visible is None else f"{_CUDA} is {visible!r}")
    return GPUs([entry.strip() for entry in entries], why_none)


def _ask_the_driver(environment: dict[str, str]) -> int:
    """Without torch, and so while the workers' launcher is still importing it. 0 if only torch can tell."""
    if torch.version.cuda:
        program = _COUNT_GPUS.format(platform.CUDA_DRIVER, int(torch.version.cuda.partition(".")[0]))
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            command = [sys.executable, "-I", "-S", "-c", program]
            return int(
                subprocess.run(command, input=b"", capture_output=True, env=environment, timeout=_PROBE_SECONDS).stdout
            )
    return 0


def _probe(launcher: Launcher) -> GPUCount:
    """Ask a throwaway child."""
    if count := _ask_the_driver(launcher.environment):
        return GPUCount(count, "")
    for _ in range(_ATTEMPTS):
        process = launcher.launch(launcher.environment)
        try:
            process.channel.put(Probe(launcher.environment))
            process.channel.flush(wait=True)
            while interruptible.is_true(process.channel.wait, _PROBE_SECONDS):
                for message in process.channel.receive(wait=True):
                    assert isinstance(message, GPUCount)
                    return message
            break
        except (EOFError, ConnectionError):
            process.has_ended()
        finally:
            process.close()
    printed = process.startup_error[1] if process.startup_error else ""
    raise RuntimeError(
        "the process that looks for GPUs died or hung. Check that `python -c 'import torch; "
        f"print(torch.cuda.is_available())'` works, or pass devices='cpu'.\n{printed}"
    )
