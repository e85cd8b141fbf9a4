import json
import shutil

from tests.support.kernels import running_kernel
from tests.support.scripts import ROOT

CELLS = [c for c in json.loads((ROOT / "examples/notebook.ipynb").read_text())["cells"] if c["cell_type"] == "code"]


def test_no_outputs_are_stored():
    assert all(cell["outputs"] == [] and cell["execution_count"] is None for cell in CELLS)


def test_it_runs_from_top_to_bottom_and_loads_the_model_once_in_each_process(tmp_path):
    shutil.copy(ROOT / "examples/notebook_worker.py", tmp_path)
    with running_kernel(tmp_path) as kernel:
        cells = [kernel.run("".join(cell["source"])) for cell in CELLS]
        workers = int(kernel.value("max(1, torch.cuda.device_count())"))
    table, _, warm, cold, agrees, _ = (cell.shown for cell in cells)
    assert "<table" in table["text/html"]
    assert 0.25 < float(warm["text/plain"]) < float(cold["text/plain"]) <= 1
    assert agrees["text/plain"] == "True"
    assert 2 <= sum(cell.stdout.count("Loading the model") for cell in cells) <= workers + 1
    assert [cell.stderr for cell in cells if cell.stderr] == []
