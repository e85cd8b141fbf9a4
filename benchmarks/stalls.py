"""Time a no-op while something else in the pool is stuck, to see whether one slow thing holds up the rest.

    python benchmarks/stalls.py             # this checkout
    python benchmarks/stalls.py ../before   # and others beside it

Each checkout gets a caller with two workers. A stall lasts two seconds, and no-ops are sent one at a time for as long
as it does. A run gives the median of their round trips, and the longest. Each is shown as a median and range of runs.
"""

import argparse
import contextlib
import io
import json
import os
import statistics
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from options import count, positive
from spread import Spread

HERE = Path(__file__).parents[1]


class Stall:
    """Stops whichever thread calls it, until `seconds` after the first call."""

    def __init__(self, seconds: float) -> None:
        self.began = threading.Event()
        self._seconds = seconds
        self.ends_at = 0.0

    def __call__(self) -> None:
        if not self.began.is_set():
            self.ends_at = time.perf_counter() + self._seconds
            self.began.set()
        time.sleep(max(0.0, self.ends_at - time.perf_counter()))


class BlockedStream(io.StringIO):
    def __init__(self, stall: Stall) -> None:
        super().__init__()
        self._stall = stall

    def write(self, text: str) -> int:
        self._stall()
        return super().write(text)


class SlowToUnpickle:
    def __reduce__(self) -> tuple[Any, ...]:
        return eval, ("__import__('sys').stall()",)  # the caller's own, and not a copy that has been to a worker


class SlowToPickle:
    def __reduce__(self) -> tuple[Any, ...]:
        vars(sys)["stall"]()
        return int, ()


@contextlib.contextmanager
def nothing(executor: Any, stall: Stall) -> Iterator[None]:
    threading.Thread(target=stall).start()
    yield


@contextlib.contextmanager
def slow_result(executor: Any, stall: Stall) -> Iterator[None]:
    future = executor.submit(SlowToUnpickle)
    yield
    future.result()


@contextlib.contextmanager
def slow_item(executor: Any, stall: Stall) -> Iterator[None]:
    results = executor.map(abs, [SlowToPickle()])
    yield
    if list(results) != [0]:
        raise SystemExit("the slow item's result is wrong")


@contextlib.contextmanager
def blocked_stdout(executor: Any, stall: Stall) -> Iterator[None]:
    with contextlib.redirect_stdout(BlockedStream(stall)) as stream:
        future = executor.submit(print, "a line")
        yield
        future.result()
    if stream.getvalue() != "a line\n":
        raise SystemExit("the line was lost")


CASES: dict[str, Callable[[Any, Stall], contextlib.AbstractContextManager[None]]] = {
    "usual": nothing,
    "a result is unpickled": slow_result,
    "an item is pickled": slow_item,
    "stdout is blocked": blocked_stdout,
}


def round_trips(executor: Any, until: float) -> list[float]:
    seconds: list[float] = []
    while not seconds or time.perf_counter() < until:
        began = time.perf_counter()
        if executor.submit(abs, -len(seconds)).result() != len(seconds):
            raise SystemExit("a no-op's result is wrong")
        seconds.append(time.perf_counter() - began)
    return seconds


def run_once(seconds: float) -> dict[str, tuple[float, float]]:
    from gpupool import GPUPoolExecutor

    figures = {}
    with GPUPoolExecutor(2) as executor:
        executor.run_all(int)
        for name, case in CASES.items():
            stall = vars(sys)["stall"] = Stall(seconds)
            with case(executor, stall):
                stall.began.wait()
                trips = round_trips(executor, stall.ends_at)
            figures[name] = statistics.median(trips), max(trips)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("others", nargs="*", type=Path, help="checkouts to compare with")
    parser.add_argument("--seconds", type=positive, default=2.0, help="the length of a stall (default: 2)")
    parser.add_argument("--runs", type=count, default=3, help="each with a new pool (default: 3)")
    parser.add_argument("--caller", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.caller:
        print(json.dumps([run_once(arguments.seconds) for _ in range(arguments.runs)]))
        return
    checkouts = [HERE, *(path.resolve() for path in arguments.others)]
    if not all((path / "gpupool/__init__.py").exists() for path in checkouts):
        parser.error("each folder must hold a checkout of gpupool")
    command = [sys.executable, __file__, "--caller", "--seconds", str(arguments.seconds), "--runs", str(arguments.runs)]
    for checkout in checkouts:
        output = subprocess.check_output(command, env={**os.environ, "PYTHONPATH": str(checkout)})
        print(checkout)
        runs = json.loads(output)
        for name in CASES:
            median = Spread.of(1000 * run[name][0] for run in runs)
            longest = Spread.of(1000 * run[name][1] for run in runs)
            print(f"  {name:<24}{median} ms, at most {longest}")


if __name__ == "__main__":
    main()
