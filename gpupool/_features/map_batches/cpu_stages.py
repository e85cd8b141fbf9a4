"""What a CPU worker does with a piece before `fn`, and with a batch after it. An item's error stays its own."""

import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpupool._errors import TransferError, summarise
from gpupool._features.map_batches import outputs, rows
from gpupool._features.map_batches.items import own_copy
from gpupool._features.map_batches.messages import Failure
from gpupool._features.map_batches.stages import MOST_BYTES, MOST_SECONDS, POSTPROCESS, PREPROCESS, CPUStages
from gpupool._protocol.status_page import StatusPage
from gpupool._serialize.collate import Allocate
from gpupool._serialize.sealed import Sealed, of_pickle, seal
from gpupool._serialize.to_device import DevicePlacement
from gpupool._worker import tracebacks
from gpupool._worker.interrupts import Interrupt
from gpupool._worker_info import current_worker


class Batch(NamedTuple):
    positions: list[int]
    value: Sealed
    # For `postprocess`, if there is one.
    items: Sealed | None


class Timed(NamedTuple):
    """When a CPU worker was at a task."""

    rank: int
    start: float
    end: float


class Preparation(NamedTuple):
    """See `Prepared`."""

    done: int
    batches: list[Batch]
    failures: list[Failure]
    timed: Timed


def failure(positions: list[int], stage: str, error: BaseException) -> Failure:
    """A request to stop the task is no item's failure, and is raised again."""
    if isinstance(error, Interrupt):
        raise error
    tracebacks.annotate(error)
    traceback = tracebacks.format_traceback(error)
    BaseException.with_traceback(error, None)
    try:
        sealed = seal(error, "the exception")
    except TransferError as reason:
        sealed = seal(TransferError(f"{stage} raised {summarise(error)}; {reason}"), "the exception")
    return Failure(positions, stage, sealed, traceback)


def _since(start: float) -> Timed:
    worker = current_worker()
    assert worker is not None
    return Timed(worker.rank, start, time.perf_counter())


class StageRunner:
    """Runs the stages in one worker. Each item has its own time limit, and the status page says which it is at."""

    def __init__(self, status_page: StatusPage, allocate: Allocate | None) -> None:
        self._status_page = status_page
        self._allocate = allocate

    def _each(self, items: list[Any]) -> Iterator[tuple[int, Any]]:
        page = self._status_page
        for position, item in enumerate(items):
            page.position = position + 1
            page.since = time.perf_counter()
            yield position, item

    def _begin_joint_step(self) -> None:
        self._status_page.position = 0
        self._status_page.since = time.perf_counter()

    def prepare(self, stages: CPUStages, sealed: Sealed | bytes, batch_size: int) -> Preparation:
        """Bytes are a pickle that needs nothing beside it."""
        start = time.perf_counter()
        self._begin_joint_step()
        items = (of_pickle(sealed) if isinstance(sealed, bytes) else sealed).open()
        done = len(items)
        made: list[rows.Row] = []
        failures: list[Failure] = []
        nbytes = 0
        stop_at = 0.0
        for position, item in self._each(items):
            if position == 1:  # the first may have loaded something
                stop_at = time.perf_counter() + MOST_SECONDS
            if position > 1 and not position % batch_size and (nbytes > MOST_BYTES or time.perf_counter() > stop_at):
                done = position
                break
            try:
                if stages.dataset is not None:
                    item = stages.dataset[item]
                    if stages.postprocess is not None:
                        item = items[position] = own_copy(item)
                row = item if stages.preprocess is None else stages.preprocess(item)
                made.append(rows.take_apart(position, row, stages))
                nbytes += made[-1].nbytes
            except BaseException as error:
                failures.append(failure([position], PREPROCESS, error))
        batches = self._make_batches(made, items, stages, batch_size, failures)
        return Preparation(done, batches, failures, _since(start))

    def _make_batches(
        self, made: list[rows.Row], items: list[Any], stages: CPUStages, batch_size: int, failures: list[Failure]
    ) -> list[Batch]:
        self._begin_joint_step()
        batches = []
        for members in rows.group(made, batch_size, stages.sorts):
            self._begin_joint_step()
            positions = [row.position for row in members]
            try:
                value = _seal_batch(rows.stack(members, stages, self._allocate), stages.to_device)
                own = None
                if stages.postprocess is not None:
                    own = seal([items[position] for position in positions], "an item")
            except BaseException as error:
                failures.append(failure(positions, "collate_fn" if stages.collate_fn else "stacking", error))
            else:
                batches.append(Batch(positions, value, own))
        return batches

    def postprocess(
        self, stages: CPUStages, items: Sealed, output: outputs.Output
    ) -> tuple[Sealed, list[Failure], Timed]:
        start = time.perf_counter()
        self._begin_joint_step()
        function: Callable[[Any, Any], Any] | None = stages.postprocess
        assert function is not None
        opened = items.open()
        results = outputs.rows_of(output, len(opened))
        failures = []
        for position, item in self._each(opened):
            try:
                results[position] = own_copy(function(item, results[position]))
            except BaseException as error:
                results[position] = None
                failures.append(failure([position], POSTPROCESS, error))
        self._begin_joint_step()
        return seal(results, "what postprocess returned"), failures, _since(start)


def _seal_batch(batch: Any, to_device: bool) -> Sealed:
    placement = DevicePlacement()
    if to_device:
        placement.add_arguments([batch])
    return seal(placement.around(batch), "a batch", placement.moving)
