import json

import pytest

from tests.support.scripts import ROOT, run_python


@pytest.mark.slow
def test_each_contender_is_timed_and_checked(tmp_path):
    arguments = "--jobs", "photos", "--photos", 8, "--only", "gpupool", "DataLoader", "--json", "out.json"
    run_python(ROOT / "benchmarks/inference.py", *arguments, cwd=tmp_path)
    table = json.loads((tmp_path / "out.json").read_text())["photos"]
    assert {name: row["agreement"] for name, (row,) in table.items()} == {"gpupool": 1, "DataLoader": 1}


@pytest.mark.slow
def test_the_callers_costs_are_measured():
    printed = run_python(ROOT / "benchmarks/inference_scale.py", "--items", 4000).stdout
    assert "resuming 4,000 items" in printed
    assert printed.count("us an item") == 4
