"""Running one task: for each of its items, load the arguments, call the function, and have the outcome packed."""

import contextlib
import os
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from gpupool._code import per_worker
from gpupool._code.worker.definitions import DefinitionStore, WriteDetector
from gpupool._code.worker.module_drift import find_drift
from gpupool._code.worker.reloads import Reloader
from gpupool._code.worker.task_context import TaskContext
from gpupool._device.transfers import Transfers
from gpupool._errors import GPUPoolError, is_out_of_memory
from gpupool._os import forks
from gpupool._protocol.messages import UPLOAD, Done, Notice, Outcome, Run
from gpupool._protocol.payloads import PICKLE, TENSORS, BlockId, Payload, make
from gpupool._protocol.wire_format import Message
from gpupool._serialize.by_value import OwnFunction, new_generators
from gpupool._serialize.decode import LoadedTensors, Memory
from gpupool._serialize.layout import LARGE, WRITE_TO_READ_ONLY
from gpupool._worker import tracebacks
from gpupool._worker.completion import Completion
from gpupool._worker.completion.launch_ahead import LaunchAhead
from gpupool._worker.cpu_models import CPUModelWatch
from gpupool._worker.inbox import Inbox
from gpupool._worker.interrupts import Interrupt, Interrupts
from gpupool._worker.loads import LoadClock
from gpupool._worker.outbox import Outbox
from gpupool._worker.output.labels import Labels
from gpupool._worker.subprocesses import TOO_SHORT_TO_START_ONE, Subprocesses
from gpupool._worker.timing import TaskTimer

Function = Callable[..., Any]
# Given a task's function and the rest of its `Run.action`, it returns what to call in that function's place.
Action = Callable[..., Function]

_WRITE_WARNING = (
    "a task wrote to a tensor that its map sends once to each worker (in the function, a partial or a repeat). "
    "Later tasks on that worker see the write; other workers and the caller do not. "
    "Train a copy.deepcopy of it, or call .eval() on the model."
)


