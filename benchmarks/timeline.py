"""Trace a map of the 1080p filter's size on a GPU, and draw a few milliseconds of it."""

import argparse
import json
from pathlib import Path
from typing import Any

import torch

from gpupool import GPUPoolExecutor, share

COLOURS = {"caller": "#8c8c8c", "upload": "#3b7dd8", "compute": "#e08a1e", "download": "#3d9c5b"}


def blur(frames: torch.Tensor) -> torch.Tensor:
    return torch.nn.functional.avg_pool2d(frames.float(), 5, stride=1, padding=2).to(torch.uint8)


def record(path: Path) -> None:
    batches = share(torch.randint(256, (64, 3, 1080, 1920), dtype=torch.uint8)).split(8) * 8
    with GPUPoolExecutor(1) as executor:
        for _ in executor.map(blur, batches):
            pass
        with executor.trace(path):
            for _ in executor.map(blur, batches):
                pass
        print(executor.stats())


def draw(trace: Path, picture: Path, tasks: int = 6) -> None:
    from matplotlib.figure import Figure

    events: list[dict[str, Any]] = json.loads(trace.read_text())["traceEvents"]
    lanes = {(e["pid"], e["tid"]): e["args"]["name"] for e in events if e["name"] == "thread_name"}
    spans = [(lanes[e["pid"], e["tid"]], e["ts"] / 1000, e["dur"] / 1000) for e in events if e["ph"] == "X"]
    starts = sorted(start for lane, start, _ in spans if lane == "compute")
    first, last = starts[len(starts) // 2], starts[len(starts) // 2 + tasks]
    figure = Figure(figsize=(9, 2.3), dpi=110, layout="constrained")
    axes = figure.subplots()
    for row, (name, colour) in enumerate(COLOURS.items()):
        bars = [(start - first, length) for lane, start, length in spans if lane == name]
        axes.broken_barh(bars, (row - 0.35, 0.7), facecolors=colour)
    axes.set(xlim=(0, last - first), xlabel="milliseconds", yticks=range(len(COLOURS)), yticklabels=list(COLOURS))
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(picture)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("picture", type=Path, help="a PNG file; the trace is written beside it. Needs matplotlib")
    picture = parser.parse_args().picture
    record(picture.with_suffix(".json"))
    draw(picture.with_suffix(".json"), picture)
