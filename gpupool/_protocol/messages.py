"""What a caller and a worker's core say to each other. A feature keeps the messages that only it needs."""

from typing import Any, NamedTuple

from gpupool._protocol import payloads
from gpupool._protocol.code import Binding, GlobalName, ModuleFact
from gpupool._protocol.payloads import BlockId, Payload, make
from gpupool._protocol.wire_format import Flat, message

# The kinds of segment that `share` makes.
READ_ONLY, WRITABLE = "read-only", "writable"
# What one call gave: a result and None, or an exception and the text of its traceback.
Outcome = tuple[Payload, str | None]
# A task's seconds of computing, the seconds that its worker was starved before it, and maybe its reserved GPU memory.
Usage = tuple[float, float, int | None]
# The rows that a worker has in a timeline.
LANES = "upload", "compute", "download"
UPLOAD, COMPUTE, DOWNLOAD = range(3)
# After those come its CPU workers', with a number for each of these.
CPU_STAGES = "preprocess", "postprocess"
# Where a progress bar cannot be drawn over, as in a file, it is written this seldom.
SECONDS_BETWEEN_BAR_LINES = 30.0


def cpu_lane(rank: int, stage: str) -> int:
    return len(LANES) + len(CPU_STAGES) * rank + CPU_STAGES.index(stage)


# Either way.


@message
class Attach(NamedTuple):
    """Map this segment. The channel carries the descriptor; -1 means that it could not."""

    id: int
    size: int
    fd: int
    # For data from `share`: READ_ONLY or WRITABLE.
    sharing: str
    is_common: bool = False


@message
class Forget(NamedTuple):
    """No later message will refer to this segment or definition."""

    id: int


@message
class Release(NamedTuple):
    """The block is its owner's again. It is not `reusable` if a fork, whose end cannot be seen, may be reading it."""

    block: BlockId
    reusable: bool


@message
class Clear(NamedTuple):
    """Free what a `per_worker` loader has loaded."""

    key: bytes


# To a worker.


@message
class Probe(NamedTuple):
    """Instead of working, say which GPUs can be seen under this environment."""

    environment: dict[str, str]


@message
class Setup(NamedTuple):
    """A worker's first message: who it is."""

    environment: dict[str, str]
    argv: list[str]
    rank: int
    world_size: int
    gpu_index: int | None
    threads: int | None
    max_pinned: int
    # The `__file__` of the caller's `__main__`.
    script: str | None
    preload: tuple[str, ...] = ()
    # Whether the caller runs under IPython, and so can show what a task displays.
    has_ipython: bool = False
    # On another machine than the caller's: the address and key of the server that has the caller's modules, and the
    # rank to ask it as.
    module_server: tuple[str, bytes, int] | None = None
    # There too: the name of the file by which it knows a folder for the caller's, and not just one of the same path.
    folder_mark: str | None = None
    # For each GPU that it should see, in order: its UUID, or "" if that is unknown.
    gpu_uuids: tuple[str, ...] = ()
    # Which of those its arguments go to. `gpu_index` is the caller's index for that one.
    own_gpu: int = 0
    # The cores that it keeps to, if any, and how many the pool's workers have between them, if that is known.
    cores: tuple[int, ...] = ()
    pool_cores: int = 0
    # It is started for a task that has `ranks`. `rank` and `world_size` are then the group's.
    is_in_group: bool = False
    # Of a segment that `is_common`, one part in this many counts against `max_pinned`.
    pinning_with: int = 1


@message
class Define(NamedTuple):
    """A definition: something that many tasks use, sent once. It is a class, globals, or a map's function."""

    id: int
    payload: Payload
    # The globals that its values are assigned to, in order.
    bindings: tuple[Binding, ...]
    # For a class: what both processes know it by.
    class_token: str | None
    # Whether a task's function comes first among its values, before those of the bindings.
    is_function: bool
    # Whether several tasks call that one function object, as a map's do.
    is_shared_by_tasks: bool
    # For an empty one, a *keepalive*: the global that the caller has let go of when this is forgotten.
    keepalive_of: GlobalName | None = None


class Label(NamedTuple):
    """What a worker is told of a task that has a `name` or a `log_dir`."""

    # Its `name` option, or else its function's name. In a map, with its item's index, or its chunk's first and last.
    name: str
    # One such name for each of the `Run`'s items.
    item_names: tuple[str, ...]
    # Whether the user gave the name.
    is_named: bool
    log_dir: str | None


@message
class Run(NamedTuple):
    """A task. It may start only once the worker has claimed `ticket`."""

    ticket: int
    context: bytes
    # The ids of the definitions that it needs, in the order to install them.
    definitions: tuple[int, ...]
    deleted_globals: tuple[GlobalName, ...]
    # Whether its code may look up globals by name, as `eval` does.
    looks_by_name: bool
    # The definition that holds the function. Then each item is a tuple of arguments. Without one, an item is a whole
    # call: a pickle of (function, args, kwargs), or in the other encodings (a pickle of the function, *args).
    function: int | None
    # Whether the task may write to its arguments where they lie: not if it may have to run again.
    in_place: bool
    # Whether its kernels may be queued behind those of another such task, whose fault would then cost it a rerun.
    may_launch_ahead: bool
    # It has been lost beside another task, so not even its result's download may overlap with the next.
    must_run_alone: bool
    module_facts: tuple[ModuleFact, ...]
    # What to do instead of only calling the function: a name in `Runner.actions`, and its details.
    action: tuple[Any, ...] | None
    label: Label | None
    items: list[Payload]

    def flatten(self) -> Flat:
        items = self.items
        return "Run", self[:-1], [payloads.flatten(items[0])] if len(items) == 1 else [*map(payloads.flatten, items)]

    @staticmethod
    def restore(flat: Flat) -> "Run":
        _, fields, items = flat
        items = [payloads.restore(items[0])] if len(items) == 1 else [*map(payloads.restore, items)]
        return make(Run, fields + (items,))  # noqa: RUF005 - unpacking would make a list first


