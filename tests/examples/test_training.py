import re

import pytest

from tests.support.scripts import ROOT, run_python


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["hogwild", "periodic_sync", "ddp"])
def test_the_callers_model_learns_the_digits(name, device, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    output = run_python(ROOT / f"examples/{name}.py", cwd=tmp_path, **hidden).stdout
    before, after = map(float, re.findall(r"Held-out accuracy \w+: ([\d.]+)%", output))
    assert before < 30 and after > 90
