"""What looks into a worker's `__main__` by name finds today's value, or fails with a note."""

import pytest

from tests.support.scripts import run_python, run_script, write_script

NOTE = "A worker never runs the script"


def notes(error):
    return " ".join(getattr(error, "__notes__", ()))


# What a task evaluates, with `name` as its argument.
LOOKUPS = {
    "eval": "eval(name)",
    "globals": "globals()[name]",
    "the module": "getattr(sys.modules['__main__'], name)",
    "the module's dict": "eval(name, vars(sys.modules['__main__']))",
    "a frame": "eval(name, sys._getframe().f_globals)",
    "a library": "pkgutil.resolve_name('__main__:' + name)",
    "pandas": "len(frame.query('a < @' + name))",
    "pandas.eval": "pandas.eval(name)",
    "pandas.eval by another name": "evaluate(name)",
}


@pytest.fixture
def with_lookup(cell, request):
    cell("import pkgutil, sys\nCUT = 1\ndef helper(): return CUT\ndef earlier(): return helper()")
    if request.param.startswith("pandas"):
        pandas = pytest.importorskip("pandas")
        cell("", pandas=pandas, evaluate=pandas.eval, frame=pandas.DataFrame({"a": range(9)}))
    cell(f"def look(name): return {LOOKUPS[request.param]}")
    cell(f"def look_for_literal(): name = 'CUT'; return {LOOKUPS[request.param]}".replace("@' + name", "@CUT'"))
    return cell


@pytest.mark.parametrize("with_lookup", LOOKUPS, indirect=True)
def test_a_global_that_only_an_earlier_task_used_is_not_found(solo, with_lookup):
    cell = with_lookup
    assert solo.submit(cell.earlier).result() == 1
    for change in ("", "CUT = 2"):
        cell(change)
        assert NOTE in notes(solo.submit(cell.look, "CUT").exception())
    assert solo.submit(cell.earlier).result() == 2


@pytest.mark.parametrize("with_lookup", [name for name in LOOKUPS if name != "a library"], indirect=True)
def test_a_global_that_a_string_literal_names_has_todays_value(solo, with_lookup):
    cell = with_lookup
    for value in (3, 4):
        cell(f"CUT = {value}")
        assert solo.submit(cell.look_for_literal).result() == value
        assert list(solo.map(lambda function: function(), [cell.look_for_literal])) == [value]


def test_a_misspelt_column_gets_no_note_about_globals(solo):
    frame = pytest.importorskip("pandas").DataFrame({"a": [1]})
    error = solo.submit(lambda: frame.query("b > 0")).exception()
    assert "'b' is not defined" in str(error)
    assert NOTE not in notes(error)


def test_the_module_itself_comes_back_as_the_callers(solo, cell):
    cell("import sys\ndef task(): return sys.modules['__main__']")
    assert solo.submit(cell.task).result() is cell.main


def test_text_that_names_what_will_not_pickle_is_no_error(solo, cell):
    cell("""
        import threading
        lock = threading.Lock()
        class Guarded:
            def use(self): return lock
        def task(x: "Guarded" = None): return eval("1"), "lock"
    """)
    assert solo.submit(cell.task).result() == (1, "lock")


def test_a_mistake_that_a_plain_loop_makes_too_has_no_note(solo, cell):
    cell("def typo(): return nowhere\ndef key(): return {}['a']")
    assert [notes(solo.submit(task).exception()) for task in (cell.typo, cell.key)] == ["", ""]


def test_the_initializers_globals_are_found_up_to_date_and_what_it_stored_lasts(new_pool, cell):
    cell("""
        SIZES, model = [1], None
        def setup():
            global model
            model = len(SIZES)
        def look(name): return globals()[name]
    """)
    executor = new_pool(initializer=cell.setup)
    cell("SIZES.append(2)")
    assert list(executor.map(cell.look, ["SIZES", "model"])) == [[1, 2], 1]


def test_code_that_an_earlier_task_left_behind_keeps_its_globals(solo, cell, new_module):
    registry = new_module("hooks = []").load()
    cell(
        """
        import pickle
        SCALE, OFFSET, SIGN, STATE = 2, 3, -1, {}
        class Net:
            def __call__(self, x): return x * SCALE
        def store():
            global stored
            stored = Net()
            STATE["shift"] = lambda x: x + OFFSET
            registry.hooks.append(lambda x: x * SIGN)
        def looking(): return STATE["shift"](pickle.loads(pickle.dumps(stored))(eval("1")))
        def hooked(): return registry.hooks[0](1)
        """,
        registry=registry,
    )
    solo.submit(cell.store).result()
    assert [solo.submit(task).result() for task in (cell.looking, cell.hooked)] == [5, -1]


def test_a_class_is_found_only_by_calls_that_bring_it_and_never_an_older_one(solo, cell):
    cell("import pickle\ndef load(data, _=None): return pickle.loads(data)")
    for _ in range(2):
        cell("class Config: pass\ndata = pickle.dumps(Config())")
        assert NOTE in notes(solo.submit(cell.load, cell.data).exception())
        assert type(solo.submit(cell.load, cell.data, cell.Config).result()) is cell.Config
    old = cell.Config()
    cell("class Config: pass")
    assert NOTE in notes(solo.submit(cell.load, cell.data, old).exception())


