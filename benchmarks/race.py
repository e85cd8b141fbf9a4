"""Race gpupool against a plain loop and other pools, on one GPU or, at smaller sizes, on the CPU.

The expert is one process with page-locked buffers and copy streams. Its inputs are in ordinary memory, as everybody's.

A pass that keeps every result must fill fresh memory. So gpupool gets a new pool before each, which has run one task;
the expert's results go back to the system between passes; and each peer runs only one.

With no peer among the contenders the race is brief, for tuning: passes are shorter, results are kept once, and the
starts of pools are timed only if --jobs names them.

Every result is checked. The exit status is 1 if any is wrong, or if gpupool fails at a job.
"""

import argparse
import contextlib
import importlib.util
import json
import math
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import isolation
import torch
from contenders import CONTENDERS, KEPT_TASKS, PEERS, Pool
from jobs import JOBS, Job, make_case
from lane import Lane, Outcome, Settings
from options import output_file, positive
from report import Report, cell, describe_machine
from shapes import SHAPES

STARTED = time.monotonic()
SETS = {"main": JOBS, "shapes": SHAPES}
SECONDS = {"main": 0.2, "shapes": 0.15}
BRIEF = 0.7  # of those


def say(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {text}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--set", choices=SETS, default="main", help="the jobs with targets, or the awkward shapes")
    parser.add_argument("--jobs", nargs="+", choices=JOBS | SHAPES, help="these in place of a whole set")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--json", type=output_file, metavar="PATH", help="also write the figures here, as they come")
    parser.add_argument("--quick", action="store_true", help="tiny sizes: only shows that everything works")
    parser.add_argument("--seconds", type=positive, help="the length of one timed pass (default: 0.1 to 0.2)")
    parser.add_argument("--timeout", type=positive, default=30, help="seconds for one job (default: 30)")
    return parser.parse_args()


def reason_to_skip(name: str) -> str | None:
    package = CONTENDERS[name].needs
    if name in PEERS and package and importlib.util.find_spec(package) is None:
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
            lane = Lane(name, lane.settings, cold=True)
            owner.callback(lane.close, patience=0)
            ready = lane.wait_until_ready()
        outcome = lane.run(job) if ready.status == "ok" else ready
        broken = ready.status == "ok" and outcome.status == "failed"
        yield name, job.name, outcome
    if issubclass(CONTENDERS[name], Pool):
        lane.close()
    else:
        lane.close(patience=0)


def prepare(jobs: list[Job], settings: Settings) -> None:
    """Work out the answers that need the device, which a pool's caller must not touch."""
    for job in jobs:
        if not job.is_exact and not settings.case_path(job).exists():
            torch.save(make_case(job, settings.scale, settings.device), settings.case_path(job))
        if job.mode == "kept":
            # A virtual machine's pages cost more the first time ever, which would fall on whoever goes first.
            torch.ones(KEPT_TASKS[settings.scale], math.prod(job.shapes[settings.scale]))
    if settings.device == "cuda":
        torch.cuda.empty_cache()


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
                lanes[name] = Lane(name, settings, cold=entries[name][0].times_a_start)
                owner.callback(lanes[name].close, patience=0)
        say(f"starting {', '.join(lanes) or 'nothing'}, and working out the right answers")
        prepare(jobs, settings)
        ready = {name: lane.wait_until_ready() for name, lane in lanes.items()}
        say("timing")
        for name, lane in lanes.items():
            yield from run_lane(name, lane, ready[name], entries[name], owner)


def main() -> int:
    arguments = parse_arguments()
    names = [name for name in CONTENDERS if name in arguments.contenders]
    brief = not set(names) & set(PEERS)
    chosen = arguments.jobs or [job.name for job in SETS[arguments.set].values() if not (brief and job.times_a_start)]
    jobs = {name: job for name, job in (JOBS | SHAPES).items() if name in chosen}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    scale = "quick" if arguments.quick else "full" if device == "cuda" else "reduced"
    seconds = arguments.seconds or (0.01 if arguments.quick else SECONDS[arguments.set] * (BRIEF if brief else 1))

    failed = False
    with tempfile.TemporaryDirectory(prefix="race-", ignore_cleanup_errors=True) as folder:
        settings = Settings(device, scale, seconds, 1 if brief else 3, arguments.timeout, Path(folder))
        report = Report(settings, describe_machine(device), jobs, {name: {} for name in names})
        with contextlib.closing(race(names, list(jobs.values()), settings)) as outcomes:
            for name, job, outcome in outcomes:
                report.outcomes[name][job] = outcome
                failed |= outcome.status == "wrong" or (name, outcome.status) == ("gpupool", "failed")
                if outcome.status != "skipped":
                    detail = jobs[job].unit if outcome.rates else f"({outcome.remark})"
                    say(f"{name}, {job}: {cell(outcome)} {detail}")
                if arguments.json:
                    arguments.json.write_text(json.dumps(report.as_json(), indent=2) + "\n")
    print(f"\n{report.as_text()}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
