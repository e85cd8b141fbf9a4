"""Module-level dicts and lists that imported code fills, such as the one where a package's hooks put their outputs.

That code travels by name, and fills the container in the worker's own import. A model that holds the same container
must not arrive with a copy, which nothing would fill.
"""

import collections
import functools
import sys
import types
from collections.abc import Mapping
from typing import Any

from gpupool._code import bytecode, introspect

_CONTAINERS = (dict, list, set, collections.deque)
# A module's name, and the name of a global there or of that global's attribute, as in `Store.outputs`.
Place = tuple[str, str]


def _attributes_within(module: str, value: Any) -> Mapping[str, Any]:
    """Those of a module or class of the same package as `module`. Another's, such as `sys.path`, are no outputs."""
    if type(value) is types.ModuleType:
        home = value.__name__
    elif issubclass(type(value), type):
        home = str(value.__module__)
    else:
        return {}
    return vars(value) if home.partition(".")[0] == module.partition(".")[0] else {}


@functools.lru_cache(maxsize=4096)
def _filled_by_code(code: types.CodeType, module: str) -> tuple[Place, ...]:
    """It follows calls of the module's other functions."""
    namespace = vars(sys.modules[module])
    places: list[Place] = []
    codes = [code]
    for one in codes:  # it grows meanwhile
        values = {name: namespace.get(name) for name in bytecode.all_names(one)}
        containers = {name for name, value in values.items() if issubclass(type(value), _CONTAINERS)}
        for name, value in values.items():
            attributes = _attributes_within(module, value)
            held = [key for key in values if issubclass(type(attributes.get(key)), _CONTAINERS)] if attributes else []
            containers.update(f"{name}.{key}" for key in held)
        if containers:
            places += [(module, name) for name in sorted(containers & bytecode.filled_globals(one))]
        for value in values.values():
            if type(value) is types.FunctionType and value.__globals__ is namespace and value.__code__ not in codes:
                codes.append(value.__code__)
    return tuple(places)


def filled_by_function(function: types.FunctionType) -> tuple[Place, ...]:
    """Python's, torch's and gpupool's own containers are left out: no model holds them, and many functions fill one."""
    module = str(function.__globals__.get("__name__"))
    package = module.partition(".")[0]
    if package in ("__main__", "gpupool", "numpy", "torch") or package in sys.stdlib_module_names:
        return ()
    if getattr(sys.modules.get(module), "__dict__", None) is not function.__globals__:
        return ()
    return _filled_by_code(function.__code__, module)


@functools.lru_cache(maxsize=4096)
def filled_by(named: Any) -> tuple[Place, ...]:
    """For a function or class that travels by name."""
    parts = named.__mro__ if isinstance(named, type) else [named]
    functions = [function for part in parts for function in introspect.functions_in(part)]
    return tuple(place for function in functions for place in filled_by_function(function))


def at(place: Place) -> Any:
    """The container that is there now, or None."""
    module, name = place
    value = sys.modules.get(module)
    for step in name.split("."):
        value = getattr(value, step, None)
    return value if issubclass(type(value), _CONTAINERS) else None
