"""A worker's end of each lane: it keeps the batches that are ready, and runs `fn` on the one that the caller names."""

import collections
import contextlib
import functools
import pickle
import time
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gpupool._errors import is_out_of_memory
from gpupool._features import map_batches as actions
from gpupool._features.map_batches import outputs
from gpupool._features.map_batches.cpu_stages import Batch, Preparation, StageRunner, Timed, failure
from gpupool._features.map_batches.messages import BatchHeader, Failure, Finished, Lost, Prepared, Ran, Report
from gpupool._features.map_batches.stages import FN, POSTPROCESS, PREPROCESS, CPUStages
from gpupool._features.map_batches.uploads import Uploads
from gpupool._ids import new_id
from gpupool._os import machine
from gpupool._protocol.messages import UPLOAD, News, Traced, cpu_lane
from gpupool._serialize.layout import LARGE
from gpupool._serialize.sealed import Sealed
from gpupool._worker.loop import Worker

if TYPE_CHECKING:
    from gpupool._features.map_batches.cpu_pool import Client, CPUWorkers


class _Lane:
    """One call's state in this worker. The methods that begin with `_on` run on its CPU pool's threads."""

    def __init__(self, id: int, worker: Worker, client: "Client | None") -> None:
        self._id = id
        self._worker = worker
        self._client = client
        self._uploads = Uploads(worker.transfers)
        self._batches: dict[int, Batch] = {}
        # Reports that need a task's payload.
        self._uncollected: collections.deque[Report] = collections.deque()

    def feed(self, piece: int, batch_size: int, described: bytes, items: Sealed | bytes) -> None:
        run = self._worker.runner.current
        assert self._client is not None and run is not None
        self._client.use(described, run.context)
        self._client.submit(actions.PREPARE, (items, batch_size), functools.partial(self._on_prepared, piece))

    def prepare_here(self, stages: CPUStages, piece: int, batch_size: int, items: Sealed | bytes) -> Prepared:
        runner = StageRunner(self._worker.interrupts.status_page, None)
        return self._keep(piece, runner.prepare(stages, items, batch_size))

    def _keep(self, piece: int, preparation: Preparation) -> Prepared:
        headers = []
        nbytes = 0
        for batch in preparation.batches:
            headers.append(BatchHeader(new_id(), batch.positions, batch.value.classes))
            self._batches[headers[-1].id] = batch
            nbytes += batch.value.nbytes + (batch.items.nbytes if batch.items else 0)
        seconds = preparation.timed.end - preparation.timed.start
        return Prepared(piece, preparation.done, headers, preparation.failures, nbytes, seconds)

    def run(self, function: Callable[[Any], Any], name: str, id: int) -> Ran:
        batch = self._batches.pop(id)
        began = time.perf_counter()
        try:
            output = self._call(function, name, batch)
        except Exception as error:
            if not is_out_of_memory(error):
                raise
            # Not raised, since the pool would take it for a full GPU and have this worker back off.
            out_of_memory = failure(list(range(len(batch.positions))), FN, error)
        else:
            seconds = time.perf_counter() - began
            return Ran(seconds, output) if batch.items is None else self._pass_on(id, batch.items, output, seconds)
        self._uploads.drop_ahead()
        self._worker.transfers.make_room()
        return Ran(time.perf_counter() - began, out_of_memory=out_of_memory)

    def _call(self, function: Callable[[Any], Any], name: str, batch: Batch) -> outputs.Output:
        worker = self._worker
        with worker.interrupts.held_off():
            arguments = [self._uploads.open(batch.value, self._next_batch())]
        worker.interrupts.start_clock(worker.runner.timer.lap(UPLOAD))
        output = outputs.take_apart(function(arguments.pop()), len(batch.positions), name)
        run = worker.runner.current
        assert run is not None
        if batch.items is None and worker.runner.ahead.may_report_early(run, has_large_result=False):
            worker.runner.ahead.wait()  # for the batch before, whose kernels' time stands for this one's
        else:
            worker.runner.ahead.synchronize()
        return output

    def _next_batch(self) -> Sealed | None:
        for run in self._worker.runner.upcoming():
            match run.action:
                case (actions.RUN, self._id, _, id) if id in self._batches:
                    return self._batches[id].value
        return None

    def _pass_on(self, id: int, items: Sealed, output: outputs.Output, seconds: float) -> Ran:
        assert self._client is not None
        if missing := outputs.classes_in(output) - self._client.classes:
            return Ran(seconds, missing_classes=missing)
        interrupts = self._worker.interrupts
        interrupts.stop_clock(time.perf_counter())
        with interrupts.held_off():
            self._client.submit(actions.POSTPROCESS, (items, output), functools.partial(self._on_finished, id))
        return Ran(seconds)

    def collect(self) -> list[Report]:
        return [self._uncollected.popleft() for _ in range(len(self._uncollected))]

    def close(self) -> None:
        if self._client is not None:
            self._client.close()
        self._uploads.close()
        self._batches.clear()

    def _on_prepared(self, piece: int, value: Any, error: BaseException | None, position: int | None) -> None:
        if error is not None:
            self._report(_lost(PREPROCESS, piece, error, position), is_small=False)
            return
        self._trace(value.timed, PREPROCESS)
        self._report(self._keep(piece, value), is_small=not value.failures)

    def _on_finished(self, id: int, value: Any, error: BaseException | None, position: int | None) -> None:
        if error is not None:
            self._report(_lost(POSTPROCESS, id, error, position), is_small=False)
            return
        results: Sealed
        failures: list[Failure]
        results, failures, timed = value
        self._trace(timed, POSTPROCESS)
        is_small = not failures and results.nbytes < LARGE
        self._report(Finished(id, results, failures, timed.end - timed.start), is_small)

    def _trace(self, timed: Timed, stage: str) -> None:
        if self._worker.transfers.device.timeline is not None:
            self._worker.outbox.put(Traced(0, [(cpu_lane(timed.rank, stage), timed.start, timed.end)], is_last=False))

    def _report(self, report: Report, is_small: bool) -> None:
        """A small one goes at once, even in the middle of a task. For any other, the caller is told to collect."""
        if not is_small:
            self._uncollected.append(report)
        outbox = self._worker.outbox
        outbox.put(News(self._id, pickle.dumps(report) if is_small else b""))
        with contextlib.suppress(OSError):  # the loop will find that the caller has gone
            outbox.flush()


