"""Use every feature at once from four threads, under kills, stops, interrupts and forks of the caller.

    python benchmarks/soak.py [--seconds 600] [--seed 0]

Every value is checked, no call may hang, and memory must end within 64 MiB of what is alive. The seed fixes each
thread's jobs and the disturbances, but not how they interleave.

Runs on the GPUs where there are any, and exits with status 1 if a check fails. Needs Linux, glibc and psutil.
"""

import argparse
import contextlib
import faulthandler
import logging
import os
import random
import sys
import threading
import time
import traceback
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError

import psutil
from chaos import ALLOWED_GROWTH, MIB
from soaking import memory
from soaking.jobs import LOG, Jobs, Shared

from gpupool import GPUPoolExecutor, TaskInterruptedError, TaskTimeoutError, WorkerCrashedError

THREADS = 4
# What a disturbance may cost a job. Any other error is a failure.
COSTS = CancelledError, TaskInterruptedError, TaskTimeoutError, WorkerCrashedError


class Watchdog:
    """Prints every thread's stack and ends the program when a call has lasted too long. It needs no GIL for that."""

    def __init__(self, patience: float) -> None:
        self._patience = patience
        self._deadlines: dict[object, float] = {}
        self._lock = threading.Lock()

    @contextlib.contextmanager
    def call(self) -> Iterator[None]:
        key = object()
        with self._lock:
            self._deadlines[key] = time.monotonic() + self._patience
            self._arm()
        try:
            yield
        finally:
            with self._lock:
                del self._deadlines[key]
                self._arm()

    def _arm(self) -> None:
        if self._deadlines:
            left = min(self._deadlines.values()) - time.monotonic()
            faulthandler.dump_traceback_later(max(left, 0.001), exit=True)
        else:
            faulthandler.cancel_dump_traceback_later()


class Soak:
    """The threads that run jobs, the disturbances, and the tally of both."""

    def __init__(self, shared: Shared, watchdog: Watchdog, seed: int) -> None:
        self._shared = shared
        self._watchdog = watchdog
        self._seed = seed
        self._random = random.Random(seed)
        self._lock = threading.Lock()
        self._stopped: list[psutil.Process] = []
        # By the name of the job, or of the disturbance.
        self.right: Counter[str] = Counter()
        self.cut_short: Counter[str] = Counter()
        self.failures: Counter[str] = Counter()
        self.disturbances: Counter[str] = Counter()

    def _run(self, jobs: Jobs, name: str, costs: tuple[type[BaseException], ...]) -> None:
        tally = self.right
        try:
            with self._watchdog.call():
                getattr(jobs, name)()
        except costs:
            tally = self.cut_short
        except Exception:
            tally = self.failures
            if not tally[name]:
                traceback.print_exc()
        with self._lock:
            tally[name] += 1

    def calm_round(self) -> None:
        """Every job on every thread, with nothing to excuse an error. It leaves each worker as warm as the last did."""

        def work(jobs: Jobs) -> None:
            for name in Jobs.NAMES:
                self._run(jobs, name, ())

        for thread in self._start(work, "calm"):
            thread.join()

    def disturbed_round(self, seconds: float, pause: float) -> None:
        """`pause` is the mean time between disturbances."""
        end = time.monotonic() + seconds

        def work(jobs: Jobs) -> None:
            while time.monotonic() < end:
                self._run(jobs, jobs.random.choice(Jobs.NAMES), COSTS)

        threads = self._start(work, "disturbed")
        kinds = [self._kill, self._stop, self._interrupt, self._fork]
        while time.monotonic() < end:
            for disturb in self._random.sample(kinds, len(kinds)):
                time.sleep(max(0.0, min(self._random.uniform(0, 2 * pause), end - time.monotonic())))
                with self._watchdog.call(), contextlib.suppress(psutil.NoSuchProcess):
                    disturb()
                    self.disturbances[disturb.__name__.strip("_")] += 1
        for thread in threads:
            thread.join()
        for process in self._stopped:  # those that no task has needed since
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def _start(self, work: Callable[[Jobs], None], round_name: str) -> list[threading.Thread]:
        seeds = [f"{self._seed} {round_name} {number}" for number in range(THREADS)]
        threads = [threading.Thread(target=work, args=(Jobs(self._shared, seed),), daemon=True) for seed in seeds]
        for thread in threads:
            thread.start()
        return threads

    def _victim(self) -> psutil.Process:
        """An id that came with a result may since have passed to a stranger, so it must be a descendant's."""
        pids = set(self._shared.pids.copy())
        workers = [process for process in psutil.Process().children(recursive=True) if process.pid in pids]
        if not workers:
            raise psutil.NoSuchProcess(0)
        return workers[int(self._random.random() * len(workers))]

    def _kill(self) -> None:
        self._victim().kill()

    def _stop(self) -> None:
        """Mostly for a moment, and otherwise until the pool replaces it."""
        process = self._victim()
        process.suspend()
        if self._random.random() < 0.25:
            self._stopped.append(process)
        else:
            time.sleep(self._random.uniform(0, 0.5))
            process.resume()

    def _interrupt(self) -> None:
        self._shared.executor.interrupt()

    def _fork(self) -> None:
        """The child's copies of the kept results must stay right while the parent drops its own."""
        if not (pid := os.fork()):
            status = 1
            try:
                time.sleep(0.2)
                self._shared.check_kept()
                status = 0
            except BaseException:
                traceback.print_exc()
            finally:
                os._exit(status)
        if os.waitpid(pid, 0)[1]:
            self.failures["fork"] += 1


