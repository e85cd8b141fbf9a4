import pytest

from tests.support.scripts import ROOT, run_python


def test_a_checkout_compared_with_itself_gives_a_ratio_of_one():
    arguments = ROOT, "--jobs", "4 KB map", "--rounds", 1, "--passes", 1, "--seconds", 0.01
    (line,) = run_python(ROOT / "benchmarks/versions.py", *arguments).stdout.splitlines()
    assert line.startswith("4 KB map")
    assert " 1.00x " in line


@pytest.mark.slow
def test_each_stall_is_timed():
    _, *lines = run_python(ROOT / "benchmarks/stalls.py", "--seconds", 0.05).stdout.splitlines()
    assert [" ms, at most " in line for line in lines] == [True] * 4
