"""The caller's end of a lane: one call's tasks in one worker process, and the work that lives there between them."""

from collections.abc import Callable
from concurrent.futures import CancelledError
from typing import Any, Protocol

from gpupool._code.caller.encoder import Call
from gpupool._features.map_batches import CLOSE, FEED, RUN
from gpupool._features.map_batches.pieces import Piece
from gpupool._ids import new_id
from gpupool._pool.dispatcher import Dispatcher
from gpupool._pool.task import Results, Task
from gpupool._serialize.encode import OutgoingPayload

# Gets a task's value and error.
Then = Callable[[Any, BaseException | None], None]


class _LaneTask(Task):
    __slots__ = ()
    is_worth_busy_waiting = False  # other work is always under way
    failure_may_wait = False  # a lost lane's work is sent again at once, but for the batch that is to blame

    def may_run_again(self) -> bool:
        return self.action is not None and self.action[0] in (FEED, RUN)


class Owner(Protocol):
    """What a lane tells of the things that happen to it. `Coordinator` is that."""

    cell: int

    def on_cancelled(self, reason: BaseException) -> None: ...

    def on_pool_closing(self) -> None: ...

    def on_lost(self, lane: "Lane", reason: BaseException) -> None: ...

    def on_left(self, lane: "Lane") -> None: ...

    def after_event(self) -> None: ...

    def let_go(self, value: object) -> None: ...


class Lane:
    """It is the core's `OpenStream`, so the worker is not retired under it. It belongs to the supervisor's thread."""

    can_give_way = True

    def __init__(self, owner: Owner, dispatcher: Dispatcher, rank: int, bare: Call) -> None:
        """`bare` is a call with no code."""
        self.id = new_id()
        self.rank = rank
        self.owner = owner
        self._dispatcher = dispatcher
        self._bare = bare
        self._tasks: dict[Task, Then] = {}
        self._is_registered = False
        self.is_over = False
        # A fresh task needs its worker replaced, so it is given no more pieces. And whether it has closed for that.
        self.is_leaving = False
        self._has_left = False
        self._blames: list[BaseException] = []
        # How many processes prepare its pieces. 0 until it has opened.
        self.preparers = 0
        # By id: pieces that are being prepared, and batches that are ready, running or in `postprocess`.
        self.pieces: dict[int, Piece] = {}
        self.batches: dict[int, Piece] = {}
        # The items in all those.
        self.load = 0
        # A heap of the batches that have yet to be sent to run: the index of each one's earliest item, and its id.
        self.ready: list[tuple[int, int]] = []
        self.running = 0
        self.has_run = False

    @property
    def cell(self) -> int:
        return self.owner.cell

    @cell.setter
    def cell(self, number: int) -> None:
        self.owner.cell = number

    def send(self, call: Call, action: tuple[Any, ...], then: Then, item: OutgoingPayload | None = None) -> Task:
        name, *details = action
        task = _LaneTask(call, [item or call.empty_item()], self, retries=0)
        task.action = name, self.id, *details
        task.rank = self.rank
        self._tasks[task] = then
        self._dispatcher.add_urgent(task)
        return task

    def take_piece(self, id: int) -> Piece:
        piece = self.pieces.pop(id)
        self.load -= len(piece)
        return piece

    def take_batch(self, id: int) -> Piece:
        batch = self.batches.pop(id)
        self.load -= len(batch)
        return batch

    def take_all(self) -> list[Piece]:
        unfinished = [*self.pieces.values(), *self.batches.values()]
        self.pieces = {}
        self.batches = {}
        self.ready = []
        return unfinished

    def close(self) -> None:
        """Withdraw what has not started, and have the worker drop the rest."""
        if not self.is_over:
            self.is_over = True
            self.withdraw_all()
            self.owner.let_go((self.take_all(), self._tasks))
            self._tasks = dict.fromkeys(self._tasks, lambda value, error: None)
            self._send_close()

    def leave(self) -> None:
        """Close, and tell the owner once the worker is free of it."""
        if not self.is_over:
            self._has_left = True
            self.close()

    def withdraw_all(self) -> None:
        for task in list(self._tasks):
            self._dispatcher.withdraw(task)

    def _send_close(self) -> None:
        if self._dispatcher.closing:  # a worker that ends closes what is left
            self._unregister()
        elif self._is_registered:
            self.send(self._bare, (CLOSE,), lambda value, error: self._unregister())
        elif self._has_left:  # and its worker has died since
            self._unregister()

    def _unregister(self) -> None:
        self._is_registered = False
        self._dispatcher.close_stream(self.rank, self)
        if self._has_left:
            self.owner.on_left(self)

    # What the core calls.

    def opened_on(self, rank: int) -> None:
        self._is_registered = True
        if self.is_over:
            self._send_close()

    def give_way(self) -> None:
        if not (self.is_over or self.is_leaving):
            self.is_leaving = True
            self.owner.after_event()

    def settle(self, task: Task, results: Results) -> None:
        ((value, error),) = results
        then = self._tasks.pop(task)
        if not self._blames or error is None or any(error is blame for blame in self._blames):
            then(value, error)
        self.owner.after_event()

    def withdrawn(self, task: Task) -> None:
        del self._tasks[task]
        if not self.is_over:
            self.owner.on_cancelled(CancelledError())
        elif task.action == (CLOSE, self.id):
            self._send_close()

    def retried(self) -> None:
        pass

    def stop(self, reason: BaseException) -> None:
        if isinstance(reason, CancelledError):
            self.owner.on_cancelled(reason)
        else:
            self.owner.on_pool_closing()

    def lose_worker(self, reason: BaseException) -> None:
        """It is called again for each task that the worker is blamed for, which then ends with this `reason`."""
        self._blames.append(reason)
        self._is_registered = False
        if not self.is_over:
            self.is_over = True
            self.owner.on_lost(self, reason)
