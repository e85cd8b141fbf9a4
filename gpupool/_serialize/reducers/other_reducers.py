"""Reducers for things in scripts that pickle and cloudpickle refuse, or copy when they should not."""

import collections
import dataclasses
import functools
import importlib
import os
import sys
import types
import typing
from collections.abc import Callable
from typing import Any

import torch
from torch.utils.hooks import RemovableHandle

from gpupool._internals import of_libraries, of_python, of_torch
from gpupool._serialize import by_value, class_tokens
from gpupool._serialize.reducers import file_reducers, hook_reducers, torch_reducers

# Each process has its own. `from random import random` is a method of one of these.
SINGLETONS: dict[int, tuple[str, str]] = {
    id(of_python.RANDOM): of_python.RANDOM_NAME,
    id(of_libraries.NUMPY_RANDOM): of_libraries.NUMPY_RANDOM_NAME,
    id(torch.default_generator): ("torch", "default_generator"),
    id(os.environ): ("os", "environ"),
    id(dataclasses.MISSING): ("dataclasses", "MISSING"),
}


def cached_function(function: Callable[..., Any], parameters: dict[str, Any]) -> Any:
    cached = functools.lru_cache(**parameters)(function)
    by_value.cached_functions.add(cached)
    return cached


def _cached_property(function: Callable[..., Any], name: str) -> Any:
    result = functools.cached_property(function)
    result.attrname = name
    return result


def is_dispatcher(function: types.FunctionType) -> bool:
    return function.__globals__ is vars(functools) and "registry" in vars(function)


def dispatcher(registry: dict[type, Callable[..., Any]]) -> Any:
    function = functools.singledispatch(registry[object])
    for kind, implementation in registry.items():
        function.register(kind, implementation)
    return function


def _operator(name: str) -> Any:
    return functools.reduce(getattr, name.split("."), torch.ops)


def reduce_higher_order_operator(operator: Any) -> Any:
    return _higher_order_operator, (type(operator), operator.name())


def _higher_order_operator(_kind: type, name: str) -> Any:
    """Its class has been unpickled first, since importing that registers it."""
    return getattr(torch.ops.higher_order, name)


def _reduce_builtin(function: types.BuiltinFunctionType) -> Any:
    """pybind11 before version 3 binds each function to a capsule, which pickle tries to copy, and cannot.

    Torch 2.5 is built with it, and a compiled function holds one of torch's.
    """
    if type(function.__self__).__name__ != "PyCapsule":
        return NotImplemented
    module, name = function.__module__, function.__name__
    has_name = getattr(sys.modules.get(module), name, None) is function
    return (by_value.by_name, (module, name)) if has_name else NotImplemented


def reduce_renamed_class(cls: type) -> Any:
    """For an extension's class that was given a new name after it was made, as torch's `SDPBackend` was. Else None."""
    module, name = cls.__module__, cls.__name__
    if type(cls).__name__ != "pybind11_type" or cls.__qualname__ == name:
        return None
    return (by_value.by_name, (module, name)) if getattr(sys.modules.get(module), name, None) is cls else None


def reduce_module_object(module: types.ModuleType) -> Any:
    """For one of a subclass, as `torch.backends.cudnn` and lazy modules are. cloudpickle knows only the plain class."""
    attributes = object.__getattribute__(module, "__dict__") or {}  # any other look would wake a lazy module
    name = str(attributes.get("__name__"))
    if sys.modules.get(name) is not None:
        return importlib.import_module, (name,)
    for listed, other in sys.modules.copy().items():
        if other is module:
            return importlib.import_module, (listed,)
    parent, _, last = name.rpartition(".")
    if getattr(sys.modules.get(parent), "__dict__", {}).get(last) is module:  # as `torch.ops.aten` is
        return by_value.by_name, (parent, last)
    if type(module).__reduce__ is not object.__reduce__:
        return NotImplemented
    state = {key: value for key, value in attributes.items() if key != "__builtins__"}
    return types.ModuleType.__new__, (type(module),), state, None, None, _fill_module_object


def _fill_module_object(module: types.ModuleType, state: dict[str, Any]) -> None:
    if object.__getattribute__(module, "__dict__") is None:  # before Python 3.11, `__new__` makes none
        types.ModuleType.__init__(module, "")
        object.__getattribute__(module, "__dict__").clear()
    object.__getattribute__(module, "__dict__").update(state)


# By exact class.
REDUCERS: dict[type, Callable[[Any], Any]] = {
    **file_reducers.REDUCERS,
    collections.OrderedDict: hook_reducers.reduce_ordered_dict,
    RemovableHandle: hook_reducers.reduce_handle,
    object: lambda obj: (class_tokens.sentinel, (class_tokens.token_of_sentinel(obj),)),
    types.BuiltinFunctionType: _reduce_builtin,
    functools.cached_property: lambda obj: (_cached_property, (obj.func, obj.attrname)),
    typing.ParamSpec: lambda obj: (typing.ParamSpec, (obj.__name__,)),
    typing.cast(type, typing.NewType): lambda obj: (typing.NewType, (obj.__name__, obj.__supertype__)),
    torch.UntypedStorage: torch_reducers.reduce_storage,
    torch.TypedStorage: torch_reducers.reduce_storage,
    torch.jit.ScriptFunction: torch_reducers.reduce_script_function,
    of_torch.ScriptMethod: torch_reducers.reduce_script_method,
    **dict.fromkeys(of_torch.OPERATOR_TYPES, lambda obj: (_operator, (str(obj),))),
}
if variadic := getattr(typing, "TypeVarTuple", None):
    REDUCERS[variadic] = lambda obj: (type(obj), (obj.__name__,))


def reduce_singleton(obj: object) -> Any:
    return by_value.by_name, SINGLETONS[id(obj)]
