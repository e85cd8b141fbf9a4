"""A notebook's way of running code, and the modules beside it, without the cost of a kernel."""

import importlib
import itertools
import linecache
import os
import sys
import textwrap
import time
import types
from pathlib import Path

import pytest

_numbers = itertools.count()


class Notebook:
    """Runs cells in a `__main__` of its own. Its attributes are the cells' globals."""

    def __init__(self):
        self.main = types.ModuleType("__main__")

    def __call__(self, source, **values):
        source, name = textwrap.dedent(source), f"<cell {next(_numbers)}>"
        linecache.cache[name] = len(source), None, source.splitlines(keepends=True), name
        vars(self.main).update(values)
        exec(compile(source, name, "exec"), vars(self.main))

    def __getattr__(self, name):
        return getattr(self.main, name)


@pytest.fixture
def cell(monkeypatch):
    notebook = Notebook()
    monkeypatch.setitem(sys.modules, "__main__", notebook.main)
    return notebook


class Module:
    """A file on the import path, under a name that no worker has seen."""

    def __init__(self, folder, source):
        self.name = f"module_{next(_numbers)}"
        self.path = Path(folder) / f"{self.name}.py"
        self._dates = itertools.count(int(time.time()) - 1000, 2)
        self.write(source)

    def write(self, source):
        self.path.write_text(textwrap.dedent(source))
        # Python takes two files of one size, written within a second, for the same.
        os.utime(self.path, (date := next(self._dates), date))

    def load(self):
        importlib.invalidate_caches()
        return importlib.import_module(self.name)

    def reload(self, source):
        self.write(source)
        return importlib.reload(sys.modules[self.name])


@pytest.fixture
def new_module(tmp_path, monkeypatch):
    made = []

    def make(source):
        made.append(Module(tmp_path, source))
        return made[-1]

    monkeypatch.syspath_prepend(tmp_path)
    yield make
    for module in made:
        sys.modules.pop(module.name, None)
