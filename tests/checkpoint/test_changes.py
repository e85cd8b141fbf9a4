"""Whatever decides a result is in the key or in the warning, and nothing else is."""

import contextlib
import functools
import shutil
import sqlite3
import sys

import pytest
import torch

from gpupool import CheckpointError
from gpupool._checkpoint.digest import format1
from gpupool._checkpoint.job import Initializer
from tests.checkpoint.stores import opened, resume
from tests.support.scripts import ROOT, run_script

IMPORTS = "import contextlib, dataclasses, enum, functools, gpupool, numpy as np, torch\n"
DECORATORS = [
    "torch.no_grad()", "torch.inference_mode()", "torch.autocast('cpu')", "torch.vmap", "functools.cache",
    "functools.singledispatch", "contextlib.contextmanager", "np.vectorize", "gpupool.split_on_oom",
    "gpupool.per_worker", "torch.compile", "torch.compiler.disable",
]  # fmt: skip
# Each has the number 111 in something that decides what `task` returns.
FUNCTIONS = {
    **{name: f"@{name}\ndef task(x): return x + 111" for name in DECORATORS},
    "a decorated helper": "@torch.no_grad()\ndef helper(): return 111\ndef task(x): return helper()",
    "a decorator's option": "@functools.partial(torch.vmap, chunk_size=111)\ndef task(x): return x",
    "a registered case": "@functools.singledispatch\ndef task(x): pass\ntask.register(int, lambda x: 111)",
    "a decorated method": "class A:\n @torch.no_grad()\n def __call__(self, x): return 111\ntask = A()",
    "a base's method": "class A:\n def __call__(self, x): return 111\nclass B(A): pass\ntask = B()",
    "a setter": "class A:\n a = property(None, lambda self, v: 111)\ndef task(x): A().a = x",
    "a metaclass": "class M(type):\n def __call__(cls): return 111\nclass A(metaclass=M): pass\ndef task(x): A()",
    "an enum's value": "class E(enum.Enum):\n A = 111\ndef task(x): return E(x)",
    "a default factory": "@dataclasses.dataclass\nclass A:\n a: int = dataclasses.field(default_factory=lambda: 111)\n"
    "def task(x): return A()",
    "a pydantic default": "import pydantic\nclass A(pydantic.BaseModel):\n a: int = 111\ndef task(x): return A()",
    "a module's hook": "task = torch.nn.ReLU()\ntask.register_forward_hook(lambda *_: 111)",
    "a tensor's hook": "w = torch.ones(1, requires_grad=True)\nw.register_hook(lambda g: 111)\ndef task(x): return w",
    "a compiled module": "task = torch.compile(torch.nn.Threshold(0, 111))",
    "a wrapped module": "task = gpupool.split_on_oom(torch.nn.Threshold(0, 111))",
    "a subclass of partial": "class P(functools.partial):\n def __call__(self, x): return 111\ntask = P(abs)",
    "a dict's view": "KEYS = {111: 1}.keys()\ndef task(x): return x in KEYS",
}
# Each has it in something that decides what `item` does.
DATA_OF_CLASSES = {
    "a number": "class A: n = 111\nitem = A()",
    "a list": "class A: n = [1, {'a': 111}]\nitem = A()",
    "a tensor": "class A: n = torch.tensor(111)\nitem = A()",
    "a base's": "class A: n = [111]\nclass B(A): pass\nitem = B()",
    "the class itself": "class item: n = [111]",
    "a dataclass's default": "@dataclasses.dataclass\nclass A: n: int = 111\nitem = A()",
    "a decorated function": "@torch.no_grad()\ndef item(): return 111",
    "a hook": "item = torch.nn.ReLU()\nitem.register_forward_hook(lambda *_: 111)",
    "an optimizer's attribute": "item = torch.optim.SGD([torch.ones(1)])\nitem.clip = 111",
}
CODE_OF_CLASSES = {
    "a method": "class A:\n def f(self): return 111\nitem = A()",
    "a base's method": "class A:\n @torch.no_grad()\n def f(self): return 111\nclass B(A): pass\nitem = [B()]",
    "a global that it reads": "N = 111\nclass A:\n def f(self): return N\nitem = A()",
    "an object on it": "class B: n = 111\nclass A: inner = B()\nitem = A()",
    "a model's forward": "class A(torch.nn.Module):\n def forward(self): return 111\nitem = A()",
    "pydantic": "import pydantic\nclass A(pydantic.BaseModel):\n n: int = 1\n def f(self): return 111\nitem = A()",
}


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