SCRIPT = """
from __future__ import annotations
import dataclasses, enum, functools, inspect, io, multiprocessing, pickle, sys, typing
from pathlib import Path
from typing import List, Optional
import torch
from torch import Tensor
from gpupool import GPUPoolExecutor

print("the script runs")
SCALE = 2

class Kind(enum.Enum):
    A = 1

class Outer:
    @dataclasses.dataclass
    class Inner:
        n: int = 0

@dataclasses.dataclass
class Config:
    kind: Kind = Kind.A
    folder: Optional[Path] = None
    count: typing.ClassVar[int] = 0

class Pair(typing.NamedTuple):
    left: Tensor
    right: List[int]

def double(x: Tensor, times: Optional[int] = None) -> Tensor:
    parts: List[Tensor] = []
    parts.append(x * 2)
    return parts[0]

@torch.no_grad()
def decorated(): pass

class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.width = 3
    def forward(self, x: Tensor) -> Tensor:
        return double(x) + self.width

class Scaled(torch.nn.Module):
    def forward(self, x):
        return x * SCALE

def saved(value):
    file = io.BytesIO()
    torch.save({"value": value}, file)
    return file.getvalue()

def round_trip(value): return torch.load(io.BytesIO(saved(value)), weights_only=False)["value"] == value
def hints(value): return str(typing.get_type_hints(value))
def source(value): return inspect.getsource(value)
def scripted(value): return torch.jit.script(value)(torch.ones(1)).item()
def compiled(net): return torch.compile(torch.nn.Sequential(net), backend="eager")(torch.ones(1)).item()
def file(_): return sys.modules["__main__"].__file__

def subclass(base):
    @dataclasses.dataclass
    class More(base):
        extra: typing.ClassVar[int] = 1
    return [field.name for field in dataclasses.fields(More)]

def spawn(_):
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(abs, [-1])

CASES = [
    *[(round_trip, value) for value in (Config(), Outer.Inner(), Kind.A, Pair(1, [2]), double, decorated, Net)],
    *[(hints, value) for value in (Config, Pair, double, Net)],
    *[(source, value) for value in (Config, Outer.Inner, double)],
    (scripted, double), (scripted, Net()), (compiled, Scaled()), (file, None), (subclass, Config),
]
with GPUPoolExecutor(1, devices="cpu") as ex:
    results = [ex.submit(*case).result() for case in CASES]
    expected = [function(value) for function, value in CASES]
    assert results == expected, [pair for pair in zip(results, expected) if pair[0] != pair[1]]
    assert list(ex.map(round_trip, [Config(), double, Outer.Inner()])) == [True] * 3
    assert pickle.loads(ex.submit(pickle.dumps, Config()).result()) == Config()
    assert ex.submit(spawn, None).result() == 1
"""


@pytest.mark.also_windows
def test_a_scripts_classes_and_functions_are_saved_inspected_and_scripted_as_in_a_plain_loop(tmp_path):
    assert run_script(tmp_path, SCRIPT).stdout == "the script runs\n"


def test_a_task_of_a_packages_program_imports_relatively(tmp_path):
    (tmp_path / "package").mkdir()
    write_script(tmp_path / "package", "value = 7", "other.py")
    source = """
        from gpupool import GPUPoolExecutor
        def task():
            from .other import value
            return value
        with GPUPoolExecutor(1, devices="cpu") as ex:
            print(ex.submit(task).result())
    """
    write_script(tmp_path / "package", source, "program.py")
    done = run_python("-W", "always::ImportWarning", "-m", "package.program", cwd=tmp_path)
    assert (done.stdout, "__package__" in done.stderr) == ("7\n", False)


def test_lightning_keeps_a_scripts_config_in_its_checkpoint(on_cpu, cell, tmp_path):
    pytest.importorskip("lightning")
    cell("""
        import dataclasses, lightning, torch
        @dataclasses.dataclass
        class Config:
            width: int
        class Model(lightning.LightningModule):
            def __init__(self, config):
                super().__init__()
                self.save_hyperparameters()
                self.layer = torch.nn.Linear(config.width, 1)
            def training_step(self, batch): return self.layer(batch).sum()
            def configure_optimizers(self): return torch.optim.SGD(self.parameters(), lr=0.1)
        def train(config, path):
            trainer = lightning.Trainer(
                accelerator="cpu", max_steps=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
            )
            trainer.fit(Model(config), torch.utils.data.DataLoader(torch.ones(2, config.width)))
            trainer.save_checkpoint(path)
            return torch.load(path, weights_only=False)["hyper_parameters"]["config"]
    """)
    path = tmp_path / "model.ckpt"
    assert on_cpu.submit(cell.train, cell.Config(3), path).result() == cell.Config(3)
    assert cell.torch.load(path, weights_only=False)["hyper_parameters"]["config"] == cell.Config(3)
