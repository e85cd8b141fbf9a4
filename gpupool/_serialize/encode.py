"""Turning a value into a payload: a pickle, and beside it the bytes of its tensors and arrays."""

import functools
import io
import types
from collections.abc import Callable, Container, Sequence
from typing import Any

import cloudpickle
import numpy as np
import torch

from gpupool._errors import TransferError, summarise
from gpupool._os.memory import Segment
from gpupool._protocol.messages import Payload
from gpupool._serialize import class_tokens, decode, exception_reducer, other_reducers, torch_reducers
from gpupool._serialize.layout import LARGE, Leaf, Sends, Span, holds_only_bytes, lay_out
from gpupool._shm import parallel_copy
from gpupool._shm.arena import Arena, Block

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_CachedFunction = type(functools.cache(len))

_WORTH_A_THREAD = 512 << 10

Moves = list[tuple[Span, Block]]


def is_plain(value: object) -> bool:
    """Whether `value` can go into a message as it is."""
    return type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value)))


class PickledValue(cloudpickle.Pickler):  # type: ignore[misc]
    """One value, pickled. Its tensors and arrays are only listed: their bytes have not been read."""

    def __init__(self, value: object, what: str, moving: Container[int] = ()) -> None:
        """`what` names the value in errors. `moving` holds the `id` of each tensor bound for the device."""
        self.leaves: list[Leaf] = []
        self.moving = moving
        self._last: object = value
        file = io.BytesIO()
        super().__init__(file, 5)
        try:
            self.dump(value)
        except (KeyboardInterrupt, MemoryError):
            raise
        except BaseException as error:
            raise TransferError(
                f"cannot pickle {what}, because of {_describe(self._last)} in it ({summarise(error)}). "
                "Create such an object in the process that uses it, or send plain data in its place."
            ) from error
        self.data = file.getvalue()

    def add_leaf(self, leaf: Leaf) -> int:
        self.leaves.append(leaf)
        return len(self.leaves) - 1

    def reducer_override(self, obj: Any) -> Any:
        self._last = obj
        kind = type(obj)
        if kind is types.FunctionType:
            if obj in _REBUILDERS:
                return NotImplemented
            if other_reducers.is_dispatcher(obj) and not self.has_name(obj):
                return other_reducers.dispatcher, (dict(obj.registry),)
            return self.reduce_function(obj)
        if issubclass(kind, torch.Tensor):
            return torch_reducers.reduce_tensor(obj, self.add_leaf, id(obj) in self.moving)
        if kind is np.ndarray or kind is np.memmap:
            if not holds_only_bytes(obj):
                return np.asarray(obj).__reduce__()
            return decode.array, (self.add_leaf(obj), obj.dtype, kind is np.memmap)
        if issubclass(kind, type):
            return self.reduce_class(obj)
        if issubclass(kind, np.ndarray) and kind.__reduce_ex__ is np.ndarray.__reduce_ex__:
            return obj.__reduce__()  # protocol 5 would keep a read-only array read-only
        if issubclass(kind, torch.nn.Module):
            return torch_reducers.reduce_module(obj)
        if issubclass(kind, BaseException):
            return exception_reducer.reduce_exception(obj)
        if kind is _CachedFunction and not self.has_name(obj):
            return other_reducers.cached_function, (obj.__wrapped__, obj.cache_parameters())
        if id(obj) in other_reducers.SINGLETONS:
            return other_reducers.reduce_singleton(obj)
        reducer = other_reducers.REDUCERS.get(kind)
        return reducer(obj) if reducer else self.reduce_other(obj)

    def reduce_function(self, function: types.FunctionType) -> Any:
        return super().reducer_override(function)

    def reduce_class(self, cls: type) -> Any:
        token = class_tokens.received.get(cls)
        return (decode.known_class, (token,)) if token else super().reducer_override(cls)

    def reduce_other(self, obj: Any) -> Any:
        return NotImplemented

    def has_name(self, obj: Any) -> bool:
        """Whether the other side can import `obj` by its name."""
        return obj.__module__ != "__main__" and "<locals>" not in obj.__qualname__


class Bare:
    """Stands for the draft of one plain tensor, which needs no pickle."""

    __slots__ = ("leaves", "moving")
    data = decode.BARE

    def __init__(self, tensor: torch.Tensor, on_device: bool) -> None:
        self.leaves: list[Leaf] = [tensor]
        self.moving = (id(tensor),) if on_device else ()


Pickled = PickledValue | Bare


