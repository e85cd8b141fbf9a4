"""How long a `fresh=True` task takes to reach its first line with Lightning imported, with `preload` and without.

    python benchmarks/fresh.py

Each figure is a median, with its range. It leaves out the pool's own start, and includes opening the GPU, if any.
"""

import argparse
import importlib
import itertools
import subprocess
import sys
import time

from spread import Spread

from gpupool import GPUPoolExecutor

PROGRAM = """
import time, torch, {module}
if torch.cuda.is_available():
    torch.zeros(1, device="cuda").item()
print(time.time())
"""


def first_line(module: str) -> float:
    """It returns at once, so this is also when it ends."""
    importlib.import_module(module)
    return time.time()


def in_a_pool(module: str, preload: list[str], repeats: int) -> dict[str, Spread]:
    with GPUPoolExecutor(1, preload=preload) as ex:
        fresh = ex.options(fresh=True)

        def from_submit() -> float:
            began = time.time()
            return fresh.submit(first_line, module).result() - began

        used, started_ahead = [], []
        for _ in range(repeats):
            ex.submit(first_line, module).result()
            used.append(from_submit())
            while ex.stats()[0].state != "idle":
                time.sleep(0.01)
            started_ahead.append(from_submit())
        starts = list(fresh.map(first_line, [module] * (repeats + 1)))
    return {
        "from submit, to a worker that has to be replaced": Spread.of(used),
        "from submit, to a worker that has started ahead": Spread.of(started_ahead),
        "from the end of the task before": Spread.of(b - a for a, b in itertools.pairwise(starts)),
    }


def in_a_new_interpreter(module: str) -> float:
    began = time.time()
    return float(subprocess.check_output([sys.executable, "-c", PROGRAM.format(module=module)]).split()[-1]) - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--module", default="lightning")
    parser.add_argument("--repeats", type=int, default=5)
    options = parser.parse_args()
    for title, preload in [("with preload", [options.module]), ("without preload", [])]:
        for what, seconds in in_a_pool(options.module, preload, options.repeats).items():
            print(f"{title}, {what}: {seconds.text(' s')}", flush=True)
    seconds = Spread.of(in_a_new_interpreter(options.module) for _ in range(options.repeats))
    print(f"python -c: {seconds.text(' s')}")


if __name__ == "__main__":
    main()
