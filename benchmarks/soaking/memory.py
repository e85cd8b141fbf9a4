"""How much memory a caller and its workers hold, as Linux and each worker's allocator see it."""

import contextlib
import ctypes
import gc
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import psutil
import torch

from gpupool import GPUPoolExecutor

# A pool gives back what it has not used for five seconds.
IDLE_SECONDS = 6.5
_M_TRIM_THRESHOLD = -1


class Memory(NamedTuple):
    """In bytes."""

    caller: int
    workers: int
    shared: int
    gpu: int

    @property
    def host(self) -> int:
        return self.caller + self.workers + self.shared


def release_promptly() -> None:
    """For the caller. By default glibc keeps tens of megabytes at the top of each thread's heap, even when trimmed."""
    ctypes.CDLL(None).mallopt(_M_TRIM_THRESHOLD, 128 << 10)


def _trim() -> None:
    """What `malloc` keeps of freed memory is not the pool's."""
    ctypes.CDLL(None).malloc_trim(0)


def _read(pid: int) -> tuple[int, Counter[int]]:
    """A process's share of the memory that has no file, and by inode the shared memory that it holds."""
    private = inode = 0
    is_shared = False
    shared: Counter[int] = Counter()
    for line in Path(f"/proc/{pid}/smaps").read_text().splitlines():
        name, *fields = line.split()
        if not name.endswith(":"):
            inode = int(fields[3])
            is_shared = "memfd:" in line or "/dev/shm/" in line
        elif name == "Pss:" and not inode:
            private += int(fields[0]) * 1024
        elif name == "Rss:" and is_shared:
            shared[inode] += int(fields[0]) * 1024
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(OSError):
            if str(link.readlink()).startswith(("/memfd:", "/dev/shm/")):
                status = link.stat()
                shared[status.st_ino] = max(shared[status.st_ino], status.st_blocks * 512)
    return private, shared


def measure(executor: GPUPoolExecutor) -> Memory:
    """Once the pool has been idle. Only the caller's garbage is collected for it."""
    gc.collect()
    executor.run_all(_trim)
    time.sleep(IDLE_SECONDS)
    _trim()
    me = psutil.Process()
    caller, shared = _read(me.pid)
    workers = 0
    for process in me.children(recursive=True):
        with contextlib.suppress(OSError):
            private, theirs = _read(process.pid)
            workers += private
            shared |= theirs
    return Memory(caller, workers, shared.total(), sum(executor.run_all(_reserved)))


def _reserved() -> int:
    return torch.cuda.memory_reserved() if torch.cuda.is_initialized() else 0
