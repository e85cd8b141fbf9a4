"""Which GPUs the caller can see, found without initialising CUDA in it."""

import contextlib
import subprocess
import sys
from typing import NamedTuple

import torch

from gpupool._launch.launcher import Launcher
from gpupool._os import interruptible, platform
from gpupool._protocol.messages import GPUCount, Probe

_CUDA = "CUDA_VISIBLE_DEVICES"
_HIP = "HIP_VISIBLE_DEVICES"
_PROBE_SECONDS = 300
_ATTEMPTS = 2
# A program that prints each GPU's UUID, or none if the driver fails or is too old for torch's major version of CUDA.
_LIST_GPUS = """
import ctypes, uuid
driver, version, count = ctypes.CDLL({!r}), ctypes.c_int(), ctypes.c_int()
if not (driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version))) and version.value // 1000 >= {}:
    driver.cuDeviceGetCount(ctypes.byref(count))
for index in range(count.value):
    driver.cuDeviceGetUuid(name := ctypes.create_string_buffer(16), index)
    print(uuid.UUID(bytes=name.raw))
"""


class GPUs(NamedTuple):
    """The GPUs that the caller can see, or why there is none."""

    # For each of the caller's indices, the entry of CUDA_VISIBLE_DEVICES that makes a process see that GPU alone.
    entries: list[str]
    why_none: str = ""


# By the values of the variables that hide GPUs. A count of 0 is not kept, so the next pool looks again.
_found: dict[tuple[str | None, ...], GPUCount] = {}
_uuids: dict[tuple[str | None, ...], list[str]] = {}


def with_gpu_assigned(environment: dict[str, str], entry: str) -> dict[str, str]:
    """A copy of `environment` under which a process sees only the GPU of `entry`, or none if that is empty."""
    visible = entry or platform.NO_GPU
    assigned = {**environment, _CUDA: visible}
    if torch.version.hip:
        assigned[_HIP] = visible
    return assigned


def has_unused_gpu(environment: dict[str, str]) -> bool:
    """Whether the machine has a GPU that the user has not hidden."""
    hidden = any(environment.get(name, "0").strip() in ("", "-1") for name in (_CUDA, _HIP))
    return not hidden and platform.has_gpu_hardware()


def find_gpus(launcher: Launcher) -> GPUs:
    """The GPUs that are visible under the launcher's environment."""
    if not (torch.version.cuda or torch.version.hip):
        return GPUs([], f"torch {torch.__version__} was built without CUDA")
    environment = launcher.environment
    if torch.version.cuda and torch.cuda.is_initialized():  # type: ignore[no-untyped-call]
        cards = [torch.cuda.get_device_properties(index) for index in range(torch.cuda.device_count())]
        if _ask_the_driver(environment) != [str(card.uuid) for card in cards]:
            # The variable has changed since CUDA read it. Otherwise we keep its entries: vLLM needs numbers.
            return GPUs([f"{'MIG' if 'MIG' in card.name else 'GPU'}-{card.uuid}" for card in cards])
    key = tuple(environment.get(name) for name in (_CUDA, _HIP, "ROCR_VISIBLE_DEVICES"))
    found = _found.get(key) or _probe(launcher)
    if found.gpus:
        _found[key] = found
    variable = _HIP if torch.version.hip and _HIP in environment else _CUDA
    visible = environment.get(variable)
    entries = map(str, range(found.gpus)) if visible is None else visible.split(",")[: found.gpus]
    why_none = found.why_none or ("torch finds no GPU" if visible is None else f"{variable} is {visible!r}")
    return GPUs([entry.strip() for entry in entries], why_none)


def _ask_the_driver(environment: dict[str, str]) -> list[str]:
    """The GPUs' UUIDs, from a child without torch, while the fork server is still importing it.

    There are none if only torch can tell.
    """
    key = environment.get(_CUDA), environment.get("CUDA_DEVICE_ORDER")
    if torch.version.cuda and not _uuids.get(key):
        major_version, _, _ = torch.version.cuda.partition(".")
        command = [sys.executable, "-I", "-S", "-c", _LIST_GPUS.format(platform.CUDA_DRIVER, int(major_version))]
        with contextlib.suppress(OSError, subprocess.SubprocessError):
            child = subprocess.run(command, input=b"", capture_output=True, env=environment, timeout=_PROBE_SECONDS)
            _uuids[key] = child.stdout.decode().split()
    return _uuids.get(key, [])


def _probe(launcher: Launcher) -> GPUCount:
    """Count GPUs in a throwaway process: through the driver, or else through torch in a worker that then exits."""
    if uuids := _ask_the_driver(launcher.environment):
        return GPUCount(len(uuids), "")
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
    _, printed = process.startup_error or ("", "")
    raise RuntimeError(
        "the process that looks for GPUs died or hung. Check that `python -c 'import torch; "
        f"print(torch.cuda.is_available())'` works, or pass devices='cpu'.\n{printed}"
    )
