"""Race gpupool against a plain loop and other pools, on one GPU or, at smaller sizes, on the CPU.

The expert is one process with page-locked buffers and copy streams. Its inputs are in ordinary memory, as everybody's.

A pass that keeps every result must fill fresh memory. So gpupool gets a new pool before each, which has run one task;
the expert's results go back to the system between passes; and each peer runs only one.

With --runs, the contenders take turns in that many rounds, of one timed pass each. A ratio is taken within a round,
and the report gives medians and ranges. gpupool has a new pool in each round, and whoever times a first pool has a new
process. The other processes live on, idle between their turns. After the first round, the only other pool to repeat a
job is the best at it, with any that came close at a tiny one. None repeats the gigabyte or keeps results again.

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
from contenders import CONTENDERS, KEPT_TASKS, PEERS, POOLS, Pool
from jobs import JOBS, Job, make_case
from lane import CLOSE_TIMEOUT, Lane, Outcome, Settings
from options import count, output_file, positive
from report import Report, describe_machine
from shapes import SHAPES
from spread import figure

STARTED = time.monotonic()
SETS = {"main": JOBS, "shapes": SHAPES, "all": JOBS | SHAPES}
SECONDS = {"main": 0.2, "shapes": 0.15, "all": 0.2}
BRIEF = 0.7  # of those
CLOSE = 0.7  # of the best pool's rate: with more, a pool may be the best in another round


def say(text: str) -> None:
    print(f"[{time.monotonic() - STARTED:5.1f} s] {text}", flush=True)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--set", choices=SETS, default="main", help="the main jobs, the awkward shapes, or both")
    parser.add_argument("--jobs", nargs="+", choices=JOBS | SHAPES, help="these in place of a whole set")
    parser.add_argument("--without", nargs="+", choices=SETS["all"], default=[], help="leave these jobs out")
    parser.add_argument("--contenders", nargs="+", choices=CONTENDERS, default=list(CONTENDERS))
    parser.add_argument("--pool-jobs", nargs="+", choices=SETS["all"], help="the other pools enter only these")
    parser.add_argument("--runs", type=count, default=1, help="rounds, for a median and a range (default: 1)")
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


def repeats(name: str, job: Job, report: Report) -> bool:
    """Whether a contender enters a job again, after the first round."""
    if name not in POOLS:
        return True
    rates = {pool: rate for pool in POOLS if (rate := report.rates(pool, job.name).get(0))}
    if name not in rates or job.size == "giant" or job.mode == "kept":
        return False
    if job.times_a_start:
        return rates[name] == min(rates.values())
    return rates[name] >= max(rates.values()) * (CLOSE if job.size == "tiny" else 1)


class Track:
    """It owns the contenders' lanes, which outlast a round."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.lanes: dict[str, Lane] = {}

    def start(self, entries: dict[str, list[Job]]) -> None:
        """All together, since importing torch is slow. Whoever has nothing more to do leaves."""
        for name in [name for name in self.lanes if name not in entries]:
            self._close(name)
        for name, jobs in entries.items():
            cold = jobs[0].mode == "first"
            if cold or name not in self.lanes or self.lanes[name].is_closed:
                self._close(name)
                self.lanes[name] = Lane(name, self.settings, cold)

    def wait_until_ready(self) -> None:
        for lane in self.lanes.values():
            lane.wait_until_ready()

    def take_turn(self, name: str, jobs: list[Job], is_last: bool) -> Iterator[tuple[Job, Outcome]]:
        is_broken = False
        for job in jobs:
            if is_broken:
                self.lanes[name] = Lane(name, self.settings, cold=True)
            lane = self.lanes[name]
            ready = lane.wait_until_ready()
            outcome = lane.run(job) if ready.status == "ok" else ready
            is_broken = ready.status == "ok" and outcome.status == "failed"
            if is_broken:
                # A failure may have cost the pool or the CUDA context, which the next job should not inherit.
                lane.close(patience=0)
            yield job, outcome
        if is_last:
            self._close(name)
        elif not self.lanes[name].is_closed:
            self.lanes[name].run(None)

    def close(self) -> None:
        for lane in self.lanes.values():
            lane.close(patience=0)

    def _close(self, name: str) -> None:
        if name in self.lanes:
            self.lanes[name].close(patience=CLOSE_TIMEOUT if issubclass(CONTENDERS[name], Pool) else 0)
            del self.lanes[name]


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


def race(entries: dict[str, list[Job]], report: Report) -> Iterator[tuple[int, str, Job, Outcome]]:
    """Time the contenders one at a time. Each outcome must be put in `report` before the next is asked for."""
    for name in list(entries):
        if reason := reason_to_skip(name):
            yield from ((0, name, job, Outcome("skipped", reason)) for job in entries.pop(name))
    with contextlib.closing(Track(report.settings)) as track:
        for run in range(report.runs):
            entries = {name: jobs for name, jobs in entries.items() if jobs}
            say(f"round {run + 1} of {report.runs}: {', '.join(entries) or 'nobody'}")
            track.start(entries)
            if run == 0:
                prepare(list(report.jobs.values()), report.settings)
            track.wait_until_ready()
            # Ray goes first, so that after its last turn its daemons are gone before anything else is timed.
            for name in sorted(entries, key=lambda name: name != "ray"):
                for job, outcome in track.take_turn(name, entries[name], is_last=run == report.runs - 1):
                    yield run, name, job, outcome
            entries = {name: [job for job in jobs if repeats(name, job, report)] for name, jobs in entries.items()}


def entries_of(name: str, jobs: dict[str, Job], device: str, pool_jobs: list[str] | None) -> list[Job]:
    allowed = pool_jobs if pool_jobs and name in POOLS else jobs
    return [job for job in jobs.values() if job.name in allowed and CONTENDERS[name].enters(job, device)]


def main() -> int:
    arguments = parse_arguments()
    names = [name for name in CONTENDERS if name in arguments.contenders]
    brief = not set(names) & set(PEERS)
    chosen = arguments.jobs or [job.name for job in SETS[arguments.set].values() if not (brief and job.times_a_start)]
    jobs = {name: job for name, job in (JOBS | SHAPES).items() if name in chosen and name not in arguments.without}
    device = "cuda" if torch.cuda.is_available() else "cpu"
    scale = "quick" if arguments.quick else "full" if device == "cuda" else "reduced"
    seconds = arguments.seconds or (0.01 if arguments.quick else SECONDS[arguments.set] * (BRIEF if brief else 1))

    passes = 3 if arguments.runs == 1 else 1
    entries = {name: entries_of(name, jobs, device, arguments.pool_jobs) for name in names}

    failed = False
    with tempfile.TemporaryDirectory(prefix="race-", ignore_cleanup_errors=True) as folder:
        settings = Settings(device, scale, seconds, passes, 1 if brief else passes, arguments.timeout, Path(folder))
        report = Report(settings, describe_machine(device), jobs, arguments.runs, {name: {} for name in names})
        with contextlib.closing(race(entries, report)) as outcomes:
            for run, name, job, outcome in outcomes:
                report.outcomes[name].setdefault(job.name, {})[run] = outcome
                failed |= outcome.status == "wrong" or (name, outcome.status) == ("gpupool", "failed")
                if outcome.rate:
                    say(f"{name}, {job.name}: {figure(outcome.rate)} {job.unit}")
                elif outcome.status != "skipped":
                    say(f"{name}, {job.name}: {outcome.status} ({outcome.remark})")
                if arguments.json:
                    arguments.json.write_text(json.dumps(report.as_json(), indent=2) + "\n")
    print(f"\n{report.as_text()}", flush=True)
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
