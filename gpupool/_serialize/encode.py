"""Turning a value into a payload, in two steps.

    value --is_plain------------------------------pack_plain--> PLAIN
          --as_tensors----> TensorsValue --+
          --any other-----> PickledValue --+------pack--------> TENSORS or PICKLE

The first step only lists the value's tensors and arrays. The second copies their bytes.
"""

import types
from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any, Protocol

from gpupool._os.memory import Segment
from gpupool._protocol.payloads import PICKLE, PLAIN, TENSOR, TENSORS, Buffer, InBlock, Inline, Payload, make
from gpupool._serialize import small_tensor
from gpupool._serialize.layout import LARGE, ByReference, Span, lay_out
from gpupool._serialize.pickler import PickledValue
from gpupool._serialize.reducers.torch_reducers import is_simple
from gpupool._shm import parallel_copy
from gpupool._shm.arena import Arena, Block

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes})
_WORTH_A_THREAD = 512 << 10
_ONE_TENSOR = (TENSOR,)

# Large spans, each with the block that it is to be copied to.
BlockCopies = list[tuple[Span, Block]]
# Gives the bytes of small spans.
Read = Callable[[list[Span]], list[bytes]]


def is_plain(value: object) -> bool:
    """Whether `value` can go into a message as it is."""
    return type(value) in ATOMS or (type(value) is tuple and ATOMS.issuperset(map(type, value)))


class TensorsValue:
    """A value that needs no pickle: an ordinary tensor, or a tuple of such tensors and plain values.

    A NumPy array of numbers may stand in a tensor's place, though `as_tensors` leaves arrays to pickle.
    """

    __slots__ = ("data", "leaves", "moving")
    encoding = TENSORS

    def __init__(self, data: Any, tensors: list[Any], on_device: bool) -> None:
        self.data = data
        self.leaves = tensors
        # The `id` of each tensor that is bound for the device.
        self.moving: Container[int] = {*map(id, tensors)} if on_device else ()


def as_tensors(value: object, on_device: bool) -> TensorsValue | None:
    """None for a value that needs a pickle."""
    try:
        if type(value) is not tuple:
            return TensorsValue(TENSOR, [value], on_device) if is_simple(value) else None
        members: list[Any] = []
        tensors = []
        for member in value:
            if type(member) in ATOMS:
                members.append(member)
            elif is_simple(member):
                members.append(TENSOR)
                tensors.append(member)
            else:
                return None
    except RuntimeError:  # a tensor with no storage, which pickling will report
        return None
    if len(tensors) > 1 and len({*map(id, tensors)}) < len(tensors):
        return None  # only a pickle makes one object of a tensor that stands twice
    return TensorsValue(tuple(members), tensors, on_device)


Unpacked = TensorsValue | PickledValue


class OutgoingPayload:
    """A payload, and the blocks that it points into. They are reserved for as long as this lives."""

    __slots__ = ("blocks", "copying", "nbytes", "payload", "segments", "weight")

    def __init__(self, payload: Payload, nbytes: int, blocks: Sequence[Block] = (), spans: Sequence[Span] = ()) -> None:
        """`nbytes` were copied. `spans` travel by reference."""
        self.payload = payload
        self.nbytes = nbytes
        self.blocks = blocks
        # What the other side must have mapped.
        self.segments: Sequence[Segment] = ()
        # The bytes that it will have to move.
        self.weight = nbytes
        # From `pack_later`: the blocks are filled once this is done.
        self.copying: parallel_copy.CopyJob | None = None
        if blocks or spans:
            shared = [span.segment for span in spans if span.segment]
            self.segments = [*{*[block.segment for block in blocks], *shared}]
            self.weight += sum([span.nbytes for span in spans])


class Packer(Protocol):
    """Packs values into memory that a pool's workers can reach. Any thread may use it."""

    by_reference: ByReference

    def pack(self, value: Unpacked) -> OutgoingPayload: ...

    def pack_later(self, value: Unpacked, on_copied: Callable[[], None]) -> OutgoingPayload: ...


