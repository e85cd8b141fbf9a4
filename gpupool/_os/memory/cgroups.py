"""How much memory and how many cores Linux lets this process use, in a container too."""

import contextlib
import math
import sys
from collections.abc import Iterator
from pathlib import Path

from gpupool._os import affinity

if sys.platform != "linux":
    raise ImportError("this module is for Linux")

_ROOT = Path("/")
# Limit, use, and the prefix of the page cache's figures, in cgroups version 2 and version 1.
_MEMORY_FILES = [
    ("memory.max", "memory.current", ""),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
]


def _read_counters(path: Path) -> dict[str, int]:
    """Parse a file that has a name and a number on each line."""
    rows = (line.split() for line in path.read_text().splitlines())
    return {name.rstrip(":"): int(number) for name, number, *_ in rows}


def _cgroups(controller: str) -> Iterator[Path]:
    """The folders of this process's control group and of those above it."""
    with contextlib.suppress(OSError):
        for line in (_ROOT / "proc/self/cgroup").read_text().splitlines():
            _, controllers, group = line.split(":", 2)
            if not controllers or controller in controllers.split(","):
                path = Path(group.lstrip("/"))
                yield from (_ROOT / "sys/fs/cgroup" / controllers / part for part in (path, *path.parents))


def sizes() -> Iterator[tuple[int, int]]:
    """The size and the free part of the machine's memory, and of each limit set on it."""
    machine = _read_counters(_ROOT / "proc/meminfo")
    yield machine["MemTotal"] << 10, machine["MemAvailable"] << 10
    for folder in _cgroups("memory"):
        for limit_file, use_file, prefix in _MEMORY_FILES:
            with contextlib.suppress(OSError, ValueError):  # no such file, or the word "max"
                limit = int((folder / limit_file).read_text())
                stat = _read_counters(folder / "memory.stat")
                cache = stat.get(f"{prefix}active_file", 0) + stat.get(f"{prefix}inactive_file", 0)
                yield limit, limit - int((folder / use_file).read_text()) + cache


def cores() -> int:
    """How many cores this process may run on, or fewer if a control group's quota of CPU time amounts to fewer."""
    count = len(affinity.allowed())
    for folder in _cgroups("cpu"):
        for files in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):
            with contextlib.suppress(OSError, ValueError):
                quota, period = map(int, " ".join((folder / name).read_text() for name in files).split())
                if quota > 0:
                    count = min(count, math.ceil(quota / period))
    return count