def report(soak: Soak, before: memory.Memory, after: memory.Memory, alive: int) -> bool:
    """Returns whether all is well."""
    print(f"{'job':<16}{'right':>10}{'cut short':>12}{'failed':>10}")
    for name in dict.fromkeys([*Jobs.NAMES, *soak.failures]):
        print(f"{name:<16}{soak.right[name]:>10,}{soak.cut_short[name]:>12,}{soak.failures[name]:>10,}")
    print(", ".join(f"{count:,} {name}s" for name, count in sorted(soak.disturbances.items())))
    print(f"{'MiB':<16}{'before':>10}{'after':>12}")
    for name, first, last in zip(memory.Memory._fields, before, after, strict=True):
        print(f"{name:<16}{first / MIB:>10.0f}{last / MIB:>12.0f}")
    host, gpu = after.host - before.host - alive, after.gpu - before.gpu
    print(f"beyond the {alive / MIB:.0f} MiB that is kept: host {host / MIB:+.0f} MiB, GPU {gpu / MIB:+.0f} MiB")
    return not soak.failures and max(host, gpu) <= ALLOWED_GROWTH


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--seconds", type=float, default=600)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--pause", type=float, default=2, help="mean seconds between disturbances")
    parser.add_argument("--task-timeout", type=float, default=5)
    parser.add_argument("--patience", type=float, default=120, help="seconds after which a call has hung")
    options = parser.parse_args()

    warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
    memory.release_promptly()
    watchdog = Watchdog(options.patience)
    executor = GPUPoolExecutor(options.workers, retries=2, task_timeout=options.task_timeout)
    shared = Shared(executor, options.workers)
    soak = Soak(shared, watchdog, options.seed)
    LOG.addHandler(logging.StreamHandler(shared.heard))
    with contextlib.redirect_stdout(shared.heard):
        soak.calm_round()
        shared.kept.clear()
        with watchdog.call():
            before = memory.measure(executor)
        soak.disturbed_round(options.seconds, options.pause)
        with watchdog.call(), contextlib.suppress(*COSTS):
            executor.run_all(int)  # the last disturbance may yet cost a call
        soak.calm_round()
        with watchdog.call():
            after = memory.measure(executor)
            executor.shutdown()
    shared.check_kept()
    passed = report(soak, before, after, alive=sum(result.nbytes for _, result in shared.kept))
    print("passed" if passed else "FAILED")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
