"""Functions, globals and classes that live in cells, or in a program that has no file."""

import itertools
import types

import pytest

from gpupool._code.caller import slow_globals
from tests.support.gates import eventually
from tests.support.scripts import run_python, write_script

pytestmark = [pytest.mark.also_ray, pytest.mark.also_windows]

PROGRAM = """
import dataclasses
from gpupool import GPUPoolExecutor, per_worker

x = [1, 2]

@dataclasses.dataclass
class Seen:
    as_global: list
    as_argument: list

@per_worker
def load():
    print("loading")
    return Seen

def look(argument):
    return load()(x, argument)

if __name__ == "__main__":
    x.append(3)
    with GPUPoolExecutor(1) as ex:
        for _ in range(2):
            seen = ex.submit(look, x).result()
            print(type(seen) is Seen, seen.as_global, seen.as_argument)
"""

# How a global is made, how a task reads 0 from it, and how the caller makes that 1.
CHANGES = {
    "nested": ("{'a': [[0]]}", "value['a'][0][0]", "value['a'][0][0] = 1"),
    "attribute": ("types.SimpleNamespace(a=0)", "value.a", "value.a = 1"),
    "class attribute": ("type('Config', (), {'a': 0})", "value.a", "value.a = 1"),
    "function attribute": ("lambda: 0", "getattr(value, 'a', 0)", "value.a = 1"),
    "array": ("numpy.zeros(300_000)", "value.sum()", "value[123_457] = 1"),
    "weights": ("torch.nn.PReLU(init=0)", "value.weight.item()", "value.weight.data += 1"),
    "training flag": ("torch.nn.Dropout().eval()", "value.training", "value.train()"),
    "equal but of another type": ("0", "type(value) is float", "value = 0.0"),
}


@pytest.mark.parametrize(
    "arguments", [["-c", PROGRAM], ["-"], ["-m", "package.program"]], ids=["-c", "standard input", "-m"]
)
def test_a_program_however_it_is_started(tmp_path, arguments):
    (tmp_path / "package").mkdir()
    write_script(tmp_path / "package", PROGRAM, "program.py")
    done = run_python(*arguments, stdin=PROGRAM, cwd=tmp_path)
    assert (done.stdout.splitlines(), done.stderr) == (["loading", *["True [1, 2, 3] [1, 2, 3]"] * 2], "")


def test_a_lazy_global_lasts_through_edits_until_the_caller_rebinds_it(solo, cell, gate):
    source = """
        def predict():
            global model
            if model is None:
                gate.arrive()
                model = 10
            return model + {}
    """
    cell("model = None", gate=gate)
    for edit in range(3):
        cell(source.format(edit))
        assert solo.submit(cell.predict).result() == 10 + edit
    assert (len(gate.arrivals()), cell.model) == (1, None)
    cell("model = 20")
    assert solo.submit(cell.predict).result() == 22


def test_rerunning_the_cell_that_makes_a_cache_empties_it(solo, cell):
    cell("def remember(key): cache[key] = 1; return list(cache)")
    for _ in range(2):
        cell("cache = {}")
        assert list(solo.map(cell.remember, "ab")) == [["a"], ["a", "b"]]


@pytest.mark.parametrize("name", CHANGES)
def test_a_value_that_the_caller_changed_is_never_stale(solo, cell, name):
    make, read, change = CHANGES[name]
    cell(f"import numpy, torch, types\nvalue = {make}\ndef read(): return {read}")
    assert solo.submit(cell.read).result() == 0
    cell(change)
    assert solo.submit(cell.read).result() == 1


def test_a_global_that_the_caller_deleted_is_gone(solo, cell):
    cell("value = 1\ndef read(): return value")
    assert solo.submit(cell.read).result() == 1
    cell("del value")
    assert isinstance(solo.submit(cell.read).exception(), NameError)


def test_two_maps_in_flight_each_see_the_globals_of_their_own_call(pool, cell):
    cell("factors = [1]\ndef scale(x): return x * factors[0]")
    first = pool.map(cell.scale, range(20), buffersize=2)
    cell("factors[0] = -1")
    second = pool.map(cell.scale, range(20), buffersize=2)
    assert list(zip(first, second, strict=True)) == [(x, -x) for x in range(20)]


def test_instances_of_a_redefined_class_each_keep_their_own(solo, cell):
    instances = []
    for version in range(2):
        cell(f"class Thing:\n    def version(self): return {version}")
        instances.append(solo.submit(cell.Thing).result())
    results = list(solo.map(lambda thing: (type(thing), thing.version()), instances))
    assert results == [(type(instances[0]), 0), (cell.Thing, 1)]


def test_a_traceback_shows_the_lines_of_every_cell_that_it_passes(solo, cell):
    cell("class Refused(Exception): pass\ndef inner():\n    raise Refused('in' + 'ner')")
    cell("def outer():\n    return 1 + inner()")
    error = solo.submit(cell.outer).exception()
    assert type(error) is cell.Refused
    assert "return 1 + inner()" in str(error.__cause__) and "raise Refused('in' + 'ner')" in str(error.__cause__)


def test_a_captured_value_that_slows_every_submit_gets_one_warning(solo, cell, notices):
    cell("vocabulary = {str(i): i for i in range(150_000)}\ndef look_up(word): return vocabulary[word]")
    assert [solo.submit(cell.look_up, str(i)).result() for i in range(6)] == list(range(6))
    assert len(eventually(lambda: notices("vocabulary", "share", "per_worker"), "the warning", patience=5)) == 1


def test_a_value_that_is_only_slow_the_first_time_gets_no_warning(solo, cell, notices, monkeypatch):
    clock = itertools.chain([0.0], itertools.repeat(1.0))
    monkeypatch.setattr(slow_globals, "time", types.SimpleNamespace(thread_time=lambda: next(clock)))
    cell("words = [str(i) for i in range(10_000)]")
    cell("def count(): return words[-1]")
    assert solo.submit(cell.count).result() == "9999"
    assert not notices("every submit")
