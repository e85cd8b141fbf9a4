"""The CPU time of a pool that has worked and now has nothing to do."""

import os
import time
from collections.abc import Iterator

import psutil
from jobs import double, random_floats
from timing import Effort

from scaling.common import Row, Settings, mapping, pool

WORKERS = 2
SETTLING = 6.5  # seconds. By then the pool has ended its copy threads and given back its memory
TARGET = 0.001  # of one core


def cpu_seconds(pid: int) -> float:
    """From the clock that `clock_getcpuclockid` names. /proc counts only in hundredths of a second."""
    return time.clock_gettime(~pid << 3 | 2)


def run(settings: Settings) -> Iterator[Row]:
    inputs = [random_floats((size,), "cpu") for size in (2**10, 2**18, 2**21)]
    with pool(WORKERS, settings.device) as executor:
        mapping(executor, double, inputs, list(map(double, inputs))).measure(Effort(0.01, 12, passes=1))
        workers = executor.run_all(os.getpid)
        others = [child.pid for child in psutil.Process().children(recursive=True) if child.pid not in workers]
        groups = {"caller": [os.getpid()], "fork server": others, "workers": workers}
        time.sleep(0.3 if settings.quick else SETTLING)
        seconds = 2 * settings.stretch
        before = {name: sum(map(cpu_seconds, pids)) for name, pids in groups.items()}
        time.sleep(seconds)
        used = {name: sum(map(cpu_seconds, pids)) - before[name] for name, pids in groups.items()}
    for name, pids in groups.items():
        share = used[name] / seconds / len(pids)
        yield {
            "process": name,
            "count": len(pids),
            "idle_s": seconds,
            "cpu_ms": used[name] * 1e3,
            "share_of_a_core_each": share,
            "target": TARGET,
            "met": settings.verdict(share <= TARGET),
        }
