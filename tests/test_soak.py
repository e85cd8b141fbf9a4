from tests.support.scripts import ROOT, run_python


def test_a_short_soak_passes(tmp_path):
    done = run_python(ROOT / "benchmarks/soak.py", "--seconds", 3, "--pause", 0.3, "--seed", 1, cwd=tmp_path)
    assert all(word in done.stdout for word in ["forks", "interrupts", "kills", "stops", "passed"])
