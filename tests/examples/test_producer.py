import pytest

from tests.support.scripts import ROOT, run_python


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_every_item_is_right_and_the_producer_stops(device, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    lines = run_python(ROOT / "examples/producer.py", cwd=tmp_path, **hidden).stdout.splitlines()
    lines.remove(f"The producer on {device} has stopped.")
    assert lines == [*(f"Read 30 values, all {i}" for i in (1, 2, 3)), "Sums of the next three: [120.0, 150.0, 180.0]"]
