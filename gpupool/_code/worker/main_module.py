"""The worker's `__main__`, which stands in for the caller's.

Its dict keeps the globals of earlier calls, because code that those have left behind (a stored model, a hook, a
thread) still needs its own. To the running task, those that its call did not bring are *leftovers*: they may be out of
date, and another worker may not have them. So nothing that looks by name is shown them.

    a library asks the module, as pickle does       it refuses leftovers, and adds the call's classes and functions
    a task reads the dict, as `eval` and pandas do  leftovers are taken out of the dict for that task

A global that a task has assigned is no leftover. Nor is the initializer's, or one used by code that the task can reach.
"""

import importlib
import re
import sys
import threading
import traceback
import types
import weakref
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any, NamedTuple

from gpupool._code.worker import sent_code
from gpupool._code.worker.variables import Variables, value_of
from gpupool._protocol.code import GlobalName
from gpupool._serialize import by_value

_ABSENT = object()
_ONLY_WHAT_IS_USED = (
    "A worker never runs the script. Its __main__ has only the globals, classes and functions that the task's call "
    "uses. To send one that is only looked up by name, name it in the task's function (as in `_ = Config`), pass it as "
    "an argument, or move it to a module that the worker can import."
)
_NO_SOURCE = (
    "A worker reads the source of a script's code from the script's own file, so that must be on the worker's machine, "
    "at the same path. Or move the code to a module that the worker can import."
)
# The words of pickle, of the module itself, of pandas and of TorchScript.
_NOT_FOUND = re.compile(
    r"on <module '__main__'|on __main__ failed|not found as __main__\.|module '__main__' has no attribute"
    r"|^local variable '\w+' is not defined|undefined value \w+:"
)
_SOURCE_NOT_FOUND = re.compile(r"could not get source code|source code not available|Can't get source for")


def make(script: str | None) -> None:
    """Put an empty `__main__` in the place of the launcher's. `script` is the `__file__` of the caller's."""
    main = sys.modules["__main__"] = types.ModuleType("__main__")
    if script is not None:
        main.__file__ = script
        # With this name, a process that a task spawns does not run the script, which may have no main guard.
        main.__spec__ = ModuleSpec("__main__", None, origin=script)


def note_on(error: BaseException) -> str | None:
    """Why looking something up by name has failed in a worker, if that is what `error` says."""
    if isinstance(error, OSError):
        return _NO_SOURCE if _SOURCE_NOT_FOUND.search(str(error)) else None
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if frames and type(error) in (NameError, KeyError):
        code = frames[-1].f_code
        is_evaluated = code.co_filename == "<string>" and code.co_name == "<module>"
        is_lookup = is_evaluated if type(error) is NameError else "globals" in code.co_names
        is_in_script = frames[-1].f_globals.get("__name__") == "__main__"
        return _ONLY_WHAT_IS_USED if is_lookup and is_in_script else None
    # That is `pandas.eval` alone. Under `DataFrame.eval` or `query`, a bare name is a column.
    if type(error).__name__ == "UndefinedVariableError" and [one.f_code.co_name for one in frames].count("eval") == 1:
        return _ONLY_WHAT_IS_USED
    return _ONLY_WHAT_IS_USED if _NOT_FOUND.search(str(error)) else None


class _Reachable(NamedTuple):
    """The code that a task can reach through globals and threads. It keeps none of that alive."""

    globals: set[GlobalName]
    named: "weakref.WeakValueDictionary[str, Any]"


def _is_scripts(obj: Any) -> bool:
    if isinstance(obj, type) and obj not in by_value.named_classes:
        return False  # the caller has defined it again
    return getattr(obj, "__module__", None) == "__main__"


class MainModule:
    """Decides what the running task finds by name."""

    def __init__(
        self, variables: Variables, brought: Callable[[], set[GlobalName]], named: Callable[[], dict[str, Any]]
    ) -> None:
        """For the running task, `brought` gives its call's globals, and `named` its classes and functions."""
        self._variables = variables
        self._list_brought = brought
        self._named = named
        self._initializers_globals: set[GlobalName] = set()
        self._initializers_named: dict[str, Any] = {}
        # These hold until `reset`.
        self._brought_globals: set[GlobalName] | None = None
        self._reached: _Reachable | None = None

    def install(self) -> None:
        """Answer for the attributes of `__main__` from now on."""
        find = self._find

        class StandIn(types.ModuleType):
            """The type of `__main__`. A module has no other hook for the names that are in its dict."""

            def __getattribute__(self, name: str) -> Any:
                return super().__getattribute__(name) if name.startswith("__") else find(name)

            def __reduce__(self) -> tuple[Any, ...]:
                return importlib.import_module, ("__main__",)  # cloudpickle takes only a plain module by its name

        sys.modules["__main__"].__class__ = StandIn

    def reset(self) -> None:
        """The next task has other definitions than the last."""
        self._brought_globals = self._reached = None

    def keep(self) -> None:
        """Call it after the initializer, so that every task finds what that has brought."""
        self._initializers_globals = self._brought()
        self._initializers_named = self._named()
        self.reset()

    def hide_leftovers(self) -> None:
        self._variables.hide([target for target in self._variables.sent() if self._is_leftover(target)])

    def used_by_stored_code(self, ignoring: set[GlobalName]) -> set[GlobalName]:
        """The globals used by code that tasks may have left in threads, or in other globals than `ignoring`."""
        values = [value_of(target) for target in self._variables.sent() if target not in ignoring]
        # A function that was sent is only run by a call that brings its globals again.
        holders = [value for value in values if type(value) is not types.FunctionType]
        return sent_code.reached_from([*holders, *self._variables.stored(), *threading.enumerate()]).globals

    def _brought(self) -> set[GlobalName]:
        if self._brought_globals is None:
            self._brought_globals = self._list_brought()
        return self._brought_globals

    def _is_leftover(self, target: GlobalName) -> bool:
        if target in self._brought() or target in self._initializers_globals or target.name.startswith("__"):
            return False
        return self._variables.is_as_sent(target) and target not in self._reachable_code().globals

    def _reachable_code(self) -> _Reachable:
        if self._reached is None:
            roots = [*map(value_of, self._brought() | self._initializers_globals), *self._variables.stored()]
            roots += self._named().values()
            code = sent_code.reached_from([*roots, *threading.enumerate()])
            named = weakref.WeakValueDictionary({obj.__qualname__: obj for obj in code.objects if _is_scripts(obj)})
            self._reached = _Reachable(code.globals, named)
        return self._reached

    def _find(self, name: str) -> Any:
        targets = by_value.in_main(name)
        found = vars(sys.modules["__main__"]).get(name, _ABSENT)
        is_from_earlier_call = any(map(self._variables.is_as_sent, targets)) and self._brought().isdisjoint(targets)
        if found is _ABSENT or is_from_earlier_call:
            named = self._named()
            if name in named or any(map(self._is_leftover, targets)):
                found = named.get(name, _ABSENT)
        if found is _ABSENT:
            found = self._initializers_named.get(name, _ABSENT)
        if found is _ABSENT:  # an earlier task may have stored an instance
            found = self._reachable_code().named.get(name, _ABSENT)
        if found is _ABSENT:
            raise AttributeError(f"module '__main__' has no attribute {name!r}")
        return found
