import json
import re
import statistics
from xml.etree import ElementTree

import pytest

from tests.support.scripts import ROOT, run_python, write_script

pytestmark = pytest.mark.slow

RACE = ROOT / "benchmarks/race.py"
JOBS = {
    "main": {
        "first", "second", "noop", "submit", "small", "small-chunks", "roundtrip", "roundtrip-shared",
        "resnet", "resnet-retries", "filter", "filter-shared", "filter-shared-retries", "kept",
    },
    "shapes": {"1kb", "32kb", "128kb", "1mb", "16mb", "1gb", "uneven", "dict", "transposed", "stepped", "model"},
}  # fmt: skip

# It dies on numbers, and gives each tensor the answer to the one before it.
FAULTY_POOL = """
    import os
    from concurrent.futures import ThreadPoolExecutor

    class GPUPoolExecutor(ThreadPoolExecutor):
        def __init__(self, retries):
            super().__init__()

        def map(self, fn, items):
            if isinstance(items[0], int):
                os._exit(7)
            return map(fn, items[:1] + items[:-1])
"""


def race(folder, *arguments, **options):
    done = run_python(RACE, "--quick", "--json", "race.json", *arguments, cwd=folder, **options)
    return done.stdout, json.loads((folder / "race.json").read_text())


def test_every_contender_gets_every_job_right(tmp_path):
    output, figures = race(tmp_path, "--set", "all", "--timeout", 120)
    jobs = JOBS["main"] | JOBS["shapes"]
    for name, row in figures["results"].items():
        allowed = {"ok", "skipped"} if name in ("loky", "ray") else {"ok"}
        assert {outcome["status"] for outcome in row.values()} <= allowed, (name, row)
    assert set(figures["results"]["gpupool"]) == jobs
    without_a_link = {"roundtrip-shared"} if figures["device"] == "cpu" else set()
    assert set(figures["ratios"]) == jobs - without_a_link
    assert "torch.multiprocessing.Pool" in output


@pytest.fixture(scope="module")
def short_race(tmp_path_factory):
    folder = tmp_path_factory.mktemp("race")
    jobs = "second", "roundtrip", "roundtrip-shared", "kept", "dict"
    return folder, *race(folder, "--contenders", "gpupool", "expert", "loop", "--jobs", *jobs)


def test_the_report_names_the_best_peer_and_those_that_are_missing(short_race):
    _, output, figures = short_race
    ours, loop, expert = (figures["results"][name]["kept"]["rate"] for name in ("gpupool", "loop", "expert"))
    kept = figures["ratios"]["kept"]
    assert (kept["best"], kept["missing"], kept["met"]) == ("loop", ["futures", "torch", "loky", "ray"], None)
    assert (kept["ratio"], figures["over_expert"]["kept"]["ratio"]) == (ours / loop, ours / expert)
    assert ("A peer wins at every result kept" in output) == (loop > ours)


def test_several_runs_give_medians_and_ranges_of_ratios_within_a_round(tmp_path):
    choice = ["--contenders", "gpupool", "loop", "futures", "--jobs", "first", "small", "small-chunks", "kept", "1kb"]
    output, figures = race(tmp_path, *choice, "--pool-jobs", "small", "kept", "--runs", 3, "--timeout", 120)
    results, ratio = figures["results"], figures["ratios"]["small-chunks"]
    ours, loop = results["gpupool"]["small-chunks"]["rounds"], results["loop"]["small"]["rounds"]
    leads = [our["rates"][0] / their["rates"][0] for our, their in zip(ours, loop, strict=True)]
    assert (ratio["low"], ratio["ratio"], ratio["high"]) == (min(leads), statistics.median(leads), max(leads))
    assert {result["runs"] for result in results["gpupool"].values()} == {3}
    assert {job: result["runs"] for job, result in results["futures"].items()} == {"small": 3, "kept": 1}
    assert re.search(r"chunksize=64 .* A plain loop +\| \S+x \(\S+ to \S+\) +\| 1.5x", output)


def test_the_chart_has_a_bar_for_each_figure(short_race):
    pytest.importorskip("matplotlib")
    folder, _, figures = short_race
    run_python(ROOT / "benchmarks/chart.py", "race.json", "race.svg", cwd=folder)
    texts = [text.text for text in ElementTree.parse(folder / "race.svg").iterfind(".//{*}text")]
    bars = [text for text in texts if text.startswith(("gpupool", "expert", "plain loop"))]
    assert len(bars) == sum(map(len, figures["results"].values()))


def test_the_chart_joins_two_races(short_race, tmp_path):
    pytest.importorskip("matplotlib")
    _, figures = race(tmp_path, "--contenders", "loop", "--jobs", "small", "1kb", "--without", "small")
    assert list(figures["jobs"]) == ["1kb"]
    run_python(ROOT / "benchmarks/chart.py", short_race[0] / "race.json", "race.json", "race.svg", cwd=tmp_path)
    texts = {text.text for text in ElementTree.parse(tmp_path / "race.svg").iterfind(".//{*}text")}
    assert {"1 KB", "every result kept"} <= texts


def test_a_crash_costs_one_figure_and_a_wrong_result_fails_the_race(tmp_path):
    write_script(tmp_path, FAULTY_POOL, "gpupool.py")
    choice = ["--contenders", "gpupool", "loop", "--jobs", "noop", "resnet", "filter"]
    output, figures = race(tmp_path, *choice, status=1, PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    statuses = {name: [job["status"] for job in row.values()] for name, row in figures["results"].items()}
    assert statuses == {"gpupool": ["failed", "wrong", "wrong"], "loop": ["ok", "ok"]}
    assert "ended with status 7" in output
    assert figures["ratios"] == {}
