"""`per_worker`: what is loaded once, and when it is let go."""

import contextlib
import os
import sqlite3

import pytest

from gpupool import WorkerCrashedError, per_worker
from tests.support.faults import die, fail_at_first
from tests.support.gates import eventually
from tests.support.models import events
from tests.support.tasks import on_every_worker, throw

pytestmark = pytest.mark.also_ray

SOURCE = """
from gpupool import per_worker
from tests.support.models import Model

PREFIX = "a"
OPTIONS = {"suffix": "b"}
UNREAD = 0

def helper():
    return "c"

@per_worker
def load(size="d"):
    return Model(JOURNAL, PREFIX + OPTIONS["suffix"] + helper() + size + "e")

def task(*args, **kwargs):
    return load(*args, **kwargs).name
"""


@pytest.fixture
def journal(tmp_path):
    return str(tmp_path / "journal")


@pytest.fixture(params=["cell", "module"])
def define(request, journal, cell, new_module):
    """Runs the source, or an edit of it, as a cell or as a module that is then reloaded."""
    module = new_module("")
    module.load()

    def run(old="", new=""):
        source = SOURCE.replace(old, new).replace("JOURNAL", repr(journal))
        if request.param == "module":
            return module.reload(source)
        cell(source)
        return cell

    return run


def test_a_loader_runs_once_in_each_worker(pool, define, journal, gates):
    code = define()
    for _ in range(2):
        assert on_every_worker(pool, 2, gates(), code.task) == ["abcde"] * 2
    pids = on_every_worker(pool, 2, gates(), os.getpid)
    assert [events(journal, pid) for pid in (*pids, os.getpid())] == [["load abcde"], ["load abcde"], []]


def test_a_loader_runs_once_for_each_set_of_arguments(solo, define, journal):
    code = define()
    assert list(solo.map(code.task, "1212")) == ["abc1e", "abc2e"] * 2
    assert [solo.submit(code.task, size=size).result() for size in "343"] == ["abc3e", "abc4e", "abc3e"]
    assert events(journal) == [f"load abc{size}e" for size in "1234"]


def test_the_initializer_loads_for_the_tasks_and_again_in_a_replacement(new_pool, define, journal):
    code = define()
    executor = new_pool(initializer=code.load)
    assert executor.submit(code.task).result() == "abcde"
    assert isinstance(executor.submit(die).exception(), WorkerCrashedError)
    assert executor.submit(code.task).result() == "abcde"
    assert events(journal) == ["load abcde"] * 2


@pytest.mark.parametrize(
    ("old", "new", "result"),
    [(".name", ".name.upper()", "ABCDE"), ("UNREAD = 0", "UNREAD = 1\n\n# The loader moves down.", "abcde")],
    ids=["its caller", "the lines above it"],
)
def test_editing_something_else_keeps_the_value(solo, define, journal, old, new, result):
    solo.submit(define().task).result()
    assert solo.submit(define(old, new).task).result() == result
    assert events(journal) == ["load abcde"]


@pytest.mark.parametrize("letter", "abcde", ids=["global", "dict", "helper", "default", "body"])
def test_editing_the_loader_frees_the_old_value_before_the_new_one_loads(solo, define, journal, letter):
    edited = "abcde".replace(letter, "X")
    solo.submit(define().task).result()
    assert solo.submit(define(f'"{letter}"', '"X"').task).result() == edited
    assert events(journal) == ["load abcde", "free abcde", f"load {edited}"]


def test_a_global_changed_in_place_frees_the_values_of_all_arguments(solo, cell, journal):
    cell(SOURCE, JOURNAL=journal)
    list(solo.map(cell.task, "12"))
    cell.OPTIONS["suffix"] = "X"
    assert solo.submit(cell.task, "1").result() == "aXc1e"
    assert (sorted(events(journal)[2:4]), events(journal)[4:]) == (["free abc1e", "free abc2e"], ["load aXc1e"])


