import json

from tests.support.scripts import ROOT, run_python, write_script

RACE = ROOT / "benchmarks/race.py"
JOBS = {"noop", "small", "roundtrip", "resnet", "filter"}

# It dies on numbers, and gives each tensor the answer to the one before it.
FAULTY_POOL = """
    import os
    from concurrent.futures import ThreadPoolExecutor

    class GPUPoolExecutor(ThreadPoolExecutor):
        def map(self, fn, items):
            if isinstance(items[0], int):
                os._exit(7)
            return map(fn, items[:1] + items[:-1])
"""


def race(folder, *arguments, **options):
    done = run_python(RACE, "--quick", "--json", "race.json", *arguments, cwd=folder, **options)
    return done.stdout, json.loads((folder / "race.json").read_text())


def test_every_contender_gets_every_job_right(tmp_path):
    output, figures = race(tmp_path, "--timeout", 120)
    for name, row in figures["results"].items():
        allowed = {"ok", "skipped"} if name in ("loky", "ray") else {"ok"}
        assert {outcome["status"] for outcome in row.values()} <= allowed, (name, row)
    assert set(figures["results"]["gpupool"]) == set(figures["ratios"]) == JOBS
    assert "torch.multiprocessing.Pool" in output


def test_a_crash_costs_one_figure_and_a_wrong_result_fails_the_race(tmp_path):
    write_script(tmp_path, FAULTY_POOL, "gpupool.py")
    choice = ["--contenders", "gpupool", "loop", "--jobs", "noop", "resnet", "filter"]
    output, figures = race(tmp_path, *choice, status=1, PYTHONPATH=str(tmp_path), CUDA_VISIBLE_DEVICES="")
    statuses = {name: [job["status"] for job in row.values()] for name, row in figures["results"].items()}
    assert statuses == {"gpupool": ["failed", "wrong", "wrong"], "loop": ["ok", "ok"]}
    assert "ended with status 7" in output
    assert figures["ratios"] == {}
