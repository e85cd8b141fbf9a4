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
from gpupool._features.map.checkpoint_file import CheckpointFile, Key
from gpupool._features.map.items import Arguments
from gpupool._os import forks
from gpupool._pool.helper_threads import Callbacks
from gpupool._pool.task import Results
from gpupool._serialize.encode import is_plain
from gpupool._stored_names import stored_module
from gpupool._warnings import warn, warn_without_raising

_CLOSE_TIMEOUT = 30.0


class _ArgumentDigester(Digester):
    """Digests an item's arguments. The digests are keys in stored files, so they may never change within a format."""

    shared_by_place = False

    def add_code(self, value: type | types.FunctionType) -> None:
        if isinstance(value, type):  # editing a method of the items' class leaves them the same items
            own = vars(value).items() if is_users(value.__module__) else ()
            data = sorted((name, field) for name, field in own if not name.startswith("__") and is_plain(field))
            self.add_all("class", [stored_module(value.__module__, value.__qualname__), value.__qualname__, data])
        else:
            super().add_code(value)

    def add_opaque(self, value: object, error: Exception) -> None:
        raise TransferError(f"cannot pickle an argument of type {type(value).__qualname__} ({summarise(error)})")


class _FunctionDigester(CodeDigester):
    """Digests the mapped function's code and what it captures, so that a resumed map can warn of a change."""

    shared_by_place = False


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Pickles a result for the file."""

    def reducer_override(self, obj: Any) -> Any:
        """A script's own classes go by name, so that the next run gets instances of its own."""
        if isinstance(obj, type | types.FunctionType) and obj.__module__ == "__main__" and by_its_name(obj) is obj:
            return NotImplemented
        return super().reducer_override(obj)


# What `torch.save` takes as its `pickle_module`.
_PICKLE = types.SimpleNamespace(__name__="pickle", Pickler=_Pickler)


def _dump(value: object) -> memoryview:
    file = io.BytesIO()
    torch.save(value, file, pickle_module=_PICKLE, pickle_protocol=4)
    return file.getbuffer()


class Stored(NamedTuple):
    """Stands for a result until the reader gets to it, so that resuming does not load them all."""

    key: Key


class Checkpoint:
    """One map's use of a checkpoint file: it finds the items that are done, and stores the results of the others.

    An item's key is a digest of its arguments, not its position.
    """

    def __init__(
        self, path: str | os.PathLike[str], function: Any, constants: dict[int, object], writer: Callbacks
    ) -> None:
        """Writes happen on `writer`'s thread, where they hold up no worker, and shutdown waits for them."""
        if not isinstance(path, str | os.PathLike):
            raise TypeError(f"checkpoint must be the path of a file, not {path!r}")
        args: tuple[Any, ...] = ()
        keywords: dict[str, Any] = {}
        while isinstance(function, functools.partial):
            args = function.args + args
            keywords = function.keywords | keywords
            function = function.func
        # Of the arguments that every item has.
        self._shared_digest = _ArgumentDigester().of((args, sorted(keywords.items()), constants))
        self._writer = writer
        self._pid = forks.pid
        # A done-callback that reads a map would wait for ever for writes that are queued behind it.
        self._is_made_by_writer = threading.current_thread() is writer.thread
        # By task and position in it: the key of each item that is being computed.
        self._keys: dict[int, dict[int, Key]] = {}
        self._warned = False
        self._closing = False
        self._has_reader = False
        self._lock = threading.RLock()
        self._file = CheckpointFile(os.path.abspath(path))
        try:
            self._check_function(function)
        except BaseException:
            self._file.close()
            raise

    def _check_function(self, function: Any) -> None:
        """Record the function in a new file. In an old one, refuse another function, and warn of a changed one."""
        module = getattr(function, "__module__", None) or type(function).__module__
        qualname = importable.describe(function)
        name = f"{stored_module(module, qualname)}.{qualname}"
        source = _FunctionDigester().of(function)
        path = self._file.path
        if isinstance(function, types.FunctionType) and function.__name__ == "<lambda>":
            # All lambdas have one name. What they mention tells most apart, in any version of Python.
            body = function.__code__
            constants = {value for value in body.co_consts if value is not None and is_plain(value)}
            name += f" {_FunctionDigester().of((body.co_names, body.co_freevars, constants)).hex()[:8]}"
        job = self._file.job()
        if job is None:
            self._file.set_job(name, source)
            return
        stored_name, stored_source = job
        if stored_name != name:
            raise CheckpointError(
                f"the checkpoint {path} holds results of another function, {stored_name}, not {name}. Use another path"
            )
        if stored_source != source:
            warn(
                f"the source of {name}, or a value that it captures, has changed since the checkpoint {path} was "
                "written. The map resumes with the stored results; delete the file to compute them again."
            )

    def look_up(self, index: int, position: int, args: Arguments) -> Stored | None:
        """A placeholder for the item's result, if that is stored. Call once for each item, in order."""
        key, is_stored = self._file.find(_ArgumentDigester().of((self._shared_digest, args)))
        if is_stored:
            return Stored(key)
        self._keys.setdefault(index, {})[position] = key
        return None

    def store(self, index: int, results: Results, then: Callable[[Results | BaseException], None]) -> None:
        """Write a task's new results, and call `then` with the results, or with the error that kept them out."""
        keys = self._keys.pop(index, {})
        if keys and threading.current_thread() is self._writer.producer and not self._is_made_by_writer:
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
            if entries and self._file.is_open:
                self._file.write(entries)
        except (CheckpointError, MemoryError) as failure:
            then(failure)
        else:
            then(results)

    def _warn_unstored(self, failure: Exception) -> None:
        if not self._warned:
            self._warned = True
            warn_without_raising(
                f"a result cannot be stored in the checkpoint {self._file.path}, so another run will compute "
                f"it again: {summarise(failure)}"
            )

    def fill_in(self, results: Results) -> None:
        """Replace each `Stored` among `results` by the result that it stands for."""
        for position, (value, _) in enumerate(results):
            if type(value) is Stored:
                if not self._file.is_open:
                    self._file = CheckpointFile(self._file.path)
                data = io.BytesIO(self._file.read(value.key))
                try:
                    results[position] = torch.load(data, "cpu", pickle, weights_only=False), None
                except Exception as error:
                    raise CheckpointError(
                        f"a result in the checkpoint {self._file.path} cannot be loaded: "
                        f"{summarise_with_origin(error)}. "
                        "Define or import what it needs, or delete the file to start over"
                    ) from error

    def begin_reading(self) -> None:
        with self._lock:
            self._has_reader = True

    def all_written(self) -> None:
        """Close the file if nobody is reading the map, which must not keep it locked against the next run."""
        with self._lock:
            if not self._has_reader:
                self._file.close()

    def close(self) -> None:
        """Wait for the queued writes, and close the file now, so that a rerun does not find it locked."""
        if not self._closing and self._pid == forks.pid:
            self._closing = True
            self._writer.wait_for_earlier(_CLOSE_TIMEOUT)
            self._file.close()
