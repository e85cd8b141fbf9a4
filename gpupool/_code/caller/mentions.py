"""Globals that code mentions only in text: in a hint that is a string, in `eval("x")`, or in `df.query("a > @x")`.

Text may be about anything, so a call brings these where it can, and does not fail for one that will not pickle.
"""

import inspect
import sys
import types
import typing
from collections.abc import Iterable

from gpupool._code import bytecode


def _reads_frames(value: object) -> bool:
    """Whether it is `__main__` itself, or is from a library that reads its caller's globals."""
    if type(value) is types.ModuleType:
        return value.__name__ == "__main__" or value.__name__.partition(".")[0] in bytecode.FRAME_READERS
    is_function = type(value) in (types.FunctionType, types.BuiltinFunctionType, types.MethodType)
    return is_function and str(value.__module__).partition(".")[0] in bytecode.FRAME_READERS


def in_literals(found: bytecode.Lookups, used: list[object]) -> tuple[bool, tuple[str, ...]]:
    """Whether a function looks globals up by name, and the names that it may. `used` are the values that it names."""
    if found.evaluates or any(map(_reads_frames, used)):
        return True, found.words
    return found.queries and "pandas" in sys.modules, found.pandas_names


def own_hints(cls: type) -> Iterable[object]:
    try:
        return inspect.get_annotations(cls).values()
    except (NameError, ValueError):  # they are evaluated late, from Python 3.14 on; or they are no dict
        return ()


def in_hints(hints: Iterable[object]) -> list[str]:
    """The names that `typing.get_type_hints` would look up."""
    names: list[str] = []
    for hint in hints:
        if type(hint) is str:
            names += bytecode.words(hint)
        elif type(hint) is typing.ForwardRef:
            names += bytecode.words(hint.__forward_arg__)
        elif type(hint) is list:  # the parameters of a `Callable`
            names += in_hints(hint)
        elif type(hint) is not type and (origin := typing.get_origin(hint)) not in (None, typing.Literal):
            arguments = typing.get_args(hint)
            names += in_hints(arguments[:1] if origin is typing.Annotated else arguments)
    return names
