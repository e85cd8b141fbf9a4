import re

import pytest

from tests.support.scripts import ROOT, run_python


def test_a_shared_dataset_costs_its_size_once(tmp_path):
    arguments = "--gigabytes", 0.1, "--seconds", 0.02
    output = run_python(ROOT / "benchmarks/sharing.py", *arguments, cwd=tmp_path, CUDA_VISIBLE_DEVICES="").stdout
    shared, unshared = map(float, re.findall(r"([\d.]+) GB$", output, re.MULTILINE))
    assert shared == pytest.approx(0.1, abs=0.05) and unshared > 0.4
    assert output.count("GB/s") == 2
