import json

import pytest

from benchmarks.spread import Spread
from tests.support.scripts import ROOT, run_python


@pytest.mark.slow
def test_each_contender_is_timed_and_checked(tmp_path):
    arguments = "--jobs", "photos", "--photos", 8, "--only", "gpupool", "DataLoader", "--json", "out.json"
    printed = run_python(ROOT / "benchmarks/inference.py", *arguments, "--runs", 2, cwd=tmp_path).stdout
    table = json.loads((tmp_path / "out.json").read_text())["photos"]
    assert [row["agreement"] for name in ("gpupool", "DataLoader") for row in table[name]] == [1] * 4
    ratios = [ours["rate"] / row["rate"] for ours, row in zip(table["gpupool"], table["DataLoader"], strict=True)]
    assert printed.splitlines()[-1].endswith(Spread.of(ratios).text("x"))


@pytest.mark.slow
def test_the_callers_costs_are_measured():
    printed = run_python(ROOT / "benchmarks/inference_scale.py", "--items", 4000).stdout
    assert "resuming 4,000 items" in printed
    assert printed.count("us an item") == 4
