"""The arguments of `gpupool run`, its steps, and its exit status."""

import argparse
import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from gpupool._commands.display import Display
from gpupool._commands.lines import STANDARD_INPUT, read_lines
from gpupool._commands.logs import Logs
from gpupool._commands.pool import CommandPool
from gpupool._commands.runner import Runner
from gpupool._options import count, seconds
from gpupool._table import printable

# As a shell reports a command that a signal has ended.
_STATUS_OF_SIGNALS = 128


def _devices(text: str) -> str | list[int | str]:
    names = [name.strip() for name in text.split(",")]
    if len(names) == 1 and not names[0].isdecimal():
        return names[0]
    return [int(name) if name.isdecimal() else name for name in names]


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpupool run",
        description="Run each line of FILE as a shell command, with a GPU and a log of its own. Lines that have "
        "succeeded before, with the same --logs, are skipped. The exit status is 1 if any line fails.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("file", metavar="FILE", help="a command on each line, or - for standard input")
    add("--logs", metavar="DIR", type=Path, help="where logs go (default: gpupool-logs/NAME, for a FILE NAME.txt)")
    add("--devices", metavar="LIST", type=_devices, help="such as 0,1 or free or cpu (default: every GPU, or the CPU)")
    add("--gpus", metavar="N", type=int, default=1, help="how many of those GPUs each command gets (default: 1)")
    workers = parser.add_mutually_exclusive_group().add_argument
    workers("--max-workers", metavar="N", type=int, help="how many commands run at once in all")
    workers("--workers-per-device", metavar="N", type=int, help="how many run at once on each device (default: 1)")
    add("--retries", metavar="N", type=int, default=0, help="how often to run a line again if it fails (default: 0)")
    add("--timeout", metavar="SECONDS", type=float, help="stop a command that runs for longer, and count it as failed")
    return parser


def _check_numbers(options: argparse.Namespace) -> None:
    count("--gpus", options.gpus)
    count("--retries", options.retries, least=0)
    if options.max_workers is not None:
        count("--max-workers", options.max_workers)
    if options.workers_per_device is not None:
        count("--workers-per-device", options.workers_per_device)
    if options.timeout is not None:
        seconds("--timeout", options.timeout, "greater than 0")


def _default_logs(file: str) -> Path:
    return Path("gpupool-logs", "stdin" if file == STANDARD_INPUT else Path(file).stem)


def _run(options: argparse.Namespace, stack: contextlib.ExitStack) -> int:
    _check_numbers(options)
    lines = read_lines(options.file)
    logs = stack.enter_context(contextlib.closing(Logs(options.logs or _default_logs(options.file))))
    left = logs.still_to_run(lines)
    skipped = len(lines) - len(left)
    display = Display(sys.stdout, total=len(lines), done=skipped)
    if skipped:
        display.say(f"Skipping {_lines(skipped)} that succeeded before, as the .done files in {logs.folder} record.")
    if not left:
        display.say("Nothing to run.")
        return 0

    environment = dict(os.environ)  # before torch is imported, which adds to it
    pool = stack.enter_context(
        CommandPool(
            options.max_workers,
            devices=options.devices,
            gpus_per_worker=options.gpus,
            workers_per_device=options.workers_per_device,
            task_timeout=options.timeout,
        )
    )
    stack.callback(pool.interrupt)  # after an error of our own, no command goes on unwatched
    devices = ", ".join(dict.fromkeys(pool.devices))
    display.say(f"Running {_lines(len(left))} on {devices}, {len(pool.devices)} at a time, with logs in {logs.folder}.")
    stopped_by = Runner(pool, logs, display, environment, options.retries).run(left)
    display.finish()
    if stopped_by is not None:
        return _STATUS_OF_SIGNALS + stopped_by
    return 0 if display.done == len(lines) else 1


def _lines(number: int) -> str:
    return "1 line" if number == 1 else f"{number} lines"


def main(arguments: Sequence[str]) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    try:
        with contextlib.ExitStack() as stack:
            return _run(options, stack)
    except ValueError as error:
        parser.error(printable(error))
    except KeyboardInterrupt:  # before the first command, or after the last
        return _STATUS_OF_SIGNALS + signal.SIGINT