def _plain_size(value: Any) -> int:
    nbytes = 0
    for member in value if type(value) is tuple else (value,):
        nbytes += len(member) if type(member) is bytes or type(member) is str else 8
    return nbytes


def pack_plain(value: Any) -> OutgoingPayload:
    return OutgoingPayload(make(Payload, (PLAIN, value, (), ())), _plain_size(value))


def pack_small_argument(value: Any, on_device: bool) -> OutgoingPayload | None:
    """The tuple `(value,)`, if that is one small tensor. It saves a map's commonest item the general steps."""
    try:
        payload = small_tensor.pack(_ONE_TENSOR, value, on_device) if is_simple(value) else None
    except RuntimeError:  # a tensor with no storage, which pickling will report
        return None
    return None if payload is None else OutgoingPayload(payload, payload.buffers[0].nbytes)


def read_each(spans: list[Span]) -> list[bytes]:
    return [span.read() for span in spans]


def write_each(copies: BlockCopies) -> None:
    parallel_copy.finish(_write_all_but_flat(copies))


def _write_all_but_flat(copies: BlockCopies) -> list[parallel_copy.Work]:
    """Make the copies that take torch or NumPy. Returns those that any thread can make."""
    flat = []
    for span, block in copies:
        if span.on_gpu or span.scattered is not None:
            span.write_to(block.address, block)
        else:
            flat.append(parallel_copy.move(block.address, span.address, span.nbytes, (block, span.owner)))
    return flat


def pack(
    value: Unpacked,
    arena: Arena,
    read: Read = read_each,
    write: Callable[[BlockCopies], None] = write_each,
    by_reference: ByReference | None = ByReference.ALL,
    filled: Mapping[int, Block] = types.MappingProxyType({}),
    smallest_block: int = LARGE,
) -> OutgoingPayload:
    """Copy the value's bytes as they are now: small spans into the payload, and large ones into blocks of `arena`.

    A worker gives its device's own ways to `read` the former and `write` the latter.
    With `by_reference=None`, even shared data is copied. `filled` has, by address, blocks that spans lie in already.
    """
    nbytes = len(value.data) if value.encoding == PICKLE else _plain_size(value.data)
    if value.encoding == TENSORS and len(value.leaves) == 1:
        tensor: Any = value.leaves[0]
        if payload := small_tensor.pack(value.data, tensor, bool(value.moving)):
            return OutgoingPayload(payload, nbytes + payload.buffers[0].nbytes)
    specs, spans = lay_out(value.leaves, value.moving, by_reference)
    small: list[Span] = []
    large: list[Span] = []
    referenced: list[Span] = []
    for span in spans:
        if span.reference is not None:
            referenced.append(span)
        else:
            nbytes += span.nbytes
            (small if span.nbytes < smallest_block else large).append(span)
    if len(large) > 1:
        arena.require(sum(span.nbytes for span in large if span.address not in filled))
    blocks = [filled.get(span.address) or arena.allocate(span.nbytes) for span in large]
    buffers: dict[Span, Buffer] = {}
    if small:
        for span, data in zip(small, read(small), strict=True):
            buffers[span] = make(Inline, (span.nbytes, span.on_device, data))
    if large:
        copies = list(zip(large, blocks, strict=True))
        write([(span, block) for span, block in copies if span.address != block.address] if filled else copies)
        for span, block in copies:
            buffers[span] = make(InBlock, (span.nbytes, span.on_device, block.id))
    in_order = tuple([span.reference or buffers[span] for span in spans])
    return OutgoingPayload(make(Payload, (value.encoding, value.data, specs, in_order)), nbytes, blocks, referenced)


def pack_later(value: Unpacked, arena: Arena, on_copied: Callable[[], object]) -> OutgoingPayload:
    """As `pack`, but long copies are left to other threads. The payload is whole once its `copying` is done."""
    flat: list[parallel_copy.Work] = []
    packed = pack(value, arena, write=lambda copies: flat.extend(_write_all_but_flat(copies)))
    if flat and packed.nbytes >= _WORTH_A_THREAD:
        packed.copying = parallel_copy.start(flat, on_copied)
    elif flat:
        parallel_copy.finish(flat)
    return packed
