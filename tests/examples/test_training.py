import re

import pytest

from tests.support.scripts import ROOT, run_python


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", ["hogwild", "periodic_sync", "ddp"])
def test_the_callers_model_learns_the_digits(name, device, tmp_path):
    # With a thread for each core, every small step would wait for the cores that other tests are using.
    on_cpu = {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"} if device == "cpu" else {}
    output = run_python(ROOT / f"examples/{name}.py", cwd=tmp_path, **on_cpu).stdout
    before, after = map(float, re.findall(r"Held-out accuracy \w+: ([\d.]+)%", output))
    assert before < 30 and after > 90
