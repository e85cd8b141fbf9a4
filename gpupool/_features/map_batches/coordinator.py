"""Taking one call's pieces through its lanes until every item has a result or an error, on the supervisor's thread.

Each step that pickles, unpickles or describes a value of the user's is an errand.
"""

import contextlib
import heapq
import pathlib
import pickle
import queue
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch

from gpupool import _ipython as ipython
from gpupool._errors import BrokenPoolError, TaskInterruptedError, TransferError, summarise_with_origin
from gpupool._features import map_batches as actions
from gpupool._features.map_batches import outputs
from gpupool._features.map_batches.lane import Lane, Then
from gpupool._features.map_batches.messages import BatchHeader, Failure, Finished, Lost, Prepared, Report
from gpupool._features.map_batches.pieces import Calls, Piece
from gpupool._features.map_batches.retries import BatchesFail, Retries
from gpupool._features.map_batches.stages import FN, POSTPROCESS, PREPROCESS, CPUStages
from gpupool._features.map_batches.window import Window
from gpupool._ids import new_id
from gpupool._pool.counters import StageCounters
from gpupool._pool.pool import Pool
from gpupool._pool.supervisor import Hooks
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._protocol.messages import News
from gpupool._protocol.wire_format import Message
from gpupool._scheduler.model import OUT
from gpupool._serialize.encode import ATOMS, OutgoingPayload

_BATCHES_SENT_AHEAD = 3
# Lanes that may be lost in a row with no item to blame, and no batch run, before the call gives up.
_MOST_FRUITLESS_LOSSES = 5
_WITHOUT_FINALIZERS = ATOMS | {torch.Tensor, pathlib.PosixPath, pathlib.WindowsPath}


class Settled(NamedTuple):
    """Items that have ended: some with values, and others with errors."""

    indices: Sequence[int]
    values: list[Any]
    errors: dict[int, BaseException]


def shut_down_error() -> RuntimeError:
    return RuntimeError(
        "the pool was shut down before this map_batches had ended. It works only as its results are read, "
        "so read them all inside the `with` block."
    )


