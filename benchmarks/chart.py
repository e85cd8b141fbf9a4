"""Draw the figures that `race.py --json` wrote as an SVG chart, with a panel for each job. Needs matplotlib."""

import argparse
import json
import math
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

COLUMNS = 3
OURS, OURS_VARIED, EXPERT, LIMIT, PEER = "#1f63c6", "#7fb0f0", "#e08a1e", "#404040", "#b0b0b0"
COLOURS = {"gpupool": OURS, "expert": EXPERT, "limit": LIMIT}
FULL_SIZE_TITLES = {"roundtrip": "64 MB there and back", "kept": "64 MB, every result kept", "filter": "1080p filter"}
# Text stays text, and the same figures give the same file.
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "gpupool", "font.size": 9}


class Bar(NamedTuple):
    label: str
    value: float
    colour: str


def bars_of(figures: dict[str, Any], job: str) -> list[Bar]:
    """A variant of a job, such as one from shared data, is one more bar in the panel of the job that it is based on."""
    variants = {name: other["variant"] for name, other in figures["jobs"].items() if other["base"] == job}
    bars = []
    for contender, row in figures["results"].items():
        label = figures["contenders"][contender].partition(" (")[0]
        if contender == "limit":
            label = "limit: the link" if figures["jobs"][job]["unit"] == "GB/s" else "limit: resident data"
        entries = [(name, f"{label}, {variant}", OURS_VARIED) for name, variant in variants.items()]
        for name, text, colour in [*entries, (job, label, COLOURS.get(contender, PEER))]:
            if rate := row.get(name, {}).get("rate"):
                bars.append(Bar(text, rate, colour))
    return bars


def draw_panel(axes: Axes, title: str, unit: str, bars: list[Bar], rows: int) -> None:
    labels, values, colours = zip(*bars, strict=True)
    drawn = axes.barh(labels, values, color=colours, height=0.72)
    axes.bar_label(drawn, [f"{value:,.0f}" if value >= 100 else f"{value:.3g}" for value in values], padding=3)
    axes.set_title(f"{title}\n{'seconds, less is better' if unit == 's' else unit}", loc="left", fontsize=10)
    axes.set(xlim=(0, 1.3 * max(values)), ylim=(rows - 0.5, -0.5), xticks=[])
    axes.tick_params(left=False)
    axes.spines[:].set_visible(False)


def draw(figures: dict[str, Any], panels: dict[str, list[Bar]]) -> Figure:
    names = list(panels)
    columns = min(COLUMNS, len(names))
    lines = [names[at : at + columns] for at in range(0, len(names), columns)]
    heights = [max(len(panels[name]) for name in line) for line in lines]
    figure = Figure(figsize=(3.9 * columns, 0.4 + 0.22 * sum(heights) + 0.65 * len(lines)), layout="constrained")
    grid = figure.add_gridspec(math.ceil(len(names) / columns), columns, height_ratios=heights, hspace=0.08)
    for at, name in enumerate(names):
        job, (row, column) = figures["jobs"][name], divmod(at, columns)
        title = FULL_SIZE_TITLES.get(name, job["title"]) if figures["scale"] == "full" else job["title"]
        draw_panel(figure.add_subplot(grid[row, column]), title, job["unit"], panels[name], heights[row])
    machine = figures["machine"]
    caption = f"GPU: {machine['GPU']}; torch {machine['torch']}; {figures['scale']} sizes"
    if figures["runs"] > 1:
        caption += f"; medians of up to {figures['runs']} runs"
    figure.supxlabel(caption, fontsize=8, color="#606060")
    return figure


def load(paths: list[Path]) -> dict[str, Any]:
    """The first file's figures, with the jobs of the others."""
    figures, *others = (json.loads(path.read_text()) for path in paths)
    for other in others:
        figures["jobs"] |= other["jobs"]
        figures["contenders"] |= other["contenders"]
        for contender, row in other["results"].items():
            figures["results"].setdefault(contender, {}).update(row)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("figures", type=Path, nargs="+", help="the race's JSON file, or several with different jobs")
    parser.add_argument("chart", type=Path, help="the SVG file to write")
    parser.add_argument("--jobs", nargs="+", help="only these, in this order (default: all, the largest tasks first)")
    arguments = parser.parse_args()
    files = " or ".join(map(str, arguments.figures))
    try:
        figures = load(arguments.figures)
        jobs = {name: job for name, job in figures["jobs"].items() if not job["base"]}
    except (OSError, ValueError, KeyError, TypeError) as error:
        parser.error(f"{files} is not a file that race.py wrote: {error!r}")
    if unknown := set(arguments.jobs or ()) - set(jobs):
        parser.error(f"no panel for {', '.join(sorted(unknown))}: choose from {', '.join(jobs)}")
    order = arguments.jobs or sorted(
        jobs, key=lambda name: (jobs[name]["unit"] == "s", -math.prod(jobs[name]["shape"]))
    )
    if not (panels := {name: bars for name in order if (bars := bars_of(figures, name))}):
        parser.error(f"{files} has no figures to draw")
    with matplotlib.rc_context(STYLE):
        draw(figures, panels).savefig(arguments.chart, facecolor="white", metadata={"Date": None})


if __name__ == "__main__":
    main()
