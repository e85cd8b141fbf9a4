"""Batch inference from files and from texts: `map_batches` beside other ways, each in a process of its own.

    python benchmarks/inference.py [--jobs photos texts] [--only gpupool DataLoader ...] [--runs 3]

Times count from the start of that process. The steady rate leaves out the first quarter of the results. Every result
is checked against a plain loop's. Needs psutil, and for the GPU's memory, nvidia-ml-py.
"""

import argparse
import importlib.util
import itertools
import json
import os
import pickle
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import isolation
import psutil
from batch_jobs.contenders import CONTENDERS, Entry
from options import count, output_file, positive
from spread import Spread

QUIET = {
    "DAFT_ANALYTICS_ENABLED": "0",
    "DAFT_PROGRESS_BAR": "0",
    "DO_NOT_TRACK": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_TOKEN": secrets.token_hex(),  # or Ray makes one, and leaves it in the user's home
    "SCARF_NO_ANALYTICS": "true",
}
ROW = "{items:>8,} {rate:>9,.0f}/s {first:5.1f} s {whole:5.1f} s {host:5.1f} GB {gpu:5.1f} GB {caller_us:7.1f} us"
UNITS = {"rate": "/s", "first": " s", "whole": " s", "host": " GB", "gpu": " GB", "caller_us": " us"}
# The share of results that must be right. nvJPEG's pixels differ a little from Pillow's.
LEAST_AGREEMENT = {"nvjpeg": 0.8}
USUAL_AGREEMENT = 0.999


def be_contender(name: str, folder: Path) -> None:
    entry, began = pickle.loads((folder / "entry").read_bytes())
    total = len(entry.items)
    results: list[Any] = [None] * total
    marks = {}
    wanted = {0, total // 4 - 1, total - 1}
    for number, (index, result) in enumerate(CONTENDERS[name].run(entry)):
        results[index] = result
        if number in wanted:
            marks[number] = time.time() - began, time.process_time()
    (first, _), (quarter, cpu_before), (last, cpu_after) = marks[0], marks[total // 4 - 1], marks[total - 1]
    steady = total - total // 4
    figures = {"items": total, "rate": steady / (last - quarter), "first": first, "whole": last}
    figures["caller_us"] = (cpu_after - cpu_before) / steady * 1e6
    if results[0] is not None:
        import numpy as np

        right = np.load(folder / "right.npy")
        got = np.array([result.numpy() if hasattr(result, "numpy") else result for result in results])
        figures["agreement"] = entry.job.agreement(got, right[np.arange(total) % len(right)])
    (folder / "figures").write_text(json.dumps(figures))


def be_referee(job_name: str, model: str, folder: Path) -> None:
    """Make the distinct items, and compute their results in a plain loop."""
    import numpy as np
    import torch
    from batch_jobs.contenders import run_batch

    entry = Entry(job_name, [], model, "cuda" if torch.cuda.is_available() else "cpu", folder)
    items, entry.model_name = entry.job.make(folder, model)
    entry.items = items if entry.device == "cuda" else items[:31]
    network, preprocess = entry.model().to(entry.device).reference, entry.preprocessor()
    batches = [entry.items[start : start + 32] for start in range(0, len(entry.items), 32)]
    rows = [run_batch(network, entry.job.collate(list(map(preprocess, batch))), entry.device) for batch in batches]
    right = np.concatenate(rows)
    if entry.job.agreement(right, np.roll(right, 1, axis=0)) > 0.7:
        raise SystemExit("the items' results are too much alike for a check")
    np.save(folder / "right.npy", right)
    (folder / "distinct").write_bytes(pickle.dumps(entry))


def gpu_meter() -> Callable[[], int]:
    if importlib.util.find_spec("pynvml") is None:
        return lambda: 0
    import pynvml

    try:
        pynvml.nvmlInit()
    except pynvml.NVMLError:  # there is no GPU
        return lambda: 0
    return lambda: pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0)).used


