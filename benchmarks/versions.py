"""Compare this checkout's rates with another's, to see whether a change has cost any speed.

    git worktree add ../before COMMIT
    python benchmarks/versions.py ../before

Each round starts a caller and one worker for every checkout, and times them in turn, so that a machine whose speed
drifts treats all alike. A rate is the median of all passes. Every result is checked at both ends.
"""

import argparse
import collections
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

from options import positive

HERE = Path(__file__).parents[1]
# The name, the elements of each float32 argument (none for a number), how many arguments, and how tasks are sent.
JOBS = {
    "no-op map": (0, 1, "map"),
    "no-op submit": (0, 1, "submit"),
    "4 KB map": (1 << 10, 1, "map"),
    "4 KB submit": (1 << 10, 1, "submit"),
    "2 x 4 KB map": (1 << 10, 2, "map"),
    "4 MB submit": (1 << 20, 1, "submit"),
    "64 MB map": (1 << 24, 1, "map"),
    "64 MB submit": (1 << 24, 1, "submit"),
    "64 MB shared map": (1 << 24, 1, "shared"),
}


def double(first: Any, second: Any = None) -> Any:
    return first * 2


def make_job(executor: Any, elements: int, arguments: int, how: str) -> Callable[[int], float]:
    """Returns what runs that many tasks, and gives their rate."""
    import torch

    from gpupool import share

    inputs: list[Any] = [torch.full((elements,), float(n)) if elements else n for n in range(5)]
    inputs = share(inputs) if how == "shared" else inputs

    def run(count: int) -> float:
        columns = [[inputs[(index + shift) % 5] for index in range(count)] for shift in range(arguments)]
        began = time.perf_counter()
        if how == "submit":
            results = (executor.submit(double, *args).result() for args in zip(*columns, strict=True))
        else:
            results = executor.map(double, *columns)
        for index, result in enumerate(results):
            ends = (result.numpy()[0], result.numpy()[-1]) if elements else (result, result)
            if ends != (2 * (index % 5),) * 2:
                raise SystemExit(f"task {index} gave {ends}")
        return count / (time.perf_counter() - began)

    return run


def be_caller(seconds: float) -> None:
    """Time each job that is named on standard input."""
    from gpupool import GPUPoolExecutor

    with GPUPoolExecutor(1) as executor:
        executor.submit(int).result()
        print("ready", flush=True)
        warm: dict[str, tuple[Callable[[int], float], int]] = {}
        for line in sys.stdin:
            name = line.strip()
            if name not in warm:
                run = make_job(executor, *JOBS[name])
                run(20)
                warm = {name: (run, max(10, int(run(max(10, int(run(20) * seconds / 4))) * seconds)))}
            run, count = warm[name]
            print(run(count), flush=True)


def one_round(checkouts: list[Path], arguments: argparse.Namespace, rates: dict[Any, list[float]]) -> None:
    command = [sys.executable, __file__, "--caller", "--seconds", str(arguments.seconds)]
    callers: dict[Path, Any] = {
        checkout: subprocess.Popen(
            command,
            env={**os.environ, "PYTHONPATH": str(checkout)},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )
        for checkout in checkouts
    }
    try:
        for caller in callers.values():
            caller.stdout.readline()
        for job in arguments.jobs:
            for checkout in checkouts * arguments.passes:
                print(job, file=callers[checkout].stdin, flush=True)
                if not (answer := callers[checkout].stdout.readline()):
                    raise SystemExit(f"{checkout} failed at {job}")
                rates[job, checkout].append(float(answer))
    finally:
        for caller in callers.values():
            caller.communicate()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("others", nargs="*", type=Path, help="checkouts to compare with")
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--rounds", type=int, default=4, help="how often to start afresh (default: 4)")
    parser.add_argument("--passes", type=int, default=3, help="of each job in a round (default: 3)")
    parser.add_argument("--seconds", type=positive, default=0.2, help="the length of a pass (default: 0.2)")
    parser.add_argument("--json", action="store_true", help="print the rate of every pass")
    parser.add_argument("--caller", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.caller:
        return be_caller(arguments.seconds)
    others = [path.resolve() for path in arguments.others]
    if not others or not all((path / "gpupool/__init__.py").exists() for path in others):
        parser.error("name one or more folders that each hold a checkout of gpupool")
    checkouts = list(dict.fromkeys([HERE, *others]))
    rates: dict[Any, list[float]] = collections.defaultdict(list)
    for round in range(arguments.rounds):
        one_round(checkouts[::-1] if round % 2 else checkouts, arguments, rates)
    if arguments.json:
        print(json.dumps({f"{job}, {checkout}": passes for (job, checkout), passes in rates.items()}))
    for job in arguments.jobs:
        ours = statistics.median(rates[job, HERE])
        theirs = {path.name: statistics.median(rates[job, path]) for path in others}
        ratios = "  ".join(f"{ours / rate:.2f}x {name} ({rate:,.0f})" for name, rate in theirs.items())
        print(f"{job:<18}{ours:>8,.0f} tasks/s  {ratios}")


if __name__ == "__main__":
    main()
