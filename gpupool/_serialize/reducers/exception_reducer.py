"""Pickling an exception without calling its `__init__`, which may take anything."""

import copyreg
import types
from typing import Any

from gpupool._internals import of_python

# Set by the interpreter beside `args`, and left out of the standard pickle.
_EXTRA = {AttributeError: ("name",), NameError: ("name",), StopIteration: ("value",), SystemExit: ("code",)}


def reduce_exception(error: BaseException) -> Any:
    kind = type(error)
    own = (kind.__reduce__, kind.__reduce_ex__)
    if kind in copyreg.dispatch_table or any(isinstance(method, types.FunctionType) for method in own):
        return NotImplemented
    standard: Any = error.__reduce__()
    make, arguments, *rest = standard
    if make is not kind:  # a compiled class with its own way, such as pydantic's `ValidationError`
        return NotImplemented
    attributes = dict(rest[0] or {}) if rest else {}
    names = [*of_python.slot_names(kind)]
    names += [name for base, extra in _EXTRA.items() if isinstance(error, base) for name in extra]
    attributes.update({name: getattr(error, name) for name in names if hasattr(error, name)})
    attributes["args"] = error.args
    return _blank, (kind, arguments), attributes, None, None, _fill


def _blank(kind: type[BaseException], arguments: tuple[Any, ...]) -> BaseException:
    base: Any = next(base for base in kind.__mro__ if base.__module__ == "builtins")
    try:
        error: BaseException = base.__new__(kind, *arguments)
    except TypeError:  # a class written in C, with a layout of its own
        return kind(*arguments)
    try:
        base.__init__(error, *arguments)
    except TypeError:  # its own `__init__` never gave the base what that expects
        BaseException.__init__(error, *arguments)
    return error


def _fill(error: BaseException, attributes: dict[str, Any]) -> None:
    for name, value in attributes.items():
        try:
            object.__setattr__(error, name, value)  # past a frozen dataclass's guard
        except AttributeError:
            error.__dict__[name] = value
