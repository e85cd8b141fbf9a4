"""The race's figures, as tables and as JSON."""

import contextlib
import importlib.metadata
import os
import platform
import shutil
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from contenders import CONTENDERS, PEERS, POOLS
from jobs import Job
from lane import Outcome, Settings
from shapes import SHAPES
from spread import Spread


class Target(NamedTuple):
    ratio: float
    rivals: tuple[str, ...]  # it is over the fastest of these
    against: str

    @property
    def unit(self) -> str:
        return "%" if self.ratio < 1 else "x"

    def __str__(self) -> str:
        return Spread.of([self.ratio]).text(self.unit)


RESIDENT = ("limit",), "data already on the device"
LOOP = ("loop",), "a plain loop"
LARGE_SHAPES = ("1mb", "16mb", "1gb", "uneven", "transposed", "stepped")
TARGETS = {
    "first": Target(1, POOLS, "the best pool"),
    "second": Target(5, POOLS, "the best pool"),
    "noop": Target(4, POOLS, "the best pool"),
    "submit": Target(1, POOLS, "the best pool"),
    "small": Target(5, POOLS, "the best pool"),
    "small-chunks": Target(1.5, *LOOP),
    "roundtrip": Target(15, PEERS, "the best peer"),
    "roundtrip-shared": Target(0.75, ("limit",), "the link, both ways at once"),
    "resnet": Target(0.97, *RESIDENT),
    "resnet-retries": Target(0.99, *RESIDENT),
    "filter": Target(8, PEERS, "the best peer"),
    "filter-shared": Target(0.9, *RESIDENT),
    "filter-shared-retries": Target(0.97, *RESIDENT),
    "kept": Target(6, PEERS, "the best peer"),
    **dict.fromkeys(LARGE_SHAPES, Target(0.8, ("expert",), "the expert")),
    "dict": Target(2, *LOOP),
    "model": Target(2, *LOOP),
}
NO_PEER_WINS = Target(1, PEERS, "the best peer")
VERDICTS = {True: "met", False: "MISSED", None: "applies at full size on a GPU"}


def describe_machine(device: str) -> dict[str, str]:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    facts = {
        "GPU": torch.cuda.get_device_name(0) if device == "cuda" else "none",
        "CPU": f"{next(models, platform.machine())}, {len(os.sched_getaffinity(0))} cores",
        "/dev/shm": f"{shutil.disk_usage('/dev/shm').free / 2**30:.2f} GiB free",
        "system": f"{platform.system()} {platform.release()}",
        "Python": platform.python_version(),
        "torch": str(torch.__version__),
    }
    for package in ("numpy", "gpupool", "loky", "ray"):
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            facts[package] = importlib.metadata.version(package)
    return facts


def table(rows: list[list[str]]) -> str:
    """In Markdown, with the columns lined up for a terminal too."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


def title_of(contender: str) -> str:
    return CONTENDERS[contender].title.partition(" (")[0]


def status_of(rounds: dict[int, Outcome]) -> str:
    """One bad round spoils a figure."""
    return next((outcome.status for outcome in rounds.values() if outcome.status != "ok"), "ok")


def fields_of(name: str, spread: Spread | None) -> dict[str, Any]:
    """For JSON, with the median under `name`."""
    if spread is None:
        return {name: None}
    return {name: spread.median, "low": spread.low, "high": spread.high, "runs": spread.runs}


class Standing(NamedTuple):
    """How gpupool did against a job's target."""

    target: Target
    best: str  # of the target's rivals
    lead: Spread
    missing: list[str]  # the rivals with no figure
    met: bool | None