def _lost(stage: str, id: int, error: BaseException, position: int | None) -> Lost:
    _, _, traceback = str(error.__cause__ or "").partition("\n")
    return Lost(stage, id, error, traceback, position)


class _Lanes:
    """All of one worker's lanes, and the CPU workers that they share."""

    def __init__(self, worker: Worker) -> None:
        self._worker = worker
        self._open: dict[int, _Lane] = {}
        self._cpu_workers: CPUWorkers | None = None

    def open(self, id: int, settings: tuple[int | None, list[str], float | None] | None) -> int:
        """`settings` are for `CPUWorkers.get`, if any are needed. Returns how many there are."""
        worker = self._worker
        if settings is None:
            self._open[id] = _Lane(id, worker, None)
            return 0
        from gpupool._features.map_batches import cpu_pool  # most workers never need the caller's core

        self._cpu_workers = self._cpu_workers or cpu_pool.CPUWorkers(worker.setup)
        pool = self._cpu_workers.get(*settings, is_in_use=bool(self._open))
        client = cpu_pool.Client(pool, worker.definitions.received, worker.transfers.inputs.borrower)
        self._open[id] = _Lane(id, worker, client)
        return len(pool.backend.setups)

    def close(self, id: int) -> None:
        if lane := self._open.pop(id, None):
            lane.close()

    def __getitem__(self, id: int) -> _Lane:
        return self._open[id]

    def close_all(self) -> None:
        if self._cpu_workers is not None:
            self._cpu_workers.close()


def install(worker: Worker) -> None:
    lanes = _Lanes(worker)
    stages = StageRunner(worker.interrupts.status_page, worker.transfers.allocate_result)

    def ours(step: Callable[..., Any]) -> Callable[..., Callable[..., Any]]:
        """An action that runs none of the user's code, and so is neither timed nor interrupted."""

        def call(details: tuple[Any, ...], *args: Any) -> Any:
            worker.interrupts.allowed = False
            worker.interrupts.stop_clock(time.perf_counter())
            return step(*details, *args)

        return lambda _, *details: functools.partial(call, details)

    def prepare(cpu_stages: Any) -> Callable[..., Preparation]:
        machine.keep_freed_memory()
        worker.transfers.let_caller_pin()
        return functools.partial(stages.prepare, cpu_stages)

    worker.runner.actions |= {
        actions.OPEN: ours(lanes.open),
        actions.FEED: ours(lambda id, *rest: lanes[id].feed(*rest)),
        actions.WARM_UP: ours(lambda id: None),
        actions.COLLECT: ours(lambda id: lanes[id].collect()),
        actions.CLOSE: ours(lanes.close),
        actions.PREPARE_HERE: lambda function, id, *rest: functools.partial(lanes[id].prepare_here, function, *rest),
        actions.RUN: lambda function, id, *rest: functools.partial(lanes[id].run, function, *rest),
        actions.PREPARE: prepare,
        actions.POSTPROCESS: lambda cpu_stages: functools.partial(stages.postprocess, cpu_stages),
    }
    worker.runner.ahead.actions_without_kernels.add(actions.FEED)
    worker.at_exit.append(lanes.close_all)
