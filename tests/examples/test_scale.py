import json

import pytest

from tests.support.scripts import ROOT, run_python


def scale(folder, *arguments, **options):
    run_python(ROOT / "benchmarks/scale.py", "--quick", "--json", "scale.json", *arguments, cwd=folder, **options)
    return json.loads((folder / "scale.json").read_text())["parts"]


@pytest.mark.slow
def test_every_part_gives_its_figures(tmp_path):
    parts = scale(tmp_path)
    rows = {name: len(part["rows"]) for name, part in parts.items()}
    assert rows == {"flat": 2, "idle": 3, "linear": 6, "costs": 7, "launches": 4}
    assert [row["count"] for row in parts["idle"]["rows"]] == [1, 1, 2]
    assert {row["share"]["runs"] for row in parts["linear"]["rows"]} == {3}


def test_a_part_that_takes_too_long_costs_only_itself(tmp_path):
    parts = scale(tmp_path, "--parts", "idle", "launches", "--stretch", 100, "--timeout", 0.5, status=1)
    assert [part["error"] for part in parts.values()] == ["TimeoutError: not finished in 0.5 s"] * 2