@pytest.fixture
def define(cell):
    def run(source, number=111):
        if "pydantic" in source:
            pytest.importorskip("pydantic")
        cell(IMPORTS + source.replace("111", str(number)))
        return cell

    return run


@pytest.mark.parametrize("source", FUNCTIONS.values(), ids=FUNCTIONS)
def test_an_edit_of_the_function_warns(path, define, notices, source):
    first = resume(path, [1], function=define(source).task)
    assert resume(path, [1], function=define(source).task) == first and notices() == []
    assert resume(path, [1], function=define(source, 222).task) == first
    assert len(notices("the source of")) == len(notices()) == 1


@pytest.mark.parametrize("source", DATA_OF_CLASSES.values(), ids=DATA_OF_CLASSES)
@pytest.mark.parametrize("how", ["item", "partial"])
def test_an_argument_with_other_data_is_computed_again(path, define, notices, source, how):
    def run(number):
        item = define(source, number).item
        return resume(path, [item]) if how == "item" else resume(path, [1], function=functools.partial(abs, item))

    first, edited = run(111), run(222)
    assert first != edited and (run(111), run(222)) == (first, edited)
    assert notices() == []


@pytest.mark.parametrize("source", CODE_OF_CLASSES.values(), ids=CODE_OF_CLASSES)
def test_an_edit_of_an_arguments_class_warns(path, define, notices, source):
    first = resume(path, [0, define(source).item])
    assert resume(path, [0, define(source).item]) == first and notices() == []
    assert resume(path, [0, define(source, 222).item]) == first
    assert len(notices("an argument's class, __main__.")) == len(notices()) == 1


def test_two_runs_of_one_program_agree(tmp_path):
    """The second has other addresses, hash seeds and line numbers, has made more hooks, and has called its code."""
    pytest.importorskip("pydantic")
    source = """
        import os, warnings, torch
        from tests.checkpoint.stores import resume
        from tests.checkpoint.test_changes import *

        exec(IMPORTS)
        warnings.simplefilter("error", RuntimeWarning)
        is_second = os.environ["PYTHONHASHSEED"] == "2"
        for number, source in enumerate([*FUNCTIONS.values(), *DATA_OF_CLASSES.values(), *CODE_OF_CLASSES.values()]):
            task, item = abs, 1
            exec("\\n" * is_second + source)
            if is_second:
                torch.nn.ReLU().register_forward_hook(print)
                if source.startswith(("@torch.no_grad", "@torch.autocast", "@functools.singledispatch")):
                    task(1)
            print(resume(str(number), [item], function=task))
        print(resume("scripted", [torch.jit.script(torch.nn.MaxPool2d(2))]))
    """
    first, second = (run_script(tmp_path, source, PYTHONHASHSEED=seed).stdout for seed in "12")
    assert first == second


@pytest.mark.parametrize("statement", ["import {0}; return {0}.value()", "from {0} import value; return value()"])
def test_a_module_that_only_the_task_imports_is_watched(path, cell, new_module, notices, statement):
    inner = new_module("N = 1")
    outer = new_module(f"from {inner.name} import N\ndef value(): return N")
    cell(f"def task(x): {statement.format(outer.name)}")
    resume(path, [1], function=cell.task)
    assert outer.name not in sys.modules
    outer.load()
    inner.write("N = 1  # only a comment")
    resume(path, [1], function=cell.task)
    assert notices() == []
    inner.write("N = 2")
    resume(path, [1], function=cell.task)
    assert len(notices("the source of")) == 1


def test_a_module_as_an_argument_is_watched(path, new_module, notices):
    module = new_module("RATE = 1")
    for _ in range(2):
        resume(path, [1], constants=[module.load()])
    assert notices() == []
    resume(path, [1], constants=[module.reload("RATE = 2")])
    assert len(notices("an argument's module", module.name)) == 1


