"""`@per_worker`: values that a process loads once and keeps.

They are kept here, by the loader's name, and not on the loader: running a cell again or reloading a
module makes a new loader, and only a change in its content should cost the value.
"""

import contextlib
import functools
import gc
import inspect
import sys
import threading
import types
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from gpupool._code import introspect
from gpupool._code.fingerprint import CodeDigester, KeyDigester
from gpupool._os import platform
from gpupool._worker_info import current_worker

_P = ParamSpec("_P")
_T = TypeVar("_T")


class _Cache:
    """One loader's values, by a digest of their arguments."""

    def __init__(self) -> None:
        # Digests of the loader that these values belong to. Loading may change a global that it reads.
        self.versions: set[bytes] = set()
        self.values: dict[object, Any] = {}
        self.lock = threading.RLock()

    def empty(self) -> None:
        had_values = bool(self.values)
        self.versions = set()
        self.values = {}
        if had_values:
            gc.collect()
            torch = sys.modules.get("torch")
            if torch and torch.cuda.is_initialized():
                torch.cuda.empty_cache()


# By the key of the loader.
_caches: dict[bytes, _Cache] = {}
# Told the key of each loader that is cleared, to pass it on to other processes.
listeners: list[Callable[[bytes], None]] = []
# A worker lists each module that it reloads.
reloaded: list[str] = []
# A worker's contexts for each load: it is no running time, and its settings and processes last as its value does.
around_load: list[Callable[[], contextlib.AbstractContextManager[object]]] = []


def drop(key: bytes) -> None:
    """Free this process's values of the loader with that key."""
    if cache := _caches.get(key):
        cache.empty()


def _renew_locks() -> None:
    for cache in _caches.values():
        cache.lock = threading.RLock()


platform.at_fork(after_in_child=_renew_locks)


def _key_of(function: Callable[..., Any]) -> bytes:
    """A loader's key: it stays the same through an edit, and tells the loader from others of its name."""
    inner = inspect.unwrap(function)
    if isinstance(inner, type):
        return KeyDigester().of((inner.__module__, inner.__qualname__))
    if not isinstance(inner, types.FunctionType):
        return KeyDigester().of(function)
    closure = [introspect.cell_contents(cell) for cell in inner.__closure__ or ()]
    lambda_code = inner.__code__ if inner.__name__ == "<lambda>" else False  # all lambdas have one name
    return KeyDigester().of((inner.__module__, inner.__qualname__, closure, lambda_code))


def _outside_inference_mode() -> contextlib.ExitStack:
    """The value outlives the task, and a later one may want to train it."""
    stack = contextlib.ExitStack()
    torch = sys.modules.get("torch")
    if torch and torch.is_inference_mode_enabled():
        stack.enter_context(torch.inference_mode(False))
        stack.enter_context(torch.no_grad())
    return stack


class Loader(Generic[_P, _T]):
    """What `per_worker` returns: a function that loads once in each process, for each set of arguments.

    Its key says which loader it is. Its version is a digest of its code and of the globals that this reads, and a new
    version frees what the old one loaded.
    """

    # Stored pickles call this class with these arguments, and the digests match its name as text.

    __wrapped__: Callable[_P, _T]

    def __init__(self, function: Callable[_P, _T], key: bytes, version: bytes | None = None) -> None:
        """`version` is the digest that the caller took, for a loader that travelled by value."""
        functools.update_wrapper(self, function, updated=())
        self._key = key
        self._callers_version = version
        # Without that: the last digest taken in this process.
        self._version = b""
        # The modules that the version depends on, and how much of `reloaded` it has been checked against.
        self._modules: set[object] = set()
        self._reloads_seen = 0
        self._signature: inspect.Signature | None = None
        with contextlib.suppress(ValueError, TypeError):
            self._signature = inspect.signature(function)

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _T:
        arguments = self._arguments_key(args, kwargs)
        version = self._current_version()
        cache = _caches.get(self._key) or _caches.setdefault(self._key, _Cache())
        with cache.lock:
            if version not in cache.versions:
                cache.empty()
                cache.versions.add(version)
            if arguments in cache.values:
                return cache.values[arguments]  # type: ignore[no-any-return]
            with contextlib.ExitStack() as stack:
                for context in (*around_load, _outside_inference_mode):
                    stack.enter_context(context())
                value = self.__wrapped__(*args, **kwargs)
                cache.values[arguments] = value
            if self._callers_version is None:
                cache.versions.add(self._take_digest())
            return value

    def clear(self) -> None:
        """Free the loaded values, here and in every worker. A busy worker does so after its task."""
        drop(self._key)
        for listener in listeners:
            listener(self._key)

    def _arguments_key(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
        """The same for calls that differ only in how they spell their arguments."""
        if self._signature is not None:
            if not (args or kwargs or self._signature.parameters):
                return None
            bound = self._signature.bind(*args, **kwargs)
            bound.apply_defaults()
            args, kwargs = bound.args, bound.kwargs
        return KeyDigester().of((args, sorted(kwargs.items())))

    def _current_version(self) -> bytes:
        """In a worker, code changes only by a reload, and globals that tasks change are no edit."""
        if self._callers_version is None:
            is_stale = not self._version or not self._modules.isdisjoint(reloaded[self._reloads_seen :])
            if is_stale or current_worker() is None:
                self._version = self._take_digest()
            self._reloads_seen = len(reloaded)
        return self._callers_version or self._version

    def _take_digest(self) -> bytes:
        digester = CodeDigester()
        version = digester.of(self.__wrapped__)
        self._modules |= digester.modules
        return version

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __reduce__(self) -> tuple[Any, ...]:
        return Loader, (self.__wrapped__, self._key, self._current_version())


def per_worker(loader: Callable[_P, _T]) -> Loader[_P, _T]:
    """Run `loader` once in each worker for each set of arguments, and keep what it returns.

    Editing the loader, or a global that it reads, frees the old values before the new one loads.
    `loader.clear()` frees them everywhere. Outside a worker it is a plain cache.
    """
    if not callable(loader):
        raise TypeError(f"per_worker decorates a function that loads something, not {loader!r}")
    return Loader(loader, _key_of(loader))
