"""A breakpoint in a task."""

import io
import pdb

import pytest

from gpupool import GPUPoolError


def with_builtin():
    breakpoint()
    return "passed"


def with_pdb():
    pdb.set_trace()


@pytest.mark.contract
@pytest.mark.parametrize("task", [with_builtin, with_pdb])
def test_it_says_where_it_is_and_how_to_debug_in_the_caller(solo, capsys, task):
    place = f"test_debugger.py:{task.__code__.co_firstlineno + 1}"
    with pytest.raises(GPUPoolError, match=f"{place}.* call the function in the caller"):
        solo.submit(task).result()
    assert capsys.readouterr() == ("", "")


@pytest.mark.also_ray
def test_it_is_passed_when_breakpoints_are_off(new_pool, monkeypatch):
    monkeypatch.setenv("PYTHONBREAKPOINT", "0")
    assert new_pool().submit(with_builtin).result() == "passed"


def test_a_debugger_with_input_of_its_own_works(solo):
    def task(secret):
        shown = io.StringIO()
        pdb.Pdb(stdin=io.StringIO("p secret * 2\ncontinue\n"), stdout=shown, nosigint=True).set_trace()
        return shown.getvalue()

    assert "(Pdb) 42" in solo.submit(task, 21).result()
