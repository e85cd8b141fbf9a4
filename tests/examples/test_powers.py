import pytest

from tests.support.scripts import ROOT, run_python


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_all_three_forms_are_right(device, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    output = run_python(ROOT / "examples/powers.py", cwd=tmp_path, **hidden).stdout
    assert output.count(": right") == 3
    assert f"already on {device}" in output
    assert "125., 216." in " ".join(output.partition("X ** 3")[2].replace("0000", "").split())