@pytest.mark.parametrize(
    "changed",
    [{"initializer": None}, {"initializer": repr}, {"initargs": ("large",)}, {"initargs": (torch.ones(1 << 21),)}],
    ids=["none", "another", "arguments", "large arguments"],
)
def test_another_initializer_warns(path, notices, changed):
    job = {"initializer": print, "initargs": (torch.zeros(1 << 21),)}
    assert resume(path, [1], **job) == resume(path, [1], **job) and notices() == []
    resume(path, [1], **job | changed)
    assert len(notices("initializer")) == len(notices()) == 1


def test_an_initializer_counts_as_it_was_when_the_pool_was_made():
    options = {"model": "small"}
    initializer = Initializer(print, (options,))
    options["model"] = "large"
    assert initializer.digest() == Initializer(print, ({"model": "small"},)).digest()


def test_another_mode_warns_and_is_named(path, notices):
    resume(path, [1])
    with torch.autocast("cpu"):
        resume(path, [1])
    assert len(notices("modes and settings", "autocast", "from its default to")) == len(notices()) == 1


def test_a_warning_is_about_the_results_that_are_reused(path, define, notices):
    def run(number, items):
        resume(path, items, function=define("def task(x): return 111", number).task)

    run(111, "ab")
    run(222, "cd")
    run(111, "ab")
    run(222, "cd")
    assert notices() == []
    run(111, "abcd")  # the edit has been undone, but two of these results are its own
    assert len(notices()) == 1


def test_a_job_of_several_functions(path, define, notices):
    def run(number=111, size=1, **changes):
        job = {"preprocess": functools.partial(define("def load(size, x): return 111", number).load, size)}
        return resume(path, ["a"], **job | {"postprocess": None, "watched": {"the dataset": 1}} | changes)

    first = run()
    assert run(size=2) != first == run() and notices() == []
    assert run(222, watched={"the dataset": 2}) == first
    assert len(notices("the source of __main__.load")) == len(notices("the dataset has changed")) == 1
    with pytest.raises(CheckpointError, match=r"postprocess=builtins\.len"):
        run(postprocess=len)


@pytest.fixture
def format1_path(path):
    """A file as the first release leaves it before its first result."""
    shutil.copy(ROOT / "tests/fixtures/format-1.checkpoint", path)
    with contextlib.closing(sqlite3.connect(path)) as database:
        database.executescript("DELETE FROM results; DELETE FROM job")
    return path


def as_the_first_release_left_it(path, function):
    with contextlib.closing(sqlite3.connect(path)) as database, database:
        database.execute("DROP TABLE facts")
        database.execute("UPDATE job SET source = ?", (format1.Digester().of(function),))


def test_a_format_1_file_is_extended_and_from_then_on_sees_every_change(format1_path, define, notices):
    source = "@torch.no_grad()\ndef task(x): return 111\nclass A: n = [111]"

    def run(items, number=111, **job):
        names = define(source, number)
        return resume(format1_path, [(names.A(), names.task, item) for item in items], function=names.task, **job)

    first = run("ab")
    as_the_first_release_left_it(format1_path, define(source).task)
    second = run("abc")
    assert second[:2] == first and run("abc") == second and notices() == []
    with contextlib.closing(sqlite3.connect(format1_path)) as database:
        assert database.execute("PRAGMA user_version").fetchall() == [(1,)]
    assert run("a", 222, initializer=print) == first[:1]
    assert [len(notices(word)) for word in ("the source of", "initializer", "argument's class", "argument's code")] == [
        1
    ] * 4


def test_a_format_1_file_does_not_adopt_a_function_that_has_changed(format1_path, define, notices):
    source = "def task(x): return 111"
    resume(format1_path, [(1,)], function=define(source).task)
    as_the_first_release_left_it(format1_path, define(source).task)
    for number in 222, 222, 111:
        resume(format1_path, [(1,)], function=define(source, number).task)
    assert len(notices()) == 2


def test_an_item_that_cannot_be_compared_is_computed_with_one_warning(path, notices):
    items = [1, (n for n in ()), (n for n in ()), 2]
    first, second = resume(path, items), resume(path, items)
    assert [one == other for one, other in zip(first, second, strict=True)] == [True, False, False, True]
    assert len(notices("cannot be stored", "generator")) == 2
    with opened(path, constants=items) as store:
        assert [entry.key for entry in store.find([1])] == [None]
