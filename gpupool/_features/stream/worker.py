"""The generators of open streams. Each runs one step at a time, and other tasks run in between."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpupool._code.settings.watcher import watch
from gpupool._code.worker import folder
from gpupool._features.stream import ADVANCE, CLOSE, OPEN
from gpupool._features.stream.random_states import RandomStates
from gpupool._internals import of_torch
from gpupool._protocol.messages import Run
from gpupool._worker.loop import Worker
from gpupool._worker.output.capture import OutputCapture


class _Paused:
    """What a generator had set when it yielded. Making one takes all that away from the tasks that follow."""

    def __init__(self, outside: of_torch.FunctionModes, capture: OutputCapture) -> None:
        self._capture = capture
        self._log_setup = capture.basic_config.set_aside()
        self._bars_and_figures = capture.sender.set_aside()
        self._settings = watch.snapshot()
        self._folder = folder.current()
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
        folder.change_to(self._folder)
        sys.stdout, sys.stderr = self._output
        watch.restore(self._settings)
        if self._log_setup is not None:
            self._capture.basic_config.put_in_place(self._log_setup)
        self._capture.sender.endings.update(self._bars_and_figures)


class _Generators:
    """One worker's, by the id of their stream."""

    def __init__(self, worker: Worker) -> None:
        self._runner = worker.runner
        self._interrupts = worker.interrupts
        self._capture = worker.output
        self._open: dict[int, Iterator[Any]] = {}
        self._paused: dict[int, _Paused] = {}
        self._random_states: dict[int, RandomStates] = {}
        # The stream whose random states are in place. A swap is slow, so they stay until something else runs.
        self._drawing: int | None = None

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
        self._give_random_states_to(id)
        self._runner.before_load = None  # a batched call from within the step is part of it
        outside = of_torch.function_modes()
        if paused := self._paused.pop(id, None):
            paused.resume()
        try:
            return step()
        finally:
            if last:
                of_torch.swap_function_modes(outside)
                self._drawing = None
                self._random_states.pop(id).end()
            else:
                self._paused[id] = _Paused(outside, self._capture)
                self._runner.before_load = self._before_load

    def _before_load(self, run: Run) -> None:
        if run.action not in ((ADVANCE, self._drawing), (CLOSE, self._drawing)):
            self._give_random_states_to(None)
            self._runner.before_load = None

    def _give_random_states_to(self, id: int | None) -> None:
        if id == self._drawing:
            return
        with self._interrupts.held_off():
            if self._drawing is not None:
                self._random_states[self._drawing].set_aside()
            if id is not None:
                if id not in self._random_states:
                    self._random_states[id] = RandomStates()
                self._random_states[id].put_in_place()
            self._drawing = id


def install(worker: Worker) -> None:
    generators = _Generators(worker)

    def open_with(function: Callable[..., Any], id: int) -> Callable[..., None]:
        return lambda *args: generators.open(id, lambda: function(*args))

    worker.runner.actions[OPEN] = open_with
    worker.runner.actions[ADVANCE] = lambda _, id: functools.partial(generators.advance, id)
    worker.runner.actions[CLOSE] = lambda _, id: functools.partial(generators.close, id)
    worker.at_exit.append(generators.close_all)