@dataclass
class Report:
    settings: Settings
    machine: dict[str, str]
    jobs: dict[str, Job]
    runs: int
    outcomes: dict[str, dict[str, dict[int, Outcome]]]  # by contender, then job, then round

    def rates(self, contender: str, job: str) -> dict[int, float]:
        """By round."""
        rounds = self.outcomes.get(contender, {}).get(job, {})
        return {run: it.rate for run, it in rounds.items() if it.rate} if status_of(rounds) == "ok" else {}

    def rate(self, contender: str, job: str) -> Spread | None:
        rates = self.rates(contender, job)
        return Spread.of(rates.values()) if rates else None

    def best(self, job: Job, rivals: tuple[str, ...]) -> str | None:
        """The fastest by its median. A pool that dropped out of the later rounds has already lost to another."""
        rates = {name: rate for name in rivals if (rate := self.rate(name, job.base or job.name))}
        most_runs = max((rate.runs for name, rate in rates.items() if name in POOLS), default=0)
        medians = {name: rate.median for name, rate in rates.items() if name not in POOLS or rate.runs == most_runs}
        return (min if job.times_a_start else max)(medians, key=medians.__getitem__, default=None)

    def lead(self, job: Job, rival: str) -> Spread | None:
        """How many times as fast gpupool is, in the rounds in which both have a figure."""
        ours, theirs = self.rates("gpupool", job.name), self.rates(rival, job.base or job.name)
        pairs = [(ours[run], theirs[run]) for run in ours if run in theirs]
        return Spread.of(it / our if job.times_a_start else our / it for our, it in pairs) if pairs else None

    def standings(self) -> dict[str, Standing]:
        found = {}
        for name, job in self.jobs.items():
            target = TARGETS.get(name, NO_PEER_WINS)
            if (best := self.best(job, target.rivals)) and (lead := self.lead(job, best)):
                missing = [rival for rival in target.rivals if not self.rates(rival, job.base or name)]
                met = lead.median >= target.ratio if self.settings.scale == "full" else None
                found[name] = Standing(target, best, lead, missing, met)
        return found

    def over_expert(self) -> dict[str, Spread]:
        return {name: lead for name, job in self.jobs.items() if (lead := self.lead(job, "expert"))}

    def peers_ahead(self) -> dict[str, dict[str, float]]:
        """The jobs that a peer wins, and how many times as fast as gpupool it is."""
        ahead = {
            name: {peer: 1 / lead.median for peer in PEERS if (lead := self.lead(job, peer)) and lead.median < 1}
            for name, job in self.jobs.items()
        }
        return {name: peers for name, peers in ahead.items() if peers}

    def as_json(self) -> dict[str, Any]:
        scale = self.settings.scale
        return {
            "machine": self.machine,
            "device": self.settings.device,
            "scale": scale,
            "seconds": self.settings.seconds,
            "runs": self.runs,
            "contenders": {name: CONTENDERS[name].title for name in self.outcomes},
            "jobs": {
                name: {
                    "title": job.title,
                    "unit": job.unit,
                    "shape": job.shapes[scale],
                    "base": job.base,
                    "variant": job.variant,
                }
                for name, job in self.jobs.items()
            },
            "results": {name: {job: self._result(name, job) for job in row} for name, row in self.outcomes.items()},
            "ratios": {
                name: {
                    **fields_of("ratio", it.lead),
                    "against": it.target.against,
                    "best": it.best,
                    "missing": it.missing,
                    "target": it.target.ratio,
                    "met": it.met,
                }
                for name, it in self.standings().items()
            },
            "over_expert": {name: fields_of("ratio", lead) for name, lead in self.over_expert().items()},
            "peers_ahead": self.peers_ahead(),
        }

    def as_text(self) -> str:
        machine = "; ".join(f"{name}: {value}" for name, value in self.machine.items())
        shapes = {name: job.shapes[self.settings.scale] for name, job in self.jobs.items() if job.draw and not job.base}
        sizes = "; ".join(f"{name}: {'x'.join(map(str, shape))}" for name, shape in shapes.items())
        legend = f"Each figure is the median of {self.runs} runs, with their range. One with no range was timed once."
        parts = [machine, sizes and f"One input of {sizes}", legend if self.runs > 1 else ""]
        parts += [self._rates(), self._remarks(), self._targets(), self._shapes(), self._defeats()]
        return "\n\n".join(filter(None, parts))

    def _result(self, contender: str, job: str) -> dict[str, Any]:
        rounds = self.outcomes[contender][job]
        details = [{"round": run, **asdict(outcome)} for run, outcome in rounds.items()]
        return {**fields_of("rate", self.rate(contender, job)), "status": status_of(rounds), "rounds": details}

    def _cell(self, contender: str | None, job: str) -> str:
        if contender is None or job not in self.outcomes.get(contender, {}):
            return "-"
        return str(self.rate(contender, job) or status_of(self.outcomes[contender][job]))

    def _rates(self) -> str:
        rows = [["", *map(title_of, self.outcomes)]]
        for name, job in self.jobs.items():
            rows.append([f"{job.title}, {job.unit}", *(self._cell(contender, name) for contender in self.outcomes)])
        return table(rows)

    def _remarks(self) -> str:
        jobs: dict[tuple[str, str], list[str]] = {}
        for name, row in self.outcomes.items():
            for job, rounds in row.items():
                for remark in sorted({outcome.remark for outcome in rounds.values() if outcome.remark}):
                    jobs.setdefault((CONTENDERS[name].title, remark), []).append(job)
        return "\n".join(f"{title} ({', '.join(names)}): {remark}" for (title, remark), names in jobs.items())

    def _targets(self) -> str:
        standings, over_expert, rows = self.standings(), self.over_expert(), []
        for name, job in self.jobs.items():
            cells = ["-"] * 3
            if it := standings.get(name):
                best = f": {title_of(it.best)}" if len(it.target.rivals) > 1 else ""
                missing = f" (no figure for {', '.join(it.missing)})" if it.missing else ""
                verdict = {True: "", False: ", **missed**", None: f", {VERDICTS[None]}"}[it.met]
                against = it.target.against.capitalize() + best + missing
                cells = [against, it.lead.text(it.target.unit), f"{it.target}{verdict}"]
            if it or name in over_expert:
                expert = over_expert[name].text("%") if name in over_expert else "-"
                rows.append([job.title, f"{self._cell('gpupool', name)} {job.unit}", *cells, expert])
        return table([["Job", "gpupool", "Against", "Ratio", "Target", "Of the expert"], *rows]) if rows else ""

    def _shapes(self) -> str:
        rows = []
        for name, job in self.jobs.items():
            if name in SHAPES:
                contenders = "gpupool", "loop", self.best(job, POOLS), "expert"
                rows.append([f"{job.title}, {job.unit}", *(self._cell(contender, name) for contender in contenders)])
        header = ["Each task's argument", "gpupool", "Plain loop", "The best pool", "Expert"]
        return table([header, *rows]) if rows else ""

    def _defeats(self) -> str:
        return "\n".join(
            f"A peer wins at {self.jobs[name].title}: "
            + ", ".join(f"{CONTENDERS[peer].title} by {lead:.3g}x" for peer, lead in peers.items())
            for name, peers in self.peers_ahead().items()
        )