def test_clear_frees_the_value_in_the_caller_and_the_idle_workers_of_every_pool(pool, solo, define, journal, gate):
    code = define()
    on_every_worker(pool, 2, gate, code.task)
    solo.submit(code.task).result()
    code.task()
    code.load.clear()
    eventually(lambda: events(journal).count("free abcde") == 4, "all four to be freed", patience=10)
    assert solo.submit(code.task).result() == "abcde"
    assert events(journal).count("load abcde") == 5


def test_a_task_submitted_after_clear_loads_again_but_other_loaders_keep_theirs(solo, cell, journal):
    cell(SOURCE + "@per_worker\ndef other(): return Model(JOURNAL, 'other')", JOURNAL=journal)
    cell("def both(): other(), load()")
    solo.submit(cell.both).result()
    cell.load.clear()
    solo.submit(cell.both).result()
    assert events(journal) == ["load other", "load abcde", "free abcde", "load abcde"]


def test_loaders_from_one_factory_are_told_apart(solo):
    def make(name):
        return per_worker(lambda: name)

    assert [solo.submit(make(name)).result() for name in "aba"] == list("aba")


def test_a_loader_may_use_another_and_follows_its_edits(solo, cell, journal):
    cell(SOURCE + "@per_worker\ndef outer(): return load().name.upper()", JOURNAL=journal)
    assert [solo.submit(cell.outer).result(), solo.submit(cell.task).result()] == ["ABCDE", "abcde"]
    assert events(journal) == ["load abcde"]
    cell("PREFIX = 'x'")
    assert solo.submit(cell.outer).result() == "XBCDE"


def test_a_failure_is_not_kept_and_none_is(solo, gate):
    @per_worker
    def load():
        fail_at_first(gate, 1, lambda: throw(OSError("no weights")))

    assert isinstance(solo.submit(load).exception(), OSError)
    assert [solo.submit(load).result() for _ in range(2)] == [None, None]
    assert len(gate.arrivals()) == 2


def test_outside_a_worker_it_is_a_plain_cache():
    @per_worker
    def load(size):
        """Its own words."""
        return [size]

    first = load(1)
    assert load(1) is first and load(2) == [2]
    load.clear()
    assert load(1) is not first
    assert (load.__name__, load.__doc__) == ("load", "Its own words.")


def test_an_argument_that_is_gone_leaves_its_value_to_no_other(tmp_path):
    @per_worker
    def load(source):
        return source.execute("SELECT * FROM one").fetchone()[0] if hasattr(source, "execute") else "".join(source)

    def from_file(text):
        (tmp_path / "file").write_text(text)
        with open(tmp_path / "file") as file:
            assert load(file) == load(file)
            return load(file)

    def from_database(text):  # it allows no weak reference
        with contextlib.closing(sqlite3.connect(":memory:")) as database:
            database.execute(f"CREATE TABLE one AS SELECT '{text}'")
            return load(database)

    def from_closure(text):
        letters = (letter for letter in text)
        return per_worker(lambda: "".join(letters))()

    for read in from_file, from_database, from_closure, lambda text: load({text: 1}.keys()):
        assert [read(text) for text in "abcdef"] == list("abcdef")


def test_sentinels_are_told_apart():
    load = per_worker(lambda sentinel: [sentinel])
    first, second = object(), object()
    assert [load(first), load(second)] == [[first], [second]] and load(first) is load(first)


@pytest.mark.parametrize("decorator", ["torch.no_grad()", "torch.autocast('cpu')", "functools.singledispatch"])
def test_an_edit_under_a_decorator_is_seen(cell, decorator):
    source = f"""
        import functools, gpupool, torch

        @{decorator}
        def helper(x):
            return [NUMBER]

        load = gpupool.per_worker(lambda: helper(0))
    """
    cell(source.replace("NUMBER", "1"))
    first = cell.load()
    cell.helper("a call is no edit")
    assert cell.load() is first
    cell(source.replace("NUMBER", "2"))
    assert cell.load() == [2]
