"""Module objects of any class, functions of extension modules, and futures."""

import concurrent.futures
import importlib
import importlib.util
import sys
import types

import pytest
import torch

from gpupool import TransferError

MODULES = {
    "cudnn": lambda: torch.backends.cudnn,
    "backends": lambda: torch.backends,
    "ops": lambda: torch.ops,
    "a namespace of operators": lambda: torch.ops.aten,
    "a config": lambda: importlib.import_module("torch.fx.experimental._config"),
}


@pytest.mark.parametrize("name", MODULES)
def test_a_module_of_a_subclass_is_the_other_sides_own(arrive, name):
    assert arrive(MODULES[name], lambda module: module is MODULES[name]())


@pytest.mark.parametrize("base", ["", "type(sys)"], ids=["object", "module"])
def test_a_module_that_has_replaced_itself(solo, new_module, base):
    source = f"import sys\nclass Proxy({base}):\n    def __init__(self): pass\nsys.modules[__name__] = Proxy()"
    module = new_module(source)
    assert solo.submit(lambda one, name: one is sys.modules[name], module.load(), module.name).result()


def test_a_lazy_module(solo, new_module, monkeypatch):
    name = new_module("answer = 42").name
    importlib.invalidate_caches()
    spec = importlib.util.find_spec(name)
    spec.loader = importlib.util.LazyLoader(spec.loader)
    lazy = importlib.util.module_from_spec(spec)
    monkeypatch.setitem(sys.modules, name, lazy)
    spec.loader.exec_module(lazy)
    assert solo.submit(lambda module: module.answer, lazy).result() == 42


def test_a_proxy_that_imports_on_first_use(arrive):
    class Deferred(types.ModuleType):
        def __getattr__(self, name):
            return getattr(importlib.import_module(vars(self)["target"]), name)

    def make():
        proxy = Deferred("deferred")
        proxy.target = "math"
        return proxy

    assert arrive(make, lambda module: module.sqrt(4)) == 2


def test_a_function_made_by_pybind11_is_the_other_sides_own(arrive):
    assert arrive(lambda: torch.parse_schema, lambda one: one is torch.parse_schema)


def test_a_future_says_to_pass_its_result(arrive):
    with pytest.raises(TransferError, match=r"Future.*\.result\(\)"):
        arrive(lambda: [concurrent.futures.Future()], id)


def test_so_does_one_of_the_pools_own(solo):
    with pytest.raises(TransferError, match=r"Future.*\.result\(\)"):
        solo.submit(abs, solo.submit(abs, -1)).result()
