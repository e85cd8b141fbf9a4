"""Running one task: for each of its items, fetch, call, and have it finished."""

import contextlib
import functools
import os
import sys
from collections.abc import Callable
from typing import Any

import torch

from gpupool._code.worker.definitions import Namespace, Versions
from gpupool._code.worker.reloads import Imports, differences
from gpupool._code.worker.task_context import TaskContext
from gpupool._device.transfers import Pipeline
from gpupool._errors import GPUPoolError, is_out_of_memory
from gpupool._features.run_all import worker
from gpupool._features.stream.worker import Generators
from gpupool._os import forks
from gpupool._protocol.messages import ADVANCE, JOIN, OPEN, UPLOAD, BlockId, Done, Failed, Notice, Outcome, Payload, Run
from gpupool._serialize import single_tensor
from gpupool._serialize.by_value import OwnFunction
from gpupool._serialize.decode import BARE, Built, Memory
from gpupool._serialize.layout import WRITE_TO_SNAPSHOT
from gpupool._worker import tracebacks
from gpupool._worker.completion import Finisher
from gpupool._worker.inbox import Inbox
from gpupool._worker.interrupts import Interrupt, Interrupts
from gpupool._worker.outbox import Outbox
from gpupool._worker.timing import TaskTimer

_NO_ITEM: Payload = ((), None, ())
_WRITE_WARNING = (
    "a task wrote to a tensor that its map sends once to each worker (in the function, a partial or a repeat). "
    "Later tasks on that worker see the write; other workers and the caller do not. "
    "Train a copy.deepcopy of it, or call .eval() on the model."
)