@message
class Initialize(NamedTuple):
    """Run the initializer, if there is one, and answer with `Ready` or `StartFailed`."""

    run: Run | None


@message
class Trace(NamedTuple):
    """Start or stop sending `Traced`."""

    is_on: bool


@message
class Stop(NamedTuple):
    """Exit, without starting another task."""


# From a worker.


@message
class GPUCount(NamedTuple):
    """The answer to `Probe`."""

    gpus: int
    why_none: str


@message
class Ready(NamedTuple):
    """The worker has run the initializer, and can take tasks."""


@message
class StartFailed(NamedTuple):
    """The worker could not open its device, or its initializer raised. It exits."""

    summary: str
    traceback: str
    # Whether its GPU was out of memory, or in another's exclusive use.
    is_gpu_full: bool = False
    in_initializer: bool = False


@message
class Done(NamedTuple):
    """A task has ended, with an outcome for each item that it ran."""

    ticket: int
    seconds: float
    usage: Usage
    # The arguments' blocks that the worker has borrowed. A `Release` follows for each.
    borrowed: list[BlockId]
    # Its kernels may still be running, and its last result's bytes on their way from the GPU: see `gpu_counts`.
    is_computing: bool
    is_downloading: bool
    out_of_memory: bool
    outcomes: list[Outcome]

    def flatten(self) -> Flat:
        outcomes = []
        for payload, traceback in self.outcomes:
            outcomes.append((payloads.flatten(payload), traceback))
        return "Done", self[:-1], outcomes

    @staticmethod
    def restore(flat: Flat) -> "Done":
        _, fields, flat_outcomes = flat
        outcomes = []
        for payload, traceback in flat_outcomes:
            outcomes.append((payloads.restore(payload), traceback))
        return make(Done, fields + (outcomes,))  # noqa: RUF005


@message
class Failed(NamedTuple):
    """A rank's error, sent before it leaves its group and so makes the other ranks fail. `Done` follows."""

    ticket: int
    outcome: Outcome


@message
class Traced(NamedTuple):
    """Part of a timeline."""

    ticket: int
    # Lane, start and end, by the monotonic clock.
    spans: list[tuple[int, float, float]]
    is_last: bool


@message
class Printed(NamedTuple):
    """Whole lines that a task wrote to its stdout or stderr."""

    ticket: int
    is_error: bool
    text: str


@message
class Redrawn(NamedTuple):
    """The new text of a progress bar, or of any line that a task writes over. No text erases it."""

    ticket: int
    bar: int
    is_error: bool
    text: str


@message
class Displayed(NamedTuple):
    """A task's call of IPython's `publish_display_data`, or of its `clear_output`."""

    ticket: int
    clears: bool
    # The call's keyword arguments, as JSON.
    text: str


@message
class LogOpened(NamedTuple):
    """What a task with a `log_dir` writes from now on goes to this file."""

    ticket: int
    path: str


@message
class Warned(NamedTuple):
    """A warning that a task gave, for the caller's own filters to judge."""

    ticket: int
    # Pickled.
    category: bytes
    text: str
    file: str
    line: int
    module: str


@message
class Logged(NamedTuple):
    """A record that a task logged, for the caller's own handlers."""

    ticket: int
    record: dict[str, Any]
    # The logger's name, and the handler's type and file, wherever a handler of the worker's has had the record.
    handled: list[tuple[str, str, str]]


@message
class NewReports(NamedTuple):
    """There is something to read in the worker's `report_file`."""


@message
class Reported(NamedTuple):
    """The values of one call of `report`, pickled. It is read from that file, and travels only from a cluster."""

    ticket: int
    data: bytes


@message
class Notice(NamedTuple):
    """A warning of gpupool's own. The pool gives one for each key, however many workers send it."""

    ticket: int
    key: str
    text: str
    # With this, it is given only when a second notice comes with an equal value.
    if_repeated: object = None


@message
class News(NamedTuple):
    """Word from a feature, outside any task's result. Only that feature knows the key, or can read the data."""

    key: int
    data: bytes


@message
class ModelOnCPU(NamedTuple):
    """A GPU worker computes with a model of this class on the CPU. With None, it has since used its GPU."""

    name: str | None


@message
class ContextLost(NamedTuple):
    """The running task ruined the CUDA context. The worker exits."""

    summary: str
    traceback: str


# From a cluster, about a worker.


@message
class TakenBack(NamedTuple):
    """The late answer to a request to take tasks back: the tickets that the worker will never claim."""

    tickets: list[int]


@message
class NoRoom(NamedTuple):
    """The worker cannot start until the cluster has room for it."""

    text: str
