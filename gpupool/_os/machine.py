"""How much memory and how many cores this process may use, in a container too."""

from collections.abc import Mapping

from gpupool._os.memory import system

_MAX_LOCKED = "GPUPOOL_MAX_LOCKED"
_SPARE = 64 << 20


def total_memory() -> int:
    return min(total for total, _ in system.sizes())


def free_memory() -> int:
    return max(0, min(free for _, free in system.sizes()) - _SPARE)


def require_memory(nbytes: int) -> None:
    """Shared memory has no quota: past the end of it there is only the kernel's OOM killer."""
    free = free_memory()
    if nbytes > free:
        raise MemoryError(
            f"gpupool needs {size_in_words(nbytes)} of memory to move this value, and this machine or "
            f"its container has {size_in_words(free)} free. Send smaller pieces, keep fewer results, "
            "or give map a buffersize."
        )


def max_pinned_bytes(environment: Mapping[str, str], workers: int) -> int:
    """The bytes that each of a machine's workers may page-lock."""
    cap = environment.get(_MAX_LOCKED, str(total_memory() // 4 // workers))
    if not cap.isdecimal():
        raise ValueError(f"{_MAX_LOCKED} must be a number of bytes, not {cap!r}")
    return int(cap)


def size_in_words(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.1f} MB"


def cores() -> int:
    return system.cores()
