"""How much memory and how many cores this process may use, in a container too."""

import functools
import sys
from collections.abc import Mapping

from gpupool._os import platform
from gpupool._os.memory import system

_MAX_PINNED_VARIABLE = "GPUPOOL_MAX_LOCKED"
# Never counted as free.
_RESERVED_BYTES = 64 << 20
_M_TRIM_THRESHOLD = -1
_M_MMAP_THRESHOLD = -3


def total_memory() -> int:
    return min(total for total, _ in system.sizes())


def free_memory() -> int:
    return max(0, min(free for _, free in system.sizes()) - _RESERVED_BYTES)


def require_memory(nbytes: int) -> None:
    """Raise `MemoryError` unless `nbytes` are free.

    Shared memory has no quota, so without this check the kernel's OOM killer would be the first to object.
    """
    free = free_memory()
    if nbytes > free:
        raise MemoryError(
            f"gpupool needs {size_in_words(nbytes)} of memory to move this value, and this machine or "
            f"its container has {size_in_words(free)} free. Send smaller pieces, keep fewer results, "
            "or give map a buffersize."
        )


def pinnable_memory() -> int:
    """How many bytes a pool pins (page-locks) by default."""
    return total_memory() // 4


def workers_under_one_cap(environment: Mapping[str, str], workers: int) -> int:
    """How many divide the cost of pages that they all pin. A cap that the user has set is for each worker alone."""
    return 1 if _MAX_PINNED_VARIABLE in environment else workers


def max_pinned_bytes(environment: Mapping[str, str], workers: int) -> int:
    """How many bytes each of a machine's workers may pin."""
    cap = environment.get(_MAX_PINNED_VARIABLE, str(pinnable_memory() // workers))
    if not cap.isdecimal():
        raise ValueError(f"{_MAX_PINNED_VARIABLE} must be a number of bytes, not {cap!r}")
    return int(cap)


@functools.cache
def keep_freed_memory() -> None:
    """Have glibc reuse what this process frees. It would give large arrays back, and take a fault for each new page."""
    if sys.platform == "linux" and (configure := getattr(platform.c_library(), "mallopt", None)):
        configure(_M_MMAP_THRESHOLD, 32 << 20)  # the most that it allows
        configure(_M_TRIM_THRESHOLD, 256 << 20)


def size_in_words(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.1f} MB"


def cores() -> int:
    return system.cores()
