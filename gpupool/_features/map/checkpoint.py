"""Making a map resumable: which stored result belongs to which item, and storing each new one before it is yielded."""

import functools
import io
import os
import pickle
import threading
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import cloudpickle
import torch

from gpupool._code.caller import importable
from gpupool._code.fingerprint import CodeDigester, Digester
from gpupool._code.introspect import by_its_name, is_users
from gpupool._errors import CheckpointError, TransferError, summarise, summarise_with_origin
from gpupool._features.map.checkpoint_file import Key, Store
from gpupool._features.map.items import Arguments
from gpupool._os import forks
from gpupool._pool.mailbox import Callbacks
from gpupool._pool.task import Results
from gpupool._serialize.encode import is_plain
from gpupool._stored_names import stored_module
from gpupool._warnings import warn, warn_without_raising

_CLOSING_PATIENCE = 30.0


class _Input(Digester):
    """Its digests are keys in stored files, so what it feeds the hash may never change within a format."""

    shared_by_place = False

    def add_code(self, value: type | types.FunctionType) -> None:
        if isinstance(value, type):  # editing a method of the items' class leaves them the same items
            own = vars(value).items() if is_users(value.__module__) else ()
            data = sorted(item for item in own if not item[0].startswith("__") and is_plain(item[1]))
            self.add_all("class", [stored_module(value.__module__, value.__qualname__), value.__qualname__, data])
        else:
            super().add_code(value)

    def add_opaque(self, value: object, error: Exception) -> None:
        raise TransferError(f"cannot pickle an argument of type {type(value).__qualname__} ({summarise(error)})")


class _Source(CodeDigester):
    shared_by_place = False


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    def reducer_override(self, obj: Any) -> Any:
        """A script's own classes go by name, so that the next run gets instances of its own."""
        if isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__" and by_its_name(obj) is obj:
            return NotImplemented
        return super().reducer_override(obj)


_PICKLE = types.SimpleNamespace(__name__="pickle", Pickler=_Pickler)


def _dump(value: object) -> memoryview:
    file = io.BytesIO()
    torch.save(value, file, pickle_module=_PICKLE, pickle_protocol=4)
    return file.getbuffer()


class Stored(NamedTuple):
    """Stands for a result until the reader gets to it, so that resuming does not load them all."""

    key: Key


class Checkpoint:
    def __init__(
        self, path: str | os.PathLike[str], function: Any, constants: dict[int, object], writer: Callbacks
    ) -> None:
        """Writes happen on `writer`'s thread, where they hold up no worker, and shutdown waits for them."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, not {path!r}")
        args: tuple[Any, ...] = ()
        keywords: dict[str, Any] = {}
        while isinstance(function, functools.partial):
            function, args, keywords = function.func, function.args + args, function.keywords | keywords
        self._common = _Input().of((args, sorted(keywords.items()), constants))
        self._writer, self._pid = writer, forks.pid
        self._is_made_by_writer = threading.current_thread() is writer.thread
        self._keys: dict[int, dict[int, Key]] = {}
        self._warned = self._closing = self._is_read = False
        self._lock = threading.RLock()
        self._store = Store(os.path.abspath(path))
        try:
            self._check_function(function)
        except BaseException:
            self._store.close()
            raise

    def _check_function(self, function: Any) -> None:
        module = getattr(function, "__module__", None) or type(function).__module__
        qualname = importable.describe(function)
        name = f"{stored_module(module, qualname)}.{qualname}"
        source = _Source().of(function)
        path = self._store.path
        if isinstance(function, types.FunctionType) and function.__name__ == "<lambda>":
            # All lambdas have one name. What they mention tells most apart, in any version of Python.
            body = function.__code__
            constants = {value for value in body.co_consts if value is not None and is_plain(value)}
            name += f" {_Source().of((body.co_names, body.co_freevars, constants)).hex()[:8]}"
        job = self._store.job()
        if job is not None and job[0] != name:
            raise CheckpointError(
                f"the checkpoint {path} holds results of another function, {job[0]}, not {name}. Use another path"
            )
        if job is not None and job[1] != source:
            warn(
                f"the source of {name}, or a value that it captures, has changed since the checkpoint {path} was "
                "written. The map resumes with the stored results; delete the file to compute them again."
            )
        if job is None:
            self._store.set_job(name, source)

    def look_up(self, index: int, position: int, args: Arguments) -> Stored | None:
        """Call once for each item, in order."""
        key, is_stored = self._store.find(_Input().of((self._common, args)))
        if is_stored:
            return Stored(key)
        self._keys.setdefault(index, {})[position] = key
        return None

    def store(self, index: int, results: Results, then: Callable[[Results | BaseException], None]) -> None:
        keys = self._keys.pop(index, {})
        if keys and threading.current_thread() is self._writer.feeder and not self._is_made_by_writer:
            self._writer.put(functools.partial(self._write, keys, results, then))
        else:
            self._write(keys, results, then)

    def _write(self, keys: dict[int, Key], results: Results, then: Callable[[Results | BaseException], None]) -> None:
        entries = []
        for position, key in keys.items():
            value, error = results[position]
            if error is None:
                try:
                    entries.append((key, _dump(value)))
                except Exception as failure:
                    self._warn_unstored(failure)
        try:
            if entries and self._store.is_open:
                self._store.write(entries)
        except (CheckpointError, MemoryError) as failure:
            then(failure)
        else:
            then(results)

    def _warn_unstored(self, failure: Exception) -> None:
        if not self._warned:
            self._warned = True
            warn_without_raising(
                f"a result cannot be stored in the checkpoint {self._store.path}, so another run will compute "
                f"it again: {summarise(failure)}"
            )

    def fill_in(self, results: Results) -> None:
        for position, (value, _) in enumerate(results):
            if type(value) is Stored:
                if not self._store.is_open:
                    self._store = Store(self._store.path)
                data = io.BytesIO(self._store.read(value.key))
                try:
                    results[position] = torch.load(data, "cpu", pickle, weights_only=False), None
                except Exception as error:
                    raise CheckpointError(
                        f"a result in the checkpoint {self._store.path} cannot be loaded: "
                        f"{summarise_with_origin(error)}. "
                        "Define or import what it needs, or delete the file to start over"
                    ) from error

    def begin_reading(self) -> None:
        with self._lock:
            self._is_read = True

    def all_written(self) -> None:
        """A map that nobody reads must not keep the file from the next run."""
        with self._lock:
            if not self._is_read:
                self._store.close()

    def close(self) -> None:
        """After the writes that are waiting, and before a rerun could find the file locked."""
        if not self._closing and self._pid == forks.pid:
            self._closing = True
            self._writer.wait_for_earlier(_CLOSING_PATIENCE)
            self._store.close()
