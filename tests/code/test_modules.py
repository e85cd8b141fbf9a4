"""Functions in a worker module that the user keeps editing."""

import functools
import importlib
import os

import pytest

from tests.support.gates import eventually
from tests.support.tasks import on_every_worker

pytestmark = pytest.mark.also_ray

VERSION = """
    def answer(): return {0}
    class Oracle:
        def answer(self): return {0}
"""

SETTINGS = """
    THRESHOLD = 0.5
    UNREAD = 1
    model = None

    def threshold(*_):
        return THRESHOLD

    def lazy():
        global model
        if model is None:
            model = "loaded"
        return model
"""


def test_a_module_written_after_the_worker_looked_for_it_is_found(solo, new_module):
    module = new_module("")
    module.path.unlink()
    assert isinstance(solo.submit(importlib.import_module, module.name).exception(), ModuleNotFoundError)
    module.write(VERSION.format(1))
    assert solo.submit(module.load().answer).result() == 1


def test_a_module_is_imported_once_in_a_worker(solo, new_module):
    worker = new_module("calls = []\ndef count(): calls.append(1); return len(calls)").load()
    assert [solo.submit(worker.count).result() for _ in range(3)] == [1, 2, 3]
    assert worker.calls == []


@pytest.mark.parametrize(
    "route",
    [
        lambda worker: worker.answer,
        lambda worker: functools.partial(worker.answer),
        lambda worker: worker.Oracle().answer,
        lambda worker: lambda: worker.answer(),
        lambda worker: lambda name=worker.__name__: importlib.import_module(name).answer(),
    ],
    ids=["function", "partial", "method", "captured module", "import in the task"],
)
def test_after_a_reload_the_next_task_runs_the_new_code(solo, new_module, notices, route):
    module, pid = new_module(VERSION.format(0)), solo.submit(os.getpid).result()
    assert solo.submit(route(module.load())).result() == 0
    for version in (1, 2):
        assert solo.submit(route(module.reload(VERSION.format(version)))).result() == version
    assert solo.submit(os.getpid).result() == pid
    assert not notices(module.name)


def test_a_reload_reaches_every_worker(pool, new_module, gates):
    module = new_module(VERSION.format(1))
    assert on_every_worker(pool, 2, gates(), module.load().answer) == [1, 1]
    assert on_every_worker(pool, 2, gates(), module.reload(VERSION.format(2)).answer) == [2, 2]


def test_reloading_a_helper_changes_the_module_that_uses_it(solo, new_module):
    helper = new_module(VERSION.format(1))
    worker = new_module(f"import {helper.name} as helper\ndef ask(): return helper.answer()").load()
    assert solo.submit(worker.ask).result() == 1
    helper.reload(VERSION.format(2))
    assert solo.submit(worker.ask).result() == 2


def test_modules_are_reloaded_in_the_callers_order(solo, new_module):
    helper = new_module(VERSION.format(1))
    source = f"from {helper.name} import answer\ndef ask(): return answer()"
    module = new_module(source)
    assert solo.submit(module.load().ask).result() == 1
    helper.reload(VERSION.format(2))
    assert solo.submit(module.reload(source).ask).result() == 2


def test_an_instance_comes_back_as_the_reloaded_class(solo, new_module):
    module = new_module(VERSION.format(1))
    solo.submit(module.load().Oracle).result()
    worker = module.reload(VERSION.format(2))
    assert type(solo.submit(worker.Oracle).result()) is worker.Oracle


def test_a_traceback_shows_the_reloaded_source(solo, new_module):
    module = new_module("def fail(): raise KeyError('old')")
    solo.submit(module.load().fail).exception()
    error = solo.submit(module.reload("def fail(): raise KeyError('new')").fail).exception()
    assert "raise KeyError('new')" in str(error.__cause__)


def test_a_reload_that_fails_in_the_worker_gives_its_error_and_can_be_mended(solo, new_module):
    module = new_module(VERSION.format(1))
    assert solo.submit(module.load().answer).result() == 1
    broken = module.reload("import gpupool\nassert not gpupool.current_worker(), 'no licence'\ndef answer(): return 2")
    for _ in range(2):
        assert "no licence" in str(solo.submit(broken.answer).exception())
    assert solo.submit(int).result() == 0
    assert solo.submit(module.reload(VERSION.format(3)).answer).result() == 3


def test_a_failed_import_names_the_module_and_the_paths_searched(solo, new_module):
    module = new_module(VERSION.format(1))
    worker = module.load()
    module.path.unlink()
    error = solo.submit(worker.answer).exception()
    assert isinstance(error, ModuleNotFoundError)
    assert module.name in str(error) and str(module.path.parent) in str(error)


@pytest.mark.parametrize("warm", [False, True], ids=["before the first task", "after it"])
def test_an_assignment_to_a_module_stays_behind_with_one_warning(solo, new_module, notices, warm):
    worker = new_module(SETTINGS).load()
    if warm:
        solo.submit(worker.threshold).result()
    worker.THRESHOLD = 0.9
    assert [solo.submit(worker.threshold).result(), *solo.map(worker.threshold, range(3))] == [0.5] * 4
    assert len(eventually(lambda: notices(worker.__name__, "THRESHOLD"), "the warning", patience=5)) == 1


def test_no_warning_for_a_global_that_is_not_read_or_that_the_worker_loads_itself(solo, new_module, notices):
    worker = new_module(SETTINGS).load()
    worker.UNREAD = 2
    assert [solo.submit(task).result() for task in (worker.threshold, worker.lazy) * 2] == [0.5, "loaded"] * 2
    assert not notices(worker.__name__)


@pytest.mark.parametrize("warm", [False, True], ids=["before the first task", "after it"])
def test_a_file_changed_without_a_reload_gets_one_warning(solo, new_module, notices, warm):
    module = new_module(VERSION.format(1))
    worker = module.load()
    if warm:
        solo.submit(worker.answer).result()
    module.write(VERSION.format(2))
    for _ in range(3):
        solo.submit(worker.answer).result()
    assert len(eventually(lambda: notices(module.name, "reload"), "the warning", patience=5)) == 1
    assert solo.submit(importlib.reload(worker).answer).result() == 2
