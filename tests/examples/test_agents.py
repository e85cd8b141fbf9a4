import re

import pytest

from tests.support.scripts import ROOT, run_python, write_script

BENCHMARK = ROOT / "benchmarks/agents.py"

# It answers every call with the answer to the first.
FAULTY_POOL = """
    import types
    from concurrent.futures import ThreadPoolExecutor

    import torch

    def current_worker():
        return types.SimpleNamespace(device=torch.device("cpu"))

    class GPUPoolExecutor(ThreadPoolExecutor):
        def batched(self, fn, **options):
            first = {}
            return lambda row: first.setdefault(row.shape, fn(row[None])[0])
"""


def test_the_return_rises(tmp_path):
    pytest.importorskip("gymnasium")
    arguments = "--agents", 3, "--rounds", 7
    # On a busy machine, threads that wait for each other make so small a model many times slower.
    output = run_python(ROOT / "examples/agents.py", *arguments, cwd=tmp_path, OMP_NUM_THREADS="1").stdout
    returns = [float(value) for value in re.findall(r"mean return +([\d.]+)", output)]
    assert len(returns) == 7
    assert returns[0] < 35 and max(returns[-3:]) > 70


def test_the_benchmark_has_figures_for_every_contender(tmp_path):
    output = run_python(BENCHMARK, "--quick", cwd=tmp_path).stdout
    for observation in ("16 floats", "84x84x4 uint8"):
        rows = re.findall(rf"^\| {observation} +\| [\w.]+, \w+ +\| \S+ +\| (\S+) +\| (\S+) +\|$", output, re.MULTILINE)
        assert len(rows) == 4
        assert all(0 < float(median.replace(",", "")) <= float(tail.replace(",", "")) for median, tail in rows)
    assert re.findall(r"\| (\d+)x +\| applies", output) == ["5", "20"] * 2


def test_several_runs_of_one_case_give_a_median_and_a_range(tmp_path):
    choice = "--runs", 2, "--observations", "frames", "--kinds", "arrays"
    output = run_python(BENCHMARK, "--quick", *choice, cwd=tmp_path).stdout
    ((median, low, high),) = re.findall(r"\| (\S+)x \((\S+) to (\S+)\)", output)
    assert float(low) <= float(median) <= float(high)


def test_a_wrong_answer_fails_the_benchmark(tmp_path):
    write_script(tmp_path, FAULTY_POOL, "gpupool.py")
    assert "Wrong" in run_python(BENCHMARK, "--quick", cwd=tmp_path, status=1, PYTHONPATH=str(tmp_path)).stderr
