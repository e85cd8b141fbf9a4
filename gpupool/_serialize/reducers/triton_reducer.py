"""A Triton kernel travels as its function and source text, and is compiled where it is first launched.

The autotuner and heuristics around one pickle as they are.
"""

import ast
import collections
import threading
import types
import weakref
from collections.abc import Callable
from typing import Any

from gpupool._internals import of_libraries
from gpupool._serialize import by_value

_RLock = type(threading.RLock())
# By a kernel's function. Each is made once, so that an unchanged kernel has an unchanged pickle.
_readers: "weakref.WeakKeyDictionary[types.FunctionType, types.FunctionType]" = weakref.WeakKeyDictionary()


def reduce_kernel(kernel: Any, has_name: Callable[[Any], bool]) -> Any:
    function = vars(kernel).get("fn")
    if function is None:
        return NotImplemented
    # Under an autotuner, the name leads to that.
    is_outermost = function.__globals__.get(function.__qualname__) is kernel
    if is_outermost and hasattr(kernel, "__qualname__") and has_name(kernel):
        return by_value.by_name, (kernel.__module__, kernel.__qualname__)
    state: dict[str, Any] = {}
    locks = []
    for name, value in vars(kernel).items():
        if isinstance(value, _RLock):
            locks.append(name)
        elif isinstance(value, collections.defaultdict):  # what has been compiled, by device
            state[name] = collections.defaultdict(value.default_factory)
        elif name in of_libraries.TRITON_UNTIL_LAUNCH:
            state[name] = of_libraries.TRITON_UNTIL_LAUNCH[name]()
        elif name != "__globals__" and name not in of_libraries.TRITON_FROM_LAUNCH:
            state[name] = value
    return object.__new__, (type(kernel),), (state, locks, _reader_of_globals(function, kernel.src)), None, None, _fill


def _reader_of_globals(function: types.FunctionType, source: str) -> types.FunctionType:
    """A function that is never called, and makes every global that `source` names travel.

    Triton looks up the names in annotations and defaults too, which are not in the kernel's own bytecode.
    """
    if function not in _readers:
        names = {node.id for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Name)}
        code = function.__code__
        names -= {*code.co_varnames, *code.co_freevars, *code.co_cellvars}
        _readers[function] = eval(f"lambda: [{', '.join(sorted(names))}]", function.__globals__)
    return _readers[function]


def _fill(kernel: Any, parts: tuple[dict[str, Any], list[str], object]) -> None:
    state, locks, _ = parts
    vars(kernel).update(state, __globals__=state["fn"].__globals__)
    vars(kernel).update({name: threading.RLock() for name in locks})