class Coordinator(Hooks):
    """The reader posts `add` and `end`, and reads `reports`. An exception there ends the call."""

    def __init__(self, pool: Pool, calls: Calls, stages: CPUStages, window: Window, cpu_workers: int | None) -> None:
        self.cell = ipython.cell
        # None only wakes the reader, since the window has grown.
        self.reports: queue.SimpleQueue[Settled | BatchesFail | BaseException | None] = queue.SimpleQueue()
        self.retried = 0
        self._pool = pool
        self._supervisor = pool.supervisor
        self._dispatcher = pool.supervisor.dispatcher
        self._errands = pool.supervisor.errands
        self._calls = calls
        self._stages = stages
        self._window = window
        self._cpu_workers = cpu_workers
        self._retries = Retries(pool.retries, are_indices=stages.dataset is not None)
        self._counters = StageCounters(
            [PREPROCESS, FN, POSTPROCESS] if stages.postprocess is not None else [PREPROCESS, FN]
        )
        # By id.
        self._lanes: dict[int, Lane] = {}
        # A heap, by first item.
        self._waiting: list[Piece] = []
        # Items that have been added and have not been reported.
        self._unsettled = 0
        self._classes_on_gpu: set[str] = set()
        self._fruitless_losses = 0
        self._is_started = False
        self._is_over = False

    # From the reader.

    def add(self, piece: Piece) -> None:
        if self._is_over:
            self.let_go((self, piece))
            return
        self._unsettled += len(piece)
        self._again([piece])
        if not self._is_started:  # only now, since a checkpoint may have every result
            self._is_started = True
            self._supervisor.stages = self._counters
            self._supervisor.add_hooks(self)
            for slot in self._supervisor.scheduler.slots:
                self._open(slot.rank)
        self.after_event()

    def end(self, reason: BaseException | None = None) -> None:
        self.let_go((self, self._waiting))
        if not self._is_over:
            self._is_over = True
            self._waiting = []
            self._supervisor.remove_hooks(self)
            for lane in list(self._lanes.values()):
                lane.close()
            self._lanes = {}
            self.reports.put(reason)

    # Errands.

    def let_go(self, value: object) -> None:
        self._errands.let_go(value)

    def _send_errand(self, rank: int | None, work: Callable[[], Any], then: Then) -> None:
        """`then` gets the value or the error of `work`. With a `rank`, it waits for what that worker has printed."""

        def errand() -> None:
            try:
                value = work()
            except BaseException as error:
                self._errands.come_back(self._on_errand_back, work, then, None, error.with_traceback(None))
            else:
                self._errands.come_back(self._on_errand_back, work, then, value, None)

        start = partial(self._errands.run, (id(self), rank), errand)
        if rank is None:
            start()
        else:
            output = self._supervisor.outputs[rank]
            output.when_shown(output.features_mark, start)

    def _on_errand_back(self, work: object, then: Then, value: Any, error: BaseException | None) -> None:
        """It is given `work` only so that the supervisor lets go of what that holds."""
        if not self._is_over:
            then(value, error)
            self.after_event()

    # Lanes.

    def _open(self, rank: int) -> None:
        lane = Lane(self, self._dispatcher, rank, self._calls.bare)
        self._lanes[lane.id] = lane
        settings = None
        if self._stages.need_workers:
            ranks = len(self._supervisor.scheduler.slots)
            count = self._cpu_workers and max(1, len(range(rank, self._cpu_workers, ranks)))
            settings = count, self._calls.cpu.libraries(), self._pool.task_timeout
        lane.send(self._calls.bare, (actions.OPEN, settings), partial(self._on_opened, lane)).opens_stream = True

    def _on_opened(self, lane: Lane, cpu_workers: int, error: BaseException | None) -> None:
        if error is not None:
            self._replace(lane, error)
            return
        lane.preparers = max(1, cpu_workers)
        self._count_workers()
        self.reports.put(None)
        self._feed()
        # Behind the first pieces, so that `fn` is loaded while those are prepared.
        lane.send(self._calls.gpu.call, (actions.WARM_UP,), lambda value, error: None)

    def _count_workers(self) -> None:
        preparers = [lane.preparers for lane in self._lanes.values() if lane.preparers]
        self._window.preparers = sum(preparers)
        for name, totals in self._counters.totals.items():
            totals.workers = len(preparers) if name == FN else sum(preparers)

    def _replace(self, lane: Lane, error: BaseException) -> None:
        """One of our own tasks has failed, so what the worker holds is in doubt."""
        if lane.id in self._lanes:
            unfinished = lane.take_all()
            lane.close()
            self.on_lost(lane, error)
            self._again(unfinished)

    def on_lost(self, lane: Lane, reason: BaseException) -> None:
        del self._lanes[lane.id]
        self._fruitless_losses += 1
        slots = self._supervisor.scheduler.slots
        if self._is_final(reason) or self._fruitless_losses > _MOST_FRUITLESS_LOSSES * len(slots):
            self.end(reason)
            return
        if slots[lane.rank].state is not OUT:
            self._open(lane.rank)
        # Later, when the task that was running has been blamed.
        self._supervisor.mailbox.post(partial(self._recover, lane))

    def on_left(self, lane: Lane) -> None:
        """It has given way to a fresh task. The next opens behind that task."""
        if not self._is_over and lane.id in self._lanes:
            del self._lanes[lane.id]
            self._open(lane.rank)

    def _recover(self, lane: Lane) -> None:
        lane.withdraw_all()
        self._again(lane.take_all())
        self.after_event()

    def _is_final(self, error: BaseException) -> bool:
        return isinstance(error, BrokenPoolError | TaskInterruptedError)

    def on_cancelled(self, reason: BaseException) -> None:
        self.end(reason)

    def on_pool_closing(self) -> None:
        """What has been read is finished first."""
        if not self._unsettled:
            self.on_close()

    def on_close(self) -> None:
        self.end(shut_down_error())

    # Sending.

    def after_event(self) -> None:
        if not self._is_over:
            self._feed()
            for lane in list(self._lanes.values()):
                if lane.is_leaving and not lane.load:
                    lane.leave()
                while lane.ready and lane.running < _BATCHES_SENT_AHEAD:
                    lane.running += 1
                    _, id = heapq.heappop(lane.ready)
                    then = partial(self._on_ran, lane, id, len(lane.batches[id]))
                    call = self._calls.gpu.call
                    task = lane.send(call, (actions.RUN, call.origin.name, id), then)
                    # If a loss blamed no batch, the same loss again has to.
                    task.must_run_alone = bool(self._fruitless_losses)
        self._counters.tasks_at_last_event = sum(one.tasks for one in self._supervisor.counters)

    def _feed(self) -> None:
        while self._waiting:
            lanes = [lane for lane in self._lanes.values() if lane.preparers and not lane.is_leaving]
            lane = min(lanes, key=lambda lane: lane.load / lane.preparers, default=None)
            if lane is None or lane.load >= (2 * lane.preparers + 2) * self._window.piece_size:
                return
            piece = heapq.heappop(self._waiting)
            payload = piece.payload
            if payload is None:
                self._send_errand(None, partial(self._calls.pack, piece.items), partial(self._on_packed, piece))
                continue
            piece.payload = None
            id = new_id()
            lane.pieces[id] = piece
            lane.load += len(piece)
            batch_size = piece.batch_size or self._window.batch_size
            if self._stages.need_workers:
                carrier, described = self._calls.carrier()
                lane.send(carrier, (actions.FEED, id, batch_size, described), partial(self._on_fed, lane, id), payload)
            else:
                action = actions.PREPARE_HERE, id, batch_size
                lane.send(self._calls.cpu.call, action, partial(self._on_fed, lane, id), payload)

    def _on_packed(self, piece: Piece, payload: OutgoingPayload | None, error: BaseException | None) -> None:
        if error is None:
            piece.payload = payload
            self._again([piece])
        else:
            self._failed(None, piece, PREPROCESS, error, "")

    def _again(self, pieces: list[Piece]) -> None:
        if self._is_over:
            self.let_go(pieces)
        else:
            for piece in pieces:
                heapq.heappush(self._waiting, piece)

    # Receiving.

    def on_message(self, worker: WorkerHandle, message: Message) -> None:
        if type(message) is News and (lane := self._lanes.get(message.key)):
            if message.data:
                self._on_report(lane, pickle.loads(message.data))
            else:
                lane.send(self._calls.bare, (actions.COLLECT,), partial(self._on_collected, lane))
            self.after_event()

    def _on_collected(self, lane: Lane, reports: list[Report], error: BaseException | None) -> None:
        if error is not None:
            self._replace(lane, error)
        for report in reports or ():
            self._on_report(lane, report)

    def _on_fed(self, lane: Lane, id: int, prepared: Prepared | None, error: BaseException | None) -> None:
        if prepared is not None:
            self._on_report(lane, prepared)
        elif error is not None and id in lane.pieces and not (lane.is_over and self._stages.need_workers):
            self._failed(lane.rank, lane.take_piece(id), PREPROCESS, error, None)

    def _on_report(self, lane: Lane, report: Report) -> None:
        if lane.is_over:
            return
        match report:
            case Prepared() if report.piece in lane.pieces:
                self._on_prepared(lane, lane.take_piece(report.piece), report)
            case Finished() if report.batch in lane.batches:
                self._counters.add(POSTPROCESS, len(lane.batches[report.batch]), report.seconds)
                then = partial(self._on_finished, lane.rank, lane.take_batch(report.batch), report)
                self._send_errand(lane.rank, partial(_opening, "a result", report.results.open), then)
            case Lost(stage, id, error, traceback, position) if id in (
                lane.pieces if stage == PREPROCESS else lane.batches
            ):
                piece = lane.take_piece(id) if stage == PREPROCESS else lane.take_batch(id)
                if position is not None and position < len(piece) > 1:
                    self._again([piece.part(other for other in range(len(piece)) if other != position)])
                    piece = piece.part([position])
                self._failed(lane.rank, piece, stage, error, traceback)

    def _on_prepared(self, lane: Lane, piece: Piece, report: Prepared) -> None:
        window = self._window
        batch_size = piece.batch_size or window.batch_size
        rows = sum(len(header.positions) for header in report.batches)
        window.prepared(rows, len(report.batches), report.nbytes, report.seconds, batch_size)
        self._counters.add(PREPROCESS, report.done, report.seconds)
        if report.done < len(piece):
            self._again(piece.part(range(report.done, len(piece))).split(window.piece_size))
        for failure in report.failures:
            self._on_failure(lane.rank, piece, failure)
        for header in report.batches:
            batch = lane.batches[header.id] = piece.part(header.positions)
            lane.load += len(batch)
            if missing := header.classes - self._classes_on_gpu:
                add = partial(self._calls.add_classes, self._calls.gpu, missing)
                self._send_errand(None, add, partial(self._on_classes_for_gpu, lane, header))
            else:
                heapq.heappush(lane.ready, (min(batch.indices), header.id))

    def _on_classes_for_gpu(self, lane: Lane, header: BatchHeader, _: None, error: BaseException | None) -> None:
        if lane.is_over or header.id not in lane.batches:
            return
        if error is None:
            self._classes_on_gpu |= header.classes
            heapq.heappush(lane.ready, (min(lane.batches[header.id].indices), header.id))
        else:
            self._fail_for_good(None, lane.take_batch(header.id), FN, error, "")

    def _on_classes_for_cpu(self, batch: Piece, _: None, error: BaseException | None) -> None:
        if error is None:
            self._again([batch])
        else:
            self._fail_for_good(None, batch, FN, error, "")

    def _on_ran(self, lane: Lane, id: int, count: int, ran: Any, error: BaseException | None) -> None:
        lane.running -= 1
        if ran is not None:
            self._fruitless_losses = 0
            self._counters.add(FN, count, ran.seconds if lane.has_run else 0.0)  # the first may have loaded a model
            self._counters.start_clock()
            lane.has_run = True
        if id not in lane.batches:
            return
        if error is not None:
            self._fruitless_losses = 0
            self._failed(lane.rank, lane.take_batch(id), FN, error, None, is_batch=True)
        elif ran.out_of_memory is not None:
            batch = lane.take_batch(id)
            if batch.batch_size is None:
                self._window.ran_out_of_memory(len(batch))
            self._on_failure(lane.rank, batch, ran.out_of_memory)
        elif ran.missing_classes:
            add = partial(self._calls.add_classes, self._calls.cpu, ran.missing_classes)
            self._send_errand(None, add, partial(self._on_classes_for_cpu, lane.take_batch(id)))
        else:
            self._window.fitted()
            if ran.output is not None:
                self._on_output(lane.rank, lane.take_batch(id), ran.output)

    def _on_output(self, rank: int, batch: Piece, output: outputs.Output) -> None:
        self._window.result_bytes.add(outputs.nbytes_of(output), len(batch))
        printed = self._supervisor.outputs[rank]
        if printed.features_mark <= printed.shown and outputs.is_quick_to_split(output):
            with contextlib.suppress(Exception):  # the errand will meet it again, and report it
                values = outputs.rows_of(output, len(batch))
                self._settle(batch.indices, values, {})
                if not _WITHOUT_FINALIZERS.issuperset(map(type, batch.items)):
                    self.let_go(batch)
                return
        split = partial(_opening, "a result", outputs.rows_of, output, len(batch))
        self._send_errand(rank, split, partial(self._on_rows, rank, batch))

    def _on_rows(self, rank: int, batch: Piece, values: list[Any], error: BaseException | None) -> None:
        if error is None:
            self._settle(batch.indices, values, {})
        else:
            self._failed(rank, batch, FN, error, "", is_batch=True)

    def _on_finished(
        self, rank: int, batch: Piece, report: Finished, values: list[Any], error: BaseException | None
    ) -> None:
        if error is not None:
            self._failed(rank, batch, POSTPROCESS, error, "", is_batch=True)
            return
        self._window.result_bytes.add(report.results.nbytes, len(batch))
        indices = batch.indices
        if failed := {position for failure in report.failures for position in failure.positions}:
            indices = [index for position, index in enumerate(indices) if position not in failed]
            values = [value for position, value in enumerate(values) if position not in failed]
        self._settle(indices, values, {})
        for failure in report.failures:
            self._on_failure(rank, batch, failure)

    # Failures. Each comes behind the output of its `rank`, if it has one.

    def _on_failure(self, rank: int, piece: Piece, failure: Failure) -> None:
        def then(error: BaseException, why_not: BaseException | None) -> None:
            error = error if why_not is None else why_not
            self._failed(rank, piece.part(failure.positions), failure.stage, error, failure.traceback, is_batch=True)

        self._send_errand(rank, partial(_opening, "the exception", failure.error.open), then)

    def _failed(
        self,
        rank: int | None,
        piece: Piece,
        stage: str,
        error: BaseException,
        traceback: str | None,
        is_batch: bool = False,
    ) -> None:
        """All of `piece` has failed together: as one batch, or else on its way to becoming batches."""
        if self._is_final(error):
            self.let_go(piece)
            self.end(error)
        elif (again := self._retries.after(piece, stage, error, is_batch)) is None:
            self._fail_for_good(rank, piece, stage, error, traceback)
        else:
            self.retried += len(piece)
            self._again(again)

    def _fail_for_good(
        self, rank: int | None, piece: Piece, stage: str, error: BaseException, traceback: str | None
    ) -> None:
        def then(errors: dict[int, BaseException], why_not: BaseException | None) -> None:
            self._settle([], [], errors if why_not is None else dict.fromkeys(piece.indices, error))

        self._retries.forget(piece)
        self._send_errand(rank, partial(self._retries.named, piece, stage, error, traceback), then)

    def _settle(self, indices: Sequence[int], values: list[Any], errors: dict[int, BaseException]) -> None:
        self._unsettled -= len(indices) + len(errors)
        if self._retries.suspects and (warning := self._retries.passed(indices)):
            self.reports.put(warning)
        self.reports.put(Settled(indices, values, errors))


def _opening(what: str, open: Callable[..., Any], *args: Any) -> Any:
    try:
        return open(*args)
    except BaseException as error:
        raise TransferError(f"cannot unpickle {what} in the caller: {summarise_with_origin(error)}") from None
