"""The race's figures, as tables and as JSON."""

import contextlib
import importlib.metadata
import os
import platform
import shutil
import statistics
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from contenders import CONTENDERS
from jobs import JOBS, Job
from lane import Outcome, Settings

BUILT_IN = ("futures", "torch")
TARGETS = {  # job: the ratio to reach, over the fastest of which contenders, and those in words
    "noop": (3.0, ("futures",), "ProcessPoolExecutor"),
    "small": (8.0, BUILT_IN, "the faster built-in pool"),
    "roundtrip": (10.0, BUILT_IN, "the faster built-in pool"),
    "resnet": (0.9, ("limit",), "data already on the device"),
    "filter": (5.0, ("loop",), "the plain loop"),
}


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
    jobs: list[Job]
    outcomes: dict[str, dict[str, Outcome]] = field(default_factory=dict)  # by contender, then job

    def rate(self, contender: str, job: str) -> float | None:
        outcome = self.outcomes.get(contender, {}).get(job)
        return statistics.median(outcome.rates) if outcome and outcome.rates else None

    def ratios(self) -> dict[str, dict[str, Any]]:
        """A ratio needs every rival's figure: without one, the other might be the slower."""
        found = {}
        for job in self.jobs:
            target, rivals, against = TARGETS[job.name]
            ours, *theirs = (self.rate(name, job.name) for name in ("gpupool", *rivals))
            if ours and all(theirs):
                ratio = ours / max(filter(None, theirs))
                met = ratio >= target if self.settings.scale == "full" else None
                found[job.name] = {"ratio": ratio, "against": against, "target": target, "met": met}
        return found

    def as_json(self) -> dict[str, Any]:
        scale = self.settings.scale
        return {
            "machine": self.machine,
            "device": self.settings.device,
            "scale": scale,
            "jobs": {job.name: {"unit": job.unit, "shape": job.shapes[scale]} for job in self.jobs},
            "results": {
                name: {job: {"rate": self.rate(name, job), **asdict(outcome)} for job, outcome in row.items()}
                for name, row in self.outcomes.items()
            },
            "ratios": self.ratios(),
        }

    def as_text(self) -> str:
        machine = "; ".join(f"{name}: {value}" for name, value in self.machine.items())
        shapes = {job.title: job.shapes[self.settings.scale] for job in self.jobs if not job.tiny}
        sizes = "; ".join(f"{title}: {'x'.join(map(str, shape))}" for title, shape in shapes.items())
        parts = [machine, sizes and f"One input of {sizes}", self._rates(), self._remarks(), self._targets()]
        return "\n\n".join(filter(None, parts))

    def _rates(self) -> str:
        rows = [["", *(f"{job.title}, {job.unit}" for job in self.jobs)]]
        for name, row in self.outcomes.items():
            rows.append([CONTENDERS[name].title, *(cell(row.get(job.name)) for job in self.jobs)])
        return table(rows)

    def _remarks(self) -> str:
        jobs: dict[tuple[str, str], list[str]] = {}
        for name, row in self.outcomes.items():
            for job, outcome in row.items():
                if outcome.remark:
                    jobs.setdefault((CONTENDERS[name].title, outcome.remark), []).append(job)
        return "\n".join(f"{title} ({', '.join(names)}): {remark}" for (title, remark), names in jobs.items())

    def _targets(self) -> str:
        verdicts = {True: "met", False: "MISSED", None: "applies at full size on a GPU"}
        rows = [
            [JOBS[job].title, f"{it['ratio']:.2f}x", it["against"], f"{it['target']:g}x", verdicts[it["met"]]]
            for job, it in self.ratios().items()
        ]
        return table([["job", "gpupool", "against", "target", ""], *rows]) if rows else ""
