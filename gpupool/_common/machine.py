"""How much memory and how many cores this process may use, in a container too."""

import contextlib
import math
import os
from collections.abc import Iterator
from pathlib import Path

LOOPBACK = "lo"
_ROOT = Path("/")
_SPARE = 64 << 20
# Limit, use, and the prefix of the page cache's figures, in cgroups version 2 and version 1.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def _figures(path: Path) -> dict[str, int]:
    rows = (line.split() for line in path.read_text().splitlines())
    return {row[0].rstrip(":"): int(row[1]) for row in rows}


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it."""
    with contextlib.suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                path = Path(group.lstrip("/"))
                yield from (_ROOT / "sys/fs/cgroup" / controllers / part for part in (path, *path.parents))


def _memory() -> Iterator[tuple[int, int]]:
    """The size and the free part of the machine's memory, and of each limit set on it."""
    machine = _figures(_ROOT / "proc/meminfo")
    yield machine["MemTotal"] << 10, machine["MemAvailable"] << 10
    for folder in _cgroups("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file, or the word "max"
                limit = int((folder / limit_file).read_text())
                stat = _figures(folder / "memory.stat")
                cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                yield limit, limit - int((folder / use_file).read_text()) + cache


def total_memory() -> int:
    return min(total for total, _ in _memory())


def free_memory() -> int:
    return max(0, min(free for _, free in _memory()) - _SPARE)


def require_memory(nbytes: int) -> None:
    """Shared memory has no quota: past the end of it there is only the kernel's OOM killer."""
    free = free_memory()
    if nbytes > free:
        raise MemoryError(
            f"gpupool needs {size_in_words(nbytes)} of memory to move this value, and this machine or "
            f"its container has {size_in_words(free)} free. Send smaller pieces, keep fewer results, "
            "or give map a buffersize."
        )


def size_in_words(nbytes: int) -> str:
    return f"{nbytes / 1e9:,.1f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:,.1f} MB"


def cores() -> int:
    count = len(os.sched_getaffinity(0))
    for folder in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    count = min(count, math.ceil(quota / period))
    return count