class Runner:
    def __init__(
        self,
        pipeline: Pipeline,
        namespace: Namespace,
        interrupts: Interrupts,
        inbox: Inbox,
        outbox: Outbox,
        is_remote: bool,
    ) -> None:
        self._pipeline, self._namespace, self._interrupts = pipeline, namespace, interrupts
        self._context = TaskContext(Imports(on_lost=namespace.unbind), is_remote)
        self._inbox, self._outbox = inbox, outbox
        self.timer = TaskTimer(pipeline.device, outbox)
        self._pid = forks.pid
        self._finisher = Finisher(pipeline, inbox, self.timer, interrupts, self._context)
        self._generators = Generators()
        self.current: Run | None = None
        # The batched function whose surroundings are still in place, since nothing else has run.
        self._serving: tuple[Run, Any] | None = None
        # For the running task: the shared tensors among its arguments, and how to leave its process group.
        self._snapshots: Versions | None = None
        self._group: contextlib.ExitStack | None = None

    def initialize(self, run: Run) -> BaseException | None:
        _, error = self._attempt(run, 0, None)
        self._context.keep()
        if self._wrote_to_snapshot(run) and error is None:
            error = GPUPoolError(WRITE_TO_SNAPSHOT)
        self._finisher.wait_for_kernels(error)
        self._interrupts.listen()
        return error

    def run(self, run: Run) -> Done:
        timer, inbox = self.timer, self._inbox.runs
        self._interrupts.begin(run.ticket, timer.begin(run))
        self.current, self._serving = run, None
        self._finisher.out_of_memory = False
        outcomes: list[Outcome] = []
        borrowed: list[BlockId] = []
        last = len(run.items) - 1
        for index in range(last + 1):
            value, error = self._attempt(run, index, borrowed if run.in_place else None)
            self._context.leave()
            if self._wrote_to_snapshot(run) and error is None:
                error = GPUPoolError(WRITE_TO_SNAPSHOT)
            outcomes.append(self._finisher.finish(run, index, value, error))
            value = error = None
            if self._finisher.out_of_memory:
                self._pipeline.make_room()
            if index < last and self._interrupts.wanted:
                self._pipeline.unstage(run.items)
                break
        if self._group is not None:
            self._pipeline.device.wait_until_fixed()
            self._leave_group(run, outcomes)
        self.current = None
        seconds, usage = timer.end(run.ticket, is_last=not inbox)
        if self._namespace.notices_write(run):
            self._outbox.put(Notice(run.ticket, f"write {run.function}", _WRITE_WARNING))
        fields = run.ticket, outcomes, seconds, usage, borrowed, self._pipeline.leaving, self._finisher.out_of_memory
        return tuple.__new__(Done, fields)

    def serve(self, run: Run, call: Callable[[Any], Any]) -> tuple[Any, BaseException | None]:
        """Give `call` the function of `run`, in its surroundings: between tasks, or for the task that is running."""
        if (task := self.current) is None:
            status_page = self._interrupts.status_page
            self._interrupts.stop_clock()
            status_page.batches += 1
            value, error = self._call_for_clients(run, call, self._interrupts.start_clock)
            self._context.leave()
            self._finisher.wait_for_kernels(error)
            status_page.batches += 1
            self.timer.other_work()
        else:
            self._serving = None
            try:
                with self._context.aside():
                    value, error = self._call_for_clients(run, call, lambda: None)
            finally:
                self._serving = None
            self._pipeline.device.wait_for_kernels()
            self._namespace.prepare(task)
        if self._namespace.wrote_to_snapshot(run):
            self._serving = None
            return None, error or GPUPoolError(WRITE_TO_SNAPSHOT)
        return value, error

    def _call_for_clients(
        self, run: Run, call: Callable[[Any], Any], start_clock: Callable[[], None]
    ) -> tuple[Any, BaseException | None]:
        task, self.current = self.current, run
        try:
            if self._serving is None or self._serving[0] is not run:
                self._serving = run, self._load(run, _NO_ITEM, [])[0]
            function = self._serving[1]
            start_clock()
            if self._context.inference:
                with torch.inference_mode():
                    return call(function), None
            return call(function), None
        except Interrupt:
            raise
        except BaseException as error:
            self._serving = None
            return None, error
        finally:
            self.current = task

    def stop_serving(self) -> None:
        self._serving = None

    def _attempt(self, run: Run, index: int, borrowed: list[BlockId] | None) -> tuple[Any, BaseException | None]:
        interrupts, item, runs = self._interrupts, run.items[index], self._inbox.runs
        try:
            try:
                memory: list[Memory] = []
                if item[2]:
                    if item[0] is single_tensor.MARK:
                        item = (self._pipeline.device.load_lone(item),), None, ()
                    elif item[0] is BARE:
                        item = (self._fetch_bare(item, borrowed),), None, ()
                    else:
                        memory = self._pipeline.fetch(item, borrowed)
                    self.timer.lap(UPLOAD)
                if (runs and runs[0].items[0][2] and runs[0].items[0][0] is not single_tensor.MARK) or index + 1 < len(
                    run.items
                ):
                    self._pipeline.stage(self._inbox.upcoming(run, index, 1))
                interrupts.allow()
                function, args, kwargs = self._load(run, item, memory)
                del memory, item  # so that the task can free an argument that it has finished with
                if run.action is not None:
                    function = self._act(run.action, function)
                if not index:
                    interrupts.start_clock()
                self.timer.lap(None)
                if self._context.inference:
                    with torch.inference_mode():
                        return function(*args, **kwargs), None
                return function(*args, **kwargs), None
            finally:
                interrupts.allowed = False
                if forks.pid != self._pid:  # the task forked, and this is the child
                    os._exit(tracebacks.exit_code(sys.exc_info()[1]))
        except BaseException as error:
            return None, error

    def _fetch_bare(self, item: Payload, borrowed: list[BlockId] | None) -> torch.Tensor:
        tensor, built = self._pipeline.fetch_bare(item, borrowed)
        self._snapshots = Versions(built.snapshots) if built.snapshots else None
        return tensor

    def _load(self, run: Run, item: Payload, memory: list[Memory]) -> Any:
        try:
            self._context.enter(run.context)
            function = self._namespace.prepare(run)
            value = item[0]
            if item[1] is not None:
                value = self._namespace.load(item, memory, built := Built())
                self._snapshots = Versions(built.snapshots) if built.snapshots else None
        except BaseException as error:
            if isinstance(error, Interrupt | MemoryError) or is_out_of_memory(error):
                raise
            raise tracebacks.cannot_load(error) from error
        if run.expected:
            for key, text in differences(run.expected):
                self._outbox.put(Notice(run.ticket, key, text))
        if run.function is None:
            return value
        if type(value) is not OwnFunction:
            return function, value, {}
        for name, lent in value.globals.items():
            self._namespace.variables.bind(name, lent, stamp=None)
        return value.function, value.args, {}

    def _act(self, action: tuple[Any, ...], function: Callable[..., Any]) -> Callable[..., Any]:
        """What to call in place of `function`."""
        kind, *details = action
        if kind == JOIN:
            self._group = contextlib.ExitStack()
            self._interrupts.stop_clock(for_ever=True)  # waiting for the other ranks is no running time
            worker.join(details[0], details[1], self._group)
            return function
        (id,) = details
        if kind == OPEN:
            return lambda *args: self._generators.open(id, lambda: function(*args))
        return functools.partial(self._generators.advance if kind == ADVANCE else self._generators.close, id)

    def _leave_group(self, run: Run, outcomes: list[Outcome]) -> None:
        if outcomes[0][1] is not None:
            self._outbox.put(Failed(run.ticket, outcomes.pop()))
            self._outbox.flush()
        group, self._group = self._group, None
        assert group is not None
        with contextlib.suppress(RuntimeError):  # a group that has lost a rank may not close cleanly
            group.close()

    def _wrote_to_snapshot(self, run: Run) -> bool:
        arguments, self._snapshots = self._snapshots, None
        return self._namespace.wrote_to_snapshot(run) or (arguments is not None and arguments.have_changed())

    def end(self) -> None:
        self._generators.close_all()
        self._finisher.wait_for_kernels(None)