def measure(name: str, entry: Entry, arguments: argparse.Namespace) -> dict[str, Any]:
    """Memory is the whole machine's, above what it was before."""
    meters = {"host": lambda: -psutil.virtual_memory().available, "gpu": gpu_meter()}
    before = {kind: meter() for kind, meter in meters.items()}
    peaks = dict(before)
    command = [sys.executable, __file__, "--contender", name, "--folder", str(entry.folder)]
    if CONTENDERS[name].is_isolated:
        command = [*isolation.PREFIX, sys.executable, isolation.__file__, *command]
    path = os.pathsep.join([str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])])
    figures = entry.folder / "figures"
    figures.unlink(missing_ok=True)
    (entry.folder / "entry").write_bytes(pickle.dumps((entry, began := time.time())))
    with tempfile.TemporaryFile("w+") as log:
        child = psutil.Popen(command, env={**os.environ, **QUIET, "PYTHONPATH": path}, stdout=log, stderr=log)
        while child.poll() is None:
            peaks = {kind: max(peaks[kind], meter()) for kind, meter in meters.items()}
            time.sleep(0.2)
            if time.time() > began + arguments.timeout:
                for process in [*child.children(recursive=True), child]:
                    process.kill()
                child.wait()
        log.seek(0)
        if arguments.verbose or not figures.exists():
            print(log.read()[-2000:])
    if not figures.exists():
        return {"error": "it failed, or did not finish in time"}
    found = json.loads(figures.read_text()) | {kind: (peaks[kind] - before[kind]) / 1e9 for kind in meters}
    if found.get("agreement", 1) < LEAST_AGREEMENT.get(name, USUAL_AGREEMENT):
        return {"error": f"only {found['agreement']:.1%} of its results are right"}
    return found


def run_job(job: str, folder: Path, arguments: argparse.Namespace) -> dict[str, list[dict[str, Any]]]:
    referee = [sys.executable, __file__, "--referee", job, "--model", arguments.model, "--folder", str(folder)]
    subprocess.run(referee, check=True, stdout=subprocess.DEVNULL)
    entry = pickle.loads((folder / "distinct").read_bytes())
    distinct = entry.items
    print(f"{job} on {entry.device}: items, rate, first result, whole time, host and GPU memory, caller's CPU")
    table: dict[str, list[dict[str, Any]]] = {}
    for name in arguments.only * arguments.runs:
        contender = CONTENDERS[name]
        if job not in contender.shares or (name == "nvjpeg" and entry.device == "cpu"):
            continue
        if importlib.util.find_spec(contender.needs) is None or (contender.is_isolated and isolation.obstacle()):
            print(f"  {name:<12} skipped: it needs {contender.needs}, or cannot be kept off the network")
            continue
        total = max(8, int(getattr(arguments, job) * contender.shares[job]))
        entry.items = list(itertools.islice(itertools.cycle(distinct), total))
        row = measure(name, entry, arguments)
        table.setdefault(name, []).append(row)
        checked = f" {row['agreement']:.1%} right" if "agreement" in row else ""
        print(f"  {name:<12} {row.get('error') or ROW.format(**row)}{checked}", flush=True)
    return table


def summarize(table: dict[str, list[dict[str, Any]]]) -> None:
    """A ratio is taken within a round. A run that failed is left out."""
    print("  medians and ranges, and gpupool's rate over each")
    for name, rows in table.items():
        if finished := [row for row in rows if "rate" in row]:
            texts = [Spread.of(row[key] for row in finished).text(unit) for key, unit in UNITS.items()]
            rounds = zip(table.get("gpupool", []), rows, strict=False)
            if ratios := [ours["rate"] / row["rate"] for ours, row in rounds if "rate" in ours and "rate" in row]:
                texts.append(Spread.of(ratios).text("x"))
            print(f"  {name:<12}", ", ".join(texts))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--jobs", nargs="+", choices=["photos", "texts"], default=["photos", "texts"])
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="repeats are allowed")
    parser.add_argument("--runs", type=count, default=1, help="rounds, for a median and a range (default: 1)")
    parser.add_argument("--photos", type=count, default=40_000, help="how many (default: 40,000)")
    parser.add_argument("--texts", type=count, default=400_000, help="how many (default: 400,000)")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="its name or folder")
    parser.add_argument("--timeout", type=positive, default=300, help="seconds for each contender")
    parser.add_argument("--json", type=output_file)
    parser.add_argument("--verbose", action="store_true", help="show what each contender prints")
    for hidden in ("--contender", "--referee", "--folder"):
        parser.add_argument(hidden, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        be_contender(arguments.contender, Path(arguments.folder))
        return 0
    if arguments.referee:
        be_referee(arguments.referee, arguments.model, Path(arguments.folder))
        return 0
    tables = {}
    for job in arguments.jobs:
        with tempfile.TemporaryDirectory() as folder:
            tables[job] = run_job(job, Path(folder), arguments)
        summarize(tables[job])
    if arguments.json:
        arguments.json.write_text(json.dumps(tables, indent=1))
    return any("error" in row for table in tables.values() for rows in table.values() for row in rows)


if __name__ == "__main__":
    sys.exit(main())