class Runner:
    """The one place where a worker runs its caller's code."""

    def __init__(
        self,
        transfers: Transfers,
        definitions: DefinitionStore,
        interrupts: Interrupts,
        inbox: Inbox,
        outbox: Outbox,
        labels: Labels,
        is_remote: bool,
    ) -> None:
        self._transfers = transfers
        self._definitions = definitions
        self._interrupts = interrupts
        self._inbox = inbox
        self._outbox = outbox
        self._labels = labels
        self._pid = forks.pid
        self.context = TaskContext(Reloader(on_lost=definitions.unbind), is_remote)
        self.timer = TaskTimer(transfers.device, outbox)
        self.ahead = LaunchAhead(transfers.device, inbox, self.timer, interrupts.status_page, is_remote)
        self.completion = Completion(transfers, inbox, outbox, self.timer, interrupts, self.context, self.ahead)
        self.completion.on_error = labels.on_error
        self._subprocesses = Subprocesses(self.timer)
        interrupts.on_interrupt = self._subprocesses.terminate
        per_worker.around_load += [LoadClock(interrupts.status_page).paused, self._subprocesses.lasting]

        self.cpu_models = CPUModelWatch(transfers.device.count_uses, lambda: self.current is not None, self._send_now)

        # For features: their actions by name, and what an action wants done with its task's outcomes, once.
        self.actions: dict[str, Action] = {}
        self.after_task: Callable[[Run, list[Outcome]], None] | None = None
        # Told of each item before anything of it is unpickled.
        self.before_load: Callable[[Run], None] | None = None
        # The task that is running.
        self.current: Run | None = None
        # Counts the calls of `load`. While it stands still, the last call's context and globals are in place.
        self.loads = 0
        # The running item's arguments that are shared as read-only.
        self._read_only: WriteDetector | None = None

    def _send_now(self, message: Message) -> None:
        self._outbox.put(message)
        with contextlib.suppress(OSError):  # the loop will find that the caller has gone
            self._outbox.flush()

    def initialize(self, run: Run) -> BaseException | None:
        """Run the initializer, and keep what it has set."""
        _, error = self._run_item(run, 0, None)
        self.context.keep()
        self._definitions.main.keep()
        self._definitions.end_task(run)
        if self._wrote_to_read_only(run) and error is None:
            error = GPUPoolError(WRITE_TO_READ_ONLY)
        self.completion.wait_for_kernels(error)
        self.completion.take_back_process(run)
        self._subprocesses.end_task()
        return error

    def run(self, run: Run) -> Done:
        completion = self.completion
        transfers = self._transfers
        definitions = self._definitions
        self._interrupts.begin(run.ticket, self.timer.begin(run))
        self.current = run
        completion.out_of_memory = completion.is_early = False
        transfers.may_download_in_background = not run.must_run_alone
        outcomes: list[Outcome] = []
        borrowed: list[BlockId] = []
        count = len(run.items)
        for index in range(count):
            if index and self._interrupts.wanted:
                transfers.drop_prefetched(run.items)
                break
            value, error = self._run_item(run, index, borrowed if run.in_place else None)
            self.context.leave()
            if (self._read_only or definitions.read_only) and self._wrote_to_read_only(run) and error is None:
                error = GPUPoolError(WRITE_TO_READ_ONLY)
            is_large = type(value) is Tensor and error is None and transfers.is_one_large_tensor(value)
            if is_large:  # here, since no other name of ours may hold it
                value = transfers.device.adopt_result(value)
            outcomes.append(completion.complete(run, index, value, error, is_large))
            value = error = None
            if transfers.has_unread:
                transfers.device.protect_reads()
            if completion.out_of_memory:
                transfers.make_room()
        if count > 1:
            completion.end_chunk()
        is_downloading = transfers.is_downloading
        if self.after_task is not None:
            after_task, self.after_task = self.after_task, None
            after_task(run, outcomes)
        self.current = None
        seconds, usage = self.timer.end(run.ticket, is_last=not self._inbox.runs)
        if seconds > TOO_SHORT_TO_START_ONE:
            if self._interrupts.wanted:
                self._subprocesses.kill()
            self._subprocesses.end_task()
        if run.function in definitions.with_tensors and definitions.wrote_to_map_function(run):
            self._outbox.put(Notice(run.ticket, f"write {run.function}", _WRITE_WARNING))
        if self.cpu_models.wants_search:
            self.cpu_models.search()
        for draw in definitions.end_task(run):
            self._outbox.put(Notice(run.ticket, f"draw {draw.name}", draw.warning, if_repeated=draw.source))
        is_early = completion.is_early
        out_of_memory = completion.out_of_memory
        return make(Done, (run.ticket, seconds, usage, borrowed, is_early, is_downloading, out_of_memory, outcomes))

    def _run_item(self, run: Run, index: int, borrowed: list[BlockId] | None) -> tuple[Any, BaseException | None]:
        """Returns its value, or its error. The caller cuts a stack that it shows the user at this function's name."""
        interrupts = self._interrupts
        waiting = self._inbox.runs
        item = run.items[index]
        has_more = index + 1 < len(run.items)
        try:
            try:
                value = item.data
                memory: list[Memory] = []
                if item.buffers:
                    if has_more:
                        self._transfers.upload_chunk(run.items, index)
                    if item.encoding == TENSORS:
                        value, read_only = self._transfers.load_tensors(item, borrowed)
                        self._read_only = WriteDetector(read_only) if read_only else None
                        del read_only
                    else:
                        memory = self._transfers.fetch(item, borrowed)
                    if self._transfers.device.timeline is not None:
                        self.timer.lap(UPLOAD)
                if has_more:
                    if run.items[index + 1].buffers:
                        self._prefetch(run.items[index + 1], run)
                elif waiting and (ahead := waiting[0].items[0].buffers) and (ahead[0].nbytes >= LARGE or ahead[1:]):
                    self._prefetch(waiting[0].items[0], waiting[0])
                if run.label:
                    self._labels.begin(run.label, index)
                interrupts.allow()
                function, args, kwargs = self.load(run, item, value, memory)
                del value, memory  # so that the task can free an argument that it has finished with
                if run.action is not None:
                    name, *details = run.action
                    function = self.actions[name](function, *details)
                now = self.timer.lap_ended = time.perf_counter()
                if not index:
                    interrupts.status_page.since = now
                if self.context.inference:
                    with torch.inference_mode():
                        return function(*args, **kwargs), None
                return function(*args, **kwargs), None
            finally:
                interrupts.allowed = False
                if forks.pid != self._pid:  # the task forked, and this is the child
                    os._exit(tracebacks.exit_code(sys.exc_info()[1]))
        except BaseException as error:
            return None, error

    def upcoming(self) -> list[Run]:
        """The tasks that have been sent ahead, in order."""
        self._inbox.read_ahead()
        return list(self._inbox.runs)

    def _prefetch(self, item: Payload, run: Run) -> None:
        for buffer in item.buffers:
            if buffer.nbytes >= LARGE:
                self._transfers.prefetch([(item, run.in_place)])
                return

    def load(
        self, run: Run, item: Payload, value: Any, memory: list[Memory]
    ) -> tuple[Function, tuple[Any, ...], dict[str, Any]]:
        """Put the call's context and definitions in place, and return the item's function, args and kwargs.

        A pickled item comes with its `memory`, and any other with its `value`.
        """
        self.loads += 1
        if self.before_load is not None:
            self.before_load(run)
        settings = self.context.settings
        try:
            settings.is_loading = True
            self.context.enter(run.context)
            function = self._definitions.prepare(run)
            if item.encoding == PICKLE:
                loaded = LoadedTensors()
                value = self._definitions.load(item, memory, loaded)
                self._read_only = WriteDetector(loaded.read_only) if loaded.read_only else None
            elif run.function is None:
                function = self._definitions.load(make(Payload, (PICKLE, value[0], (), ())), [], None)
                value = function, value[1:], {}
        except BaseException as error:
            if isinstance(error, Interrupt | MemoryError) or is_out_of_memory(error):
                raise
            raise tracebacks.cannot_load(error) from error
        finally:
            settings.is_loading = False
        if new_generators or self._definitions.watched_generators:
            self._definitions.watch_generators(value[0] if run.function is None else None)
        if run.module_facts:
            for key, text in find_drift(run.module_facts):
                self._outbox.put(Notice(run.ticket, key, text))
        if run.function is None:
            return value  # type: ignore[no-any-return]
        if type(value) is not OwnFunction:
            return function, value, {}
        for name, lent in value.globals.items():
            self._definitions.variables.bind(name, lent, version=None)
        return value.function, value.args, {}

    def _wrote_to_read_only(self, run: Run) -> bool:
        arguments = self._read_only
        self._read_only = None
        return self._definitions.wrote_to_read_only(run) or (arguments is not None and arguments.saw_write())
