"""The generators of open streams. Each runs one step at a time, and other tasks run in between."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpupool._code import torch_modes
from gpupool._features.stream import ADVANCE, CLOSE, OPEN
from gpupool._internals import of_torch
from gpupool._worker.loop import Worker


class _Paused:
    """What a generator had set when it yielded. Making one takes all that away from the tasks that follow."""

    def __init__(self, outside: of_torch.FunctionModes) -> None:
        self._modes = torch_modes.read()
        self._folder = "/"
        with contextlib.suppress(OSError):
            self._folder = os.getcwd()
        self._output = sys.stdout, sys.stderr
        self._stream = torch.cuda.current_stream() if torch.cuda.is_initialized() else None  # type: ignore[no-untyped-call]
        if self._stream is not None:
            torch.cuda.set_stream(torch.cuda.default_stream())
        self._function_modes = of_torch.swap_function_modes(outside)
        self._guard = of_torch.InferenceMode(False)
        self._guard.__enter__()

    def resume(self) -> None:
        self._guard.__exit__(None, None, None)
        of_torch.swap_function_modes(self._function_modes)
        if self._stream is not None:
            torch.cuda.set_stream(self._stream)
        with contextlib.suppress(OSError):
            os.chdir(self._folder)
        sys.stdout, sys.stderr = self._output
        torch_modes.write(self._modes)


class _Generators:
    """One worker's, by the id of their stream."""

    def __init__(self) -> None:
        self._open: dict[int, Iterator[Any]] = {}
        self._paused: dict[int, _Paused] = {}

    def open(self, id: int, call: Callable[[], Any]) -> None:
        produced = self._within(id, call)
        try:
            self._open[id] = iter(produced)
        except TypeError:
            raise TypeError(
                f"stream needs a generator function, and this one returned {type(produced).__name__}. "
                "Have it yield its items, or use submit."
            ) from None

    def advance(self, id: int) -> Any:
        """Raises `StopIteration` at the end."""
        return self._within(id, self._open[id].__next__)

    def close(self, id: int) -> None:
        self._within(id, getattr(self._open.pop(id, None), "close", lambda: None), last=True)

    def close_all(self) -> None:
        for id in list(self._open):
            with contextlib.suppress(Exception):
                self.close(id)

    def _within(self, id: int, step: Callable[[], Any], last: bool = False) -> Any:
        outside = of_torch.function_modes()
        if paused := self._paused.pop(id, None):
            paused.resume()
        try:
            return step()
        finally:
            if last:
                of_torch.swap_function_modes(outside)
            else:
                self._paused[id] = _Paused(outside)


def install(worker: Worker) -> None:
    generators = _Generators()

    def open_with(function: Callable[..., Any], id: int) -> Callable[..., None]:
        return lambda *args: generators.open(id, lambda: function(*args))

    worker.runner.actions[OPEN] = open_with
    worker.runner.actions[ADVANCE] = lambda _, id: functools.partial(generators.advance, id)
    worker.runner.actions[CLOSE] = lambda _, id: functools.partial(generators.close, id)
    worker.at_exit.append(generators.close_all)
