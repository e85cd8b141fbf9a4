"""Race gpupool against a plain loop and other pools, on one GPU or, at smaller sizes, on the CPU.

Every result is checked. The exit status is 1 if any is wrong, or if gpupool fails at a job.
"""

import argparse
import contextlib
import importlib.util
import json
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import isolation
import torch
from contenders import CONTENDERS
from jobs import JOBS, Job, make_case
from lane import Lane, Outcome, Settings
from report import Report, cell, describe_machine

STARTED = time.monotonic()


def say(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {text}", flush=True)


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be more than zero")
    return float(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--json", type=Path, metavar="PATH", help="also write the figures here, as they come")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: only shows that everything works")
    parser.add_argument("--seconds", type=positive, help="the length of one timed pass (default: 0.5)")
    parser.add_argument("--timeout", type=positive, default=30, help="seconds for one job (default: 30)")
    arguments = parser.parse_args()
    if arguments.json and (arguments.json.is_dir() or not arguments.json.parent.is_dir()):
        parser.error(f"--json needs a file's name in a folder that exists, not {arguments.json}")
    return arguments


def reason_to_skip(name: str) -> str | None:
    package = CONTENDERS[name].needs
    if package and importlib.util.find_spec(package) is None:
        return "not installed"
    if name == "ray" and (obstacle := isolation.obstacle()):
        return f"Ray probes an outside address, and no loopback-only network could be made for it: {obstacle}"
    return None


def run_lane(
    name: str, lane: Lane, ready: Outcome, jobs: list[Job], owner: contextlib.ExitStack
) -> Iterator[tuple[str, str, Outcome]]:
    broken = False
    for job in jobs:
        if broken:
            # A failure may have cost the pool or the CUDA context, which the next job should not inherit.
            lane.close(patience=0)
            lane = Lane(name, lane.settings)
            owner.callback(lane.close, patience=0)
            ready = lane.wait_until_ready()
        outcome = lane.run(job) if ready.status == "ok" else ready
        broken = ready.status == "ok" and outcome.status == "failed"
        yield name, job.name, outcome
    lane.close()


def race(names: list[str], jobs: list[Job], settings: Settings) -> Iterator[tuple[str, str, Outcome]]:
    """Start all contenders together, since importing torch is slow, then time them one at a time."""
    entries = {name: [job for job in jobs if CONTENDERS[name].enters(job, settings.device)] for name in names}
    with contextlib.ExitStack() as owner:
        lanes = {}
        # Ray goes first, so that its daemons are gone before anything else is timed.
        for name in sorted(names, key=lambda name: name != "ray"):
            if reason := reason_to_skip(name):
                yield from ((name, job.name, Outcome("skipped", reason)) for job in entries[name])
            elif entries[name]:
                lanes[name] = Lane(name, settings)
                owner.callback(lanes[name].close, patience=0)
        say(f"starting {', '.join(lanes) or 'nothing'}, and working out the right answers")
        for job in jobs:
            torch.save(make_case(job, settings.scale, settings.device), settings.case_path(job))
        if settings.device == "cuda":
            torch.cuda.empty_cache()
        ready = {name: lane.wait_until_ready() for name, lane in lanes.items()}
        say("timing")
        for name, lane in lanes.items():
            yield from run_lane(name, lane, ready[name], entries[name], owner)


def main() -> int:
    arguments = parse_arguments()
    names = [name for name in CONTENDERS if name in arguments.contenders]
    jobs = [job for job in JOBS.values() if job.name in arguments.jobs]
    device = "cuda" if torch.cuda.is_available() else "cpu"
    scale = "quick" if arguments.quick else "full" if device == "cuda" else "reduced"
    seconds = arguments.seconds or (0.02 if arguments.quick else 0.5)

    failed = False
    with tempfile.TemporaryDirectory(prefix="race-", ignore_cleanup_errors=True) as folder:
        settings = Settings(device, scale, seconds, arguments.timeout, Path(folder))
        report = Report(settings, describe_machine(device), jobs, {name: {} for name in names})
        with contextlib.closing(race(names, jobs, settings)) as outcomes:
            for name, job, outcome in outcomes:
                report.outcomes[name][job] = outcome
                failed |= outcome.status == "wrong" or (name, outcome.status) == ("gpupool", "failed")
                if outcome.status != "skipped":
                    detail = JOBS[job].unit if outcome.rates else f"({outcome.remark})"
                    say(f"{name}, {job}: {cell(outcome)} {detail}")
                if arguments.json:
                    arguments.json.write_text(json.dumps(report.as_json(), indent=2) + "\n")
    print(f"\n{report.as_text()}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
