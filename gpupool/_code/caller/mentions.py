"""Globals that code mentions only in text: in a hint that is a string, in `eval("x")`, or in `df.query("a > @x")`.

Text may be about anything, so a call brings these where it can, and does not fail for one that will not pickle.
"""

import functools
import inspect
import types
import typing
from collections.abc import Iterable
from typing import Any

from gpupool._code import bytecode

_FUNCTIONS = frozenset({types.FunctionType, types.BuiltinFunctionType, types.MethodType})


@functools.cache
def _is_frame_reader(module: str) -> bool:
    return module.partition(".")[0] in bytecode.FRAME_READERS


def any_reads_frames(values: list[Any], calls_eval: bool) -> bool:
    """Whether any is `__main__` itself, or is a module or function of a library that reads its caller's globals.

    `calls_eval` says that the code which uses them calls `eval` on some global.
    """
    for value in values:
        if type(value) is types.ModuleType:
            if value.__name__ == "__main__" or _is_frame_reader(value.__name__):
                return True
            if value.__name__ == "pandas" and calls_eval:
                return True
        elif type(value) in _FUNCTIONS:
            module = str(getattr(value, "__module__", ""))
            if _is_frame_reader(module) or (module.startswith("pandas") and value.__name__ in ("eval", "query")):
                return True
    return False


def own_hints(cls: type) -> Iterable[object]:
    try:
        return inspect.get_annotations(cls).values()
    except (NameError, ValueError):  # they are evaluated late, from Python 3.14 on; or they are no dict
        return ()


def in_hints(hints: Iterable[object]) -> list[str]:
    """The names that `typing.get_type_hints` would look up."""
    names: list[str] = []
    for hint in hints:
        if issubclass(type(hint), type) or hint is None:
            continue
        if type(hint) is str:
            names += bytecode.words(hint)
        elif type(hint) is typing.ForwardRef:
            names += bytecode.words(hint.__forward_arg__)
        elif type(hint) is list:  # the parameters of a `Callable`
            names += in_hints(hint)
        elif (origin := typing.get_origin(hint)) not in (None, typing.Literal):
            arguments = typing.get_args(hint)
            names += in_hints(arguments[:1] if origin is typing.Annotated else arguments)
    return names
