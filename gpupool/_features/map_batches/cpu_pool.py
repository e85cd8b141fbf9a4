"""In a GPU worker: its own pool of CPU workers, and passing the caller's code on to them without unpickling it."""

import dataclasses
import pickle
from collections.abc import Callable
from typing import Any

from gpupool._code.caller.encoder import Call, Origin
from gpupool._ids import new_id
from gpupool._launch import discovery
from gpupool._launch.backend import LocalBackend
from gpupool._launch.launcher import Launcher
from gpupool._options import Options
from gpupool._os import machine
from gpupool._os.memory import Segment, round_up
from gpupool._pool.pool import Pool
from gpupool._pool.supervisor import Hooks
from gpupool._pool.task import INTERRUPT_GRACE, AnyThreadReceiver, Results, Task
from gpupool._pool.worker_handle import WorkerHandle
from gpupool._protocol.messages import READ_ONLY, Define, Setup
from gpupool._protocol.payloads import Buffer, InBlock, InShared
from gpupool._scheduler.model import DurationEstimate
from gpupool._serialize import encode
from gpupool._serialize.encode import OutgoingPayload
from gpupool._serialize.pickler import PickledValue
from gpupool._shm.lending import Borrower

# For libraries that would start a thread for each core, and that `OMP_NUM_THREADS` does not reach.
_ONE_THREAD = {
    "NUMBA_NUM_THREADS": "1",
    "OPENCV_FOR_THREADS_NUM": "1",
    "RAYON_NUM_THREADS": "1",
    "TOKENIZERS_PARALLELISM": "false",
}


def default_size(setup: Setup) -> int:
    """A GPU worker's share of the cores, but for its own."""
    return max(1, (setup.threads or (setup.pool_cores or machine.cores()) // setup.world_size) - 1)


class _Backend(LocalBackend):
    """CPU workers beside the worker that has this `setup`."""

    def __init__(self, setup: Setup, options: Options, imports: list[str]) -> None:
        launcher = Launcher(setup.environment)
        environment = discovery.with_gpu_assigned(setup.environment, "") | _ONE_THREAD
        launcher.preload([*setup.preload, *imports], environment)
        super().__init__(launcher, "cpu", options)
        count = len(self.devices)
        self.setups = [
            setup._replace(environment=environment, rank=rank, world_size=count, gpu_index=None, threads=1)
            for rank in range(count)
        ]


class _InPlace(Hooks):
    def on_worker_start(self, worker: WorkerHandle) -> None:
        worker.reader.copies_out = False  # batches are uploaded from where they lie, however many wait


@dataclasses.dataclass(eq=False)
class _PassedOn:
    """One of the caller's definitions, with what a `WorkerHandle` needs of a `Definition`."""

    id: int
    message: Define
    outgoing: OutgoingPayload


def _pass_on(definition: Define, borrower: Borrower) -> _PassedOn:
    """Its blocks go into one segment that every CPU worker maps copy-on-write, so a dataset is held once."""
    payload = definition.payload
    size = sum(round_up(buffer.nbytes) for buffer in payload.buffers if type(buffer) is InBlock)
    segments = set()
    if size:
        machine.require_memory(size)
        own = Segment.create(size)
        own.sharing = READ_ONLY
        segments.add(own)
    buffers: list[Buffer] = []
    offset = 0
    for buffer in payload.buffers:
        if type(buffer) is InBlock:
            borrower.copy_out(buffer.block, buffer.nbytes, own.address + offset, own)
            buffer = InShared(buffer.nbytes, False, own.id, offset, is_writable=True, is_whole=False)
            offset += round_up(buffer.nbytes)
        elif type(buffer) is InShared:
            shared = borrower.segment(buffer.segment)
            segments.add(shared)
            buffer = buffer._replace(segment=shared.id)
        buffers.append(buffer)
    message = definition._replace(id=new_id(), payload=payload._replace(buffers=tuple(buffers)))
    outgoing = OutgoingPayload(message.payload, size)
    outgoing.segments = list(segments)
    return _PassedOn(message.id, message, outgoing)


class Client(AnyThreadReceiver):
    """One lane's use of the CPU workers. It is the `ResultReceiver` of all that lane's tasks."""

    cell = 0

    def __init__(self, pool: Pool, received: Callable[[int], Define], borrower: Borrower) -> None:
        """`received` and `borrower` have the definitions and segments that the caller has sent this worker."""
        self._pool = pool
        self._received = received
        self._borrower = borrower
        # By the caller's id.
        self._definitions: dict[int, _PassedOn] = {}
        self._described = b""
        self._call: Call | None = None
        # The tokens of the caller's classes that the call brings.
        self.classes: set[str] = set()
        self._handlers: dict[Task, Callable[[Any, BaseException | None, int | None], None]] = {}

    def use(self, described: bytes, context: bytes) -> None:
        """Later tasks belong to the call that `pieces.describe` gave these bytes for."""
        if described == self._described:
            return
        name, call = pickle.loads(described)
        for id in call.definition_ids:
            if id not in self._definitions:
                self._definitions[id] = _pass_on(self._received(id), self._borrower)
        call.id = new_id()
        call.origin = Origin(name, DurationEstimate())
        call.origin.context = context
        call.function = self._definitions[call.function].id
        call.definitions = tuple(self._definitions[id] for id in call.definition_ids)
        call.definition_ids = tuple(definition.id for definition in call.definitions)
        self.classes = {definition.message.class_token for definition in call.definitions}
        self._call = call
        self._described = described

    def submit(
        self, action: str, args: tuple[Any, ...], then: Callable[[Any, BaseException | None, int | None], None]
    ) -> None:
        """`then` gets a value, an error, and the position that the task was at, on one of the pool's threads."""
        assert self._call is not None
        item = (
            encode.pack_plain(args) if encode.is_plain(args) else self._pool.backend.pack(PickledValue(args, "a batch"))
        )
        task = Task(self._call, [item], self, retries=0)
        task.action = (action,)
        self._handlers[task] = then
        self._pool.post(task)

    def settle(self, task: Task, results: Results) -> None:
        ((value, error),) = results
        if then := self._handlers.pop(task, None):
            then(value, error, task.lost_at - 1 if task.lost_at else None)

    def withdrawn(self, task: Task) -> None:
        self._handlers.pop(task, None)

    def retried(self) -> None:
        pass

    def close(self) -> None:
        """Stop its tasks, and report no more of them."""
        self._handlers = {}
        self._pool.cancel(lambda receiver: receiver is self, INTERRUPT_GRACE)


class CPUWorkers:
    """Starts the pool when it is first needed, and keeps it for later calls."""

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._pool: Pool | None = None

    def get(self, count: int | None, imports: list[str], task_timeout: float | None, is_in_use: bool) -> Pool:
        """A pool of another size is replaced, unless another call is using it."""
        count = count or default_size(self._setup)
        pool = self._pool
        if pool is None or pool.supervisor.dispatcher.broken or (len(pool.backend.setups) != count and not is_in_use):
            self.close()
            options = Options(max_workers=count, task_timeout=task_timeout, to_device=False)
            pool = self._pool = Pool(options, lambda: _Backend(self._setup, options, imports), self)
            supervisor = pool.supervisor
            supervisor.mailbox.post(lambda: supervisor.add_hooks(_InPlace()))
        return pool

    def close(self) -> None:
        if self._pool is not None:
            self._pool.abort()
            self._pool = None
