"""The race's figures, as tables and as JSON."""

import contextlib
import importlib.metadata
import os
import platform
import shutil
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import torch
from contenders import CONTENDERS, PEERS, POOLS
from jobs import Job
from lane import Outcome, Settings


class Target(NamedTuple):
    ratio: float
    rivals: tuple[str, ...]  # it is over the fastest of these
    against: str


TARGETS = {
    "first": Target(1, POOLS, "the best pool"),
    "second": Target(5, POOLS, "the best pool"),
    "noop": Target(4, POOLS, "the best pool"),
    "submit": Target(1, POOLS, "the best pool"),
    "small": Target(5, POOLS, "the best pool"),
    "roundtrip": Target(15, PEERS, "the best peer"),
    "roundtrip-shared": Target(0.75, ("limit",), "the link, both ways at once"),
    "resnet": Target(0.97, ("limit",), "data already on the device"),
    "filter": Target(8, PEERS, "the best peer"),
    "filter-shared": Target(0.9, ("limit",), "data already on the device"),
    "kept": Target(6, PEERS, "the best peer"),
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


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def cell(outcome: Outcome | None) -> str:
    if outcome is None:
        return "-"
    return figure(statistics.median(outcome.rates)) if outcome.rates else outcome.status


def table(rows: list[list[str]]) -> str:
    """In Markdown, with the columns lined up for a terminal too."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "\n".join(f"| {' | '.join(map(str.ljust, row, widths))} |" for row in rows)


@dataclass
class Report:
    settings: Settings
    machine: dict[str, str]
    jobs: dict[str, Job]
    outcomes: dict[str, dict[str, Outcome]] = field(default_factory=dict)  # by contender, then job

    def rate(self, contender: str, job: str) -> float | None:
        outcome = self.outcomes.get(contender, {}).get(job)
        return statistics.median(outcome.rates) if outcome and outcome.rates else None

    def leads(self, job: Job, rivals: tuple[str, ...]) -> dict[str, float]:
        """How many times as fast gpupool is as each rival with a figure. Only gpupool has shared data."""
        ours = self.rate("gpupool", job.name)
        rates = {name: self.rate(name, job.base or job.name) for name in rivals}
        return {name: it / ours if job.times_a_start else ours / it for name, it in rates.items() if ours and it}

    def ratios(self) -> dict[str, dict[str, Any]]:
        found = {}
        for name, job in self.jobs.items():
            target = TARGETS.get(name, NO_PEER_WINS)
            if leads := self.leads(job, target.rivals):
                ratio, best = min((ratio, rival) for rival, ratio in leads.items())
                found[name] = {
                    "ratio": ratio,
                    "against": target.against,
                    "best": best,
                    "missing": [rival for rival in target.rivals if rival not in leads],
                    "target": target.ratio,
                    "met": ratio >= target.ratio if self.settings.scale == "full" else None,
                }
        return found

    def over_expert(self) -> dict[str, float]:
        return {name: lead for name, job in self.jobs.items() for lead in self.leads(job, ("expert",)).values()}

    def peers_ahead(self) -> dict[str, dict[str, float]]:
        """The jobs that a peer wins, and how many times as fast as gpupool it is."""
        ahead = {
            name: {peer: 1 / lead for peer, lead in self.leads(job, PEERS).items() if lead < 1}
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
            "contenders": {name: CONTENDERS[name].title for name in self.outcomes},
            "jobs": {
                name: {"title": job.title, "unit": job.unit, "shape": job.shapes[scale], "base": job.base}
                for name, job in self.jobs.items()
            },
            "results": {
                name: {job: {"rate": self.rate(name, job), **asdict(outcome)} for job, outcome in row.items()}
                for name, row in self.outcomes.items()
            },
            "ratios": self.ratios(),
            "over_expert": self.over_expert(),
            "peers_ahead": self.peers_ahead(),
        }

    def as_text(self) -> str:
        machine = "; ".join(f"{name}: {value}" for name, value in self.machine.items())
        shapes = {name: job.shapes[self.settings.scale] for name, job in self.jobs.items() if job.draw and not job.base}
        sizes = "; ".join(f"{name}: {'x'.join(map(str, shape))}" for name, shape in shapes.items())
        parts = [machine, sizes and f"One input of {sizes}", self._rates(), self._remarks(), self._targets()]
        return "\n\n".join(filter(None, [*parts, self._defeats()]))

    def _rates(self) -> str:
        rows = [["", *(CONTENDERS[name].title.partition(" (")[0] for name in self.outcomes)]]
        for name, job in self.jobs.items():
            rows.append([f"{job.title}, {job.unit}", *(cell(row.get(name)) for row in self.outcomes.values())])
        return table(rows)

    def _remarks(self) -> str:
        jobs: dict[tuple[str, str], list[str]] = {}
        for name, row in self.outcomes.items():
            for job, outcome in row.items():
                if outcome.remark:
                    jobs.setdefault((CONTENDERS[name].title, outcome.remark), []).append(job)
        return "\n".join(f"{title} ({', '.join(names)}): {remark}" for (title, remark), names in jobs.items())

    def _targets(self) -> str:
        ratios, over_expert, rows = self.ratios(), self.over_expert(), []
        for name, job in self.jobs.items():
            cells = ["-"] * 4
            if it := ratios.get(name):
                best = f": {CONTENDERS[it['best']].title}" if it["best"] in PEERS else ""
                missing = f" (no figure for {', '.join(it['missing'])})" if it["missing"] else ""
                cells = [
                    f"{it['ratio']:.3g}x",
                    it["against"] + best,
                    f"{it['target']:g}x",
                    VERDICTS[it["met"]] + missing,
                ]
            if it or name in over_expert:
                rows.append([job.title, *cells, f"{over_expert[name]:.3g}x" if name in over_expert else "-"])
        return table([["job", "gpupool", "against", "target", "", "against the expert"], *rows]) if rows else ""

    def _defeats(self) -> str:
        return "\n".join(
            f"A peer wins at {self.jobs[name].title}: "
            + ", ".join(f"{CONTENDERS[peer].title} by {lead:.3g}x" for peer, lead in peers.items())
            for name, peers in self.peers_ahead().items()
        )
