"""Which GPUs the caller can see, found without initialising CUDA in it."""

import contextlib
import functools
import itertools
import json
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import torch

from gpupool._launch import identity
from gpupool._launch.identity import Identity
from gpupool._launch.launcher import Launcher
from gpupool._os import interruptible, platform
from gpupool._protocol.messages import GPUCount, Probe

_CUDA = "CUDA_VISIBLE_DEVICES"
_HIP = "HIP_VISIBLE_DEVICES"
_PROBE_SECONDS = 300
_ATTEMPTS = 2


class GPU(NamedTuple):
    """One that the caller can see."""

    # The caller's index for it.
    number: int
    # The entry of CUDA_VISIBLE_DEVICES that makes a process see it alone.
    entry: str
    identity: Identity


class GPUs(NamedTuple):
    """The GPUs that the caller can see, by its indices, or why there is none."""

    entries: list[str]
    why_none: str = ""
    # Empty where only torch could count them, as on ROCm.
    identities: Sequence[Identity] = ()

    def all(self) -> list[GPU]:
        identities = self.identities or [Identity()] * len(self.entries)
        return [GPU(index, entry, identities[index]) for index, entry in enumerate(self.entries)]


# By the values of the variables that hide GPUs. A count of 0 is not kept, so the next pool looks again.
_found: dict[tuple[str | None, ...], GPUCount] = {}
_identities: dict[tuple[str | None, ...], list[Identity]] = {}


def with_gpu_assigned(environment: dict[str, str], entry: str) -> dict[str, str]:
    """A copy of `environment` under which a process sees only the GPUs of `entry`, or none if that is empty."""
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
        seen = _ask_the_driver(environment)
        if [str(card.uuid) for card in cards] not in ([one.uuid for one in seen], [one.card for one in seen]):
            # The variable has changed since CUDA read it. Otherwise we keep its entries: vLLM needs numbers.
            entries = [f"{'MIG' if 'MIG' in card.name else 'GPU'}-{card.uuid}" for card in cards]
            return _identify_each(entries, environment) or GPUs(entries)
    variable = _HIP if torch.version.hip and _HIP in environment else _CUDA
    visible = environment.get(variable)
    listed = [] if visible is None else [entry.strip() for entry in visible.split(",")]
    # CUDA shows a process only one MIG instance, however many are listed.
    if any(entry.startswith("MIG-") for entry in listed) and (instances := _identify_each(listed, environment)):
        return instances
    identities = _ask_the_driver(environment)
    count, why_none = GPUCount(len(identities), "") if identities else _count_through_torch(launcher)
    entries = list(map(str, range(count))) if visible is None else listed[:count]
    why_none = why_none or ("torch finds no GPU" if visible is None else f"{variable} is {visible!r}")
    return GPUs(entries, why_none, identities)


def _identify_each(entries: list[str], environment: dict[str, str]) -> GPUs | None:
    """Ask about each entry alone. Like CUDA, it stops at the first that is no GPU."""
    with ThreadPoolExecutor(thread_name_prefix="gpupool-probe") as threads:
        answers = threads.map(_ask_the_driver, map(functools.partial(with_gpu_assigned, environment), entries))
        identities = [one for one, *_ in itertools.takewhile(bool, answers)]
    return GPUs(entries[: len(identities)], "", identities) if identities else None


def _ask_the_driver(environment: dict[str, str]) -> list[Identity]:
    """The GPUs that a child without torch sees, while the fork server is still importing it.

    There are none if only torch can tell.
    """
    key = environment.get(_CUDA), environment.get("CUDA_DEVICE_ORDER")
    if torch.version.cuda and not _identities.get(key):
        major_version, _, _ = torch.version.cuda.partition(".")
        command = [sys.executable, "-I", "-S", identity.__file__, platform.CUDA_DRIVER, major_version]
        with contextlib.suppress(OSError, ValueError, subprocess.SubprocessError):
            child = subprocess.run(command, input=b"", capture_output=True, env=environment, timeout=_PROBE_SECONDS)
            _, _, last_line = child.stdout.strip().rpartition(b"\n")  # a wrapper of the driver may have printed too
            _identities[key] = [Identity(*fields) for fields in json.loads(last_line)]
    return _identities.get(key, [])


def _count_through_torch(launcher: Launcher) -> GPUCount:
    key = tuple(launcher.environment.get(name) for name in (_CUDA, _HIP, "ROCR_VISIBLE_DEVICES"))
    found = _found.get(key) or _probe(launcher)
    if found.gpus:
        _found[key] = found
    return found


def _probe(launcher: Launcher) -> GPUCount:
    """Count GPUs in a worker that then exits."""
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