def _describe(obj: object) -> str:
    kind = type(obj)
    return f"an object of type {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")


_REBUILDERS = frozenset({torch_reducers.dress, decode.tensor, decode.array, decode.known_class})


class OutgoingPayload:
    """A payload, and the blocks that it points into. They are reserved for as long as this lives."""

    __slots__ = ("blocks", "copying", "nbytes", "payload", "segments", "weight")

    def __init__(self, payload: Payload, nbytes: int, blocks: Sequence[Block] = (), spans: Sequence[Span] = ()) -> None:
        """`nbytes` were copied. `spans` travel as handles."""
        self.payload, self.nbytes, self.blocks = payload, nbytes, blocks
        # What the other side must have mapped, and the bytes that it will have to move.
        self.segments: Sequence[Segment] = ()
        self.weight = nbytes
        self.copying: parallel_copy.CopyJob | None = None
        if spans:
            self.segments = [*{*(block.segment for block in blocks), *(s.segment for s in spans if s.segment)}]
            self.weight += sum(span.nbytes for span in spans)
        elif blocks:
            self.segments = [*{block.segment for block in blocks}]


def pack_plain(value: Any) -> OutgoingPayload:
    nbytes = 0
    for one in value if type(value) is tuple else (value,):
        nbytes += len(one) if type(one) is bytes or type(one) is str else 8
    return OutgoingPayload((value, None, ()), nbytes)


def _read_each(spans: list[Span]) -> list[bytes]:
    return [span.read() for span in spans]


def _sort_out(moves: Moves) -> list[parallel_copy.Work]:
    """Make the copies that take torch or NumPy, and return the plain ones."""
    works = []
    for span, block in moves:
        if span.on_gpu or span.scattered is not None:
            span.write_to(block.address, block)
        else:
            works.append(parallel_copy.move(block.address, span.address, span.nbytes, (block, span.owner)))
    return works


def write_each(moves: Moves) -> None:
    parallel_copy.finish(_sort_out(moves))


def pack_later(draft: Pickled, arena: Arena, on_copied: Callable[[], object]) -> OutgoingPayload:
    """Leave long copies to other threads. The snapshot is whole once its `copying` is done."""
    works: list[parallel_copy.Work] = []
    packed = pack(draft, arena, write=lambda moves: works.extend(_sort_out(moves)))
    if packed.nbytes >= _WORTH_A_THREAD and works:
        packed.copying = parallel_copy.start(works, on_copied)
    elif works:
        parallel_copy.finish(works)
    return packed


def pack(
    draft: Pickled,
    arena: Arena,
    read: Callable[[list[Span]], list[bytes]] = _read_each,
    write: Callable[[Moves], None] = write_each,
    sends: Sends = Sends.ALL_HANDLES,
) -> OutgoingPayload:
    """Take the snapshot. A worker gives its own ways to `read` small spans and `write` large ones."""
    specs, spans = lay_out(draft.leaves, draft.moving, sends)
    size = 0 if isinstance(draft, Bare) else len(draft.data)
    if not spans:
        return OutgoingPayload((draft.data, specs, ()), size)
    if len(spans) == 1:
        only = spans[0]
        if only.handle is not None:
            return OutgoingPayload((draft.data, specs, ((only.handle, only.nbytes, only.on_device),)), size, (), spans)
        if only.nbytes < LARGE:
            return OutgoingPayload(
                (draft.data, specs, ((read(spans)[0], only.nbytes, only.on_device),)), size + only.nbytes
            )
        write([(only, block := arena.allocate(only.nbytes))])
        return OutgoingPayload(
            (draft.data, specs, ((block.id, only.nbytes, only.on_device),)), size + only.nbytes, [block]
        )
    copied = [span for span in spans if span.handle is None]
    large = [span for span in copied if span.nbytes >= LARGE]
    if len(large) > 1:
        arena.require(sum(span.nbytes for span in large))
    blocks = [arena.allocate(span.nbytes) for span in large]
    small, places = iter(read([span for span in copied if span.nbytes < LARGE])), iter(blocks)
    if large:
        write(list(zip(large, blocks, strict=True)))
    buffers = tuple(
        (span.handle or (next(places).id if span.nbytes >= LARGE else next(small)), span.nbytes, span.on_device)
        for span in spans
    )
    nbytes = size + sum(span.nbytes for span in copied)
    return OutgoingPayload((draft.data, specs, buffers), nbytes, blocks, [span for span in spans if span.handle])
