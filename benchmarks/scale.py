"""How far one caller scales: to many workers, to long maps, and to no work at all.

Every result is checked. The exit status is 1 if any is wrong, or if a part fails. Needs psutil.
"""

import argparse
import contextlib
import json
import signal
import sys
import traceback
from collections.abc import Iterator
from dataclasses import asdict
from typing import Any

from options import count, output_file, positive
from race import say
from report import VERDICTS, describe_machine, table
from scaling import costs, flat, idle, launches, linear
from scaling.common import Row, Settings
from spread import Spread, figure

from gpupool import GPUPoolExecutor, current_worker

# In the order run: memory freed by others would hide growth in the first, and the last initialises CUDA in the caller.
PARTS = {"flat": flat, "idle": idle, "linear": linear, "costs": costs, "launches": launches}
WORKERS = [1, 4, 8, 16, 32, 64]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=list(PARTS))
    parser.add_argument("--workers", nargs="+", type=count, help=f"for the linear part (default: {WORKERS})")
    parser.add_argument("--cases", nargs="+", choices=linear.CASES, default=list(linear.CASES), help="likewise")
    parser.add_argument("--runs", type=count, default=3, help="likewise, for a median and a range (default: 3)")
    parser.add_argument("--json", type=output_file, metavar="PATH", help="also write the figures here, as they come")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: only shows that everything works")
    parser.add_argument("--stretch", type=positive, help="make every timed pass this many times as long")
    parser.add_argument("--timeout", type=positive, default=240, help="seconds for one part (default: 240)")
    return parser.parse_args()


def look_around() -> tuple[str, dict[str, str]]:
    """From a worker, so that the caller stays one that never touched CUDA."""
    device = current_worker().device.type
    return device, describe_machine(device)


@contextlib.contextmanager
def deadline(seconds: float) -> Iterator[None]:
    def expire(*_: object) -> None:
        raise TimeoutError(f"not finished in {seconds:g} s")

    signal.signal(signal.SIGALRM, expire)
    # Again and again, since an exception that is raised in a finalizer is lost.
    signal.setitimer(signal.ITIMER_REAL, seconds, 10)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)


def text_of(row: Row, key: str) -> str:
    value = row.get(key)
    if key == "met" and key in row:
        return VERDICTS[value]
    if isinstance(value, Spread):
        return value.text("%" if key == "share" else "")
    if isinstance(value, float):
        return figure(value)
    return "" if value is None else f"{value:,}" if isinstance(value, int) else value


def as_text(name: str, part: dict[str, Any]) -> str:
    keys = list(dict.fromkeys(key for row in part["rows"] for key in row))
    rows = [[key.replace("_", " ") for key in keys], *([text_of(row, key) for key in keys] for row in part["rows"])]
    return "\n\n".join(filter(None, [PARTS[name].__doc__.strip(), keys and table(rows), part.get("error")]))


def main() -> int:
    arguments = parse_arguments()
    with GPUPoolExecutor(1) as executor:
        device, machine = executor.submit(look_around).result()
    scale = "quick" if arguments.quick else "full" if device == "cuda" else "reduced"
    workers = arguments.workers or ([1, 2] if arguments.quick else WORKERS)
    stretch = arguments.stretch or (0.05 if arguments.quick else 1)
    settings = Settings(device, scale, workers, stretch, arguments.runs, arguments.cases)
    parts: dict[str, dict[str, Any]] = {}

    def save() -> None:
        if arguments.json:
            figures = {"machine": machine, "device": device, "scale": scale, "parts": parts}
            arguments.json.write_text(json.dumps(figures, indent=2, default=asdict) + "\n")

    for name in filter(arguments.parts.__contains__, PARTS):
        part = parts[name] = {"rows": []}
        try:
            with deadline(arguments.timeout):
                for row in PARTS[name].run(settings):
                    part["rows"].append(row)
                    save()
        except Exception as error:
            traceback.print_exception(error)
            part["error"] = f"{type(error).__name__}: {error}"
            save()
        say(f"{name}\n{as_text(name, part)}\n")
    print("; ".join(f"{name}: {fact}" for name, fact in machine.items()))
    return int(any("error" in part for part in parts.values()))


if __name__ == "__main__":
    sys.exit(main())
