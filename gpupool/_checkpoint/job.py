"""What decides a job's results besides its items."""

import contextlib
import functools
import json
import types
import uuid
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gpupool._checkpoint.digest import format1, format2
from gpupool._code import settings
from gpupool._stored_names import stored_module

SETTINGS = "settings"
# An initializer is digested when its pool is made only if that is so little work: about ten milliseconds.
_EAGER_BYTES = 4 << 20
_BYTES_FOR_A_VALUE = 500


class _TooLarge(BaseException):
    """Not an `Exception`, which a digester would take for a value that will not pickle."""


class _BriefDigester(format2.Digester):
    """Gives up on a large value."""

    _bytes_left = _EAGER_BYTES

    def add(self, value: Any) -> None:
        kind = type(value)
        size = len(value) if kind in (str, bytes, bytearray, list, tuple, dict, set) else 0
        if hasattr(kind, "nbytes") and hasattr(kind, "shape"):
            size = value.nbytes
        self._bytes_left -= size + _BYTES_FOR_A_VALUE
        if self._bytes_left < 0:
            raise _TooLarge
        super().add(value)


def digest_or_random(digest: Callable[[Any], bytes], value: object) -> str:
    """A fact's value. What is too deep to walk never counts as unchanged."""
    try:
        return digest(value).hex()[:32]
    except RecursionError:
        return uuid.uuid4().hex


class Initializer:
    """A pool's initializer and its arguments.

    Workers get them as they were when the pool was made, so they are digested then. Large ones wait for a checkpoint,
    which most pools never have.
    """

    def __init__(self, function: Callable[..., object] | None, args: tuple[Any, ...]) -> None:
        self._call: object = None if function is None else (function, args)
        self._digest: str | None = None
        with contextlib.suppress(_TooLarge, Exception):
            self._digest = digest_or_random(_BriefDigester().of, self._call)
            self._call = None

    def digest(self) -> str:
        call = self._call  # before the test, since another thread may be here too
        if self._digest is None:
            self._digest = digest_or_random(format2.Digester().of, call)
            self._call = None
        return self._digest

    def forget(self) -> None:
        """Let go of the arguments, once the pool takes no more work."""
        self._call = None


class _Unwrapped(NamedTuple):
    """A function without its `partial`s, and what those give it."""

    function: Any
    args: tuple[Any, ...]
    keywords: list[tuple[str, Any]]
    # The subclasses of `partial` among them, which may do anything.
    wrappers: list[type]


def _unwrap(function: Any) -> _Unwrapped:
    args: tuple[Any, ...] = ()
    keywords: dict[str, Any] = {}
    wrappers: list[type] = []
    while isinstance(function, functools.partial):
        if type(function) is not functools.partial:
            wrappers.append(type(function))
        args = function.args + args
        keywords = function.keywords | keywords
        function = function.func
    return _Unwrapped(function, args, sorted(keywords.items()), wrappers)


def _name_of(function: Any) -> str:
    module = getattr(function, "__module__", None) or type(function).__module__
    qualname = getattr(function, "__qualname__", None)
    if not isinstance(qualname, str):
        qualname = type(function).__qualname__
    name = f"{stored_module(module, qualname)}.{qualname}"
    if isinstance(function, types.FunctionType) and function.__name__ == "<lambda>":
        # All lambdas have one name. What they mention tells most apart, in any version of Python.
        body = function.__code__
        constants = {value for value in body.co_consts if value is not None and format1.is_plain(value)}
        name += f" {format1.Digester().of((body.co_names, body.co_freevars, constants)).hex()[:8]}"
    return name


class Job:
    """What one call computes from each item.

    Args:
        functions: By role, such as "preprocess". None is left out. A file refuses other roles or names, and warns of
            other code. The arguments of a `partial` count as constants.
        constants: What every item is computed with. If it changes, so does every key.
        initializer: The pool's.
        watched: Other values whose change gives a warning, by what that calls them, such as "the dataset".
    """

    def __init__(
        self,
        functions: Mapping[str, Any],
        constants: object,
        initializer: Initializer,
        watched: Mapping[str, object] = types.MappingProxyType({}),
    ) -> None:
        self._functions = {role: _unwrap(function) for role, function in functions.items() if function is not None}
        self._constants = constants
        self._initializer = initializer
        self._watched = watched
        self.names = {role: _name_of(one.function) for role, one in self._functions.items()}

    def shared_arguments(self, file_format: int) -> object:
        """All that goes into every key."""
        if file_format == 1:
            [only] = self._functions.values()
            return only.args, only.keywords, self._constants
        return {role: (one.args, one.keywords) for role, one in sorted(self._functions.items())}, self._constants

    def format1_source(self) -> bytes:
        [only] = self._functions.values()
        return format1.Digester().of(only.function)

    def facts(self) -> dict[str, str]:
        """What is in no key, by name. Call it on the thread that made the call, since some modes are a thread's."""
        values: dict[str, object] = {
            f"function {role}": (one.function, one.wrappers) for role, one in self._functions.items()
        }
        values |= {f"value {name}": value for name, value in self._watched.items()}
        facts = {name: digest_or_random(format2.Digester().of, value) for name, value in values.items()}
        facts["initializer"] = self._initializer.digest()
        facts[SETTINGS] = json.dumps({name: str(value) for name, value in sorted(settings.non_default().items())})
        return facts
