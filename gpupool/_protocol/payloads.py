"""A payload: one value as it travels, be it a task's arguments, its result, or a definition.

The bytes of tensors and arrays are never in a pickle. They lie in buffers, and a spec says how each tensor or array
lies in its buffer. Views that overlap have one buffer between them.

    Payload(encoding, data, specs, buffers)
                              |       '--- Inline | InBlock | InShared | InFile
                              '--- Spec(buffer, offset, shape, strides, ...)
"""

from typing import Any, NamedTuple

# The encodings, by what `data` is.
PLAIN = 0  # The value itself: a number, a string, bytes or None, or a tuple of those.
TENSORS = 1  # The value with TENSOR in the place of each tensor: that alone, or a tuple of it and plain values.
PICKLE = 2  # A pickle of the value, which refers to each tensor and array by the index of its spec.

# It may also stand for a NumPy array of numbers: the spec's dtype tells which.
# No plain value holds it, there is only one, and it pickles as one byte. An `Ellipsis` would take microseconds.
TENSOR = ()

# A block of shared memory: its segment's id, and its offset there.
BlockId = tuple[int, int]


class Spec(NamedTuple):
    """How one tensor or array lies in its buffer. Offset and strides count a tensor's elements, or an array's bytes."""

    buffer: int
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    # A tensor's by its name, such as "float32". An array's by its code, such as "<f4".
    dtype: str = ""
    is_conj: bool = False
    is_neg: bool = False


# The kinds of buffer, by where its bytes are. With `on_device`, a worker puts them on its device.


class Inline(NamedTuple):
    """In the message itself, which is quickest for a few."""

    nbytes: int
    on_device: bool
    data: bytes


class InBlock(NamedTuple):
    """In a block of shared memory that the sender has filled, and lends."""

    nbytes: int
    on_device: bool
    block: BlockId


class InShared(NamedTuple):
    """In the memory that `share` made. Nothing was copied."""

    nbytes: int
    on_device: bool
    segment: int
    offset: int
    is_writable: bool
    # Whether it is read-only and all of a tensor as it was shared, which a worker may then keep on its device.
    is_whole: bool


class InFile(NamedTuple):
    """In the file of a read-only `numpy.memmap`. Nothing was copied."""

    nbytes: int
    on_device: bool
    path: str
    # Its device and inode, to tell it from another file at that path.
    identity: tuple[int, int]
    offset: int


Buffer = Inline | InBlock | InShared | InFile


class Payload(NamedTuple):
    encoding: int
    data: Any
    specs: tuple[Spec, ...] = ()
    buffers: tuple[Buffer, ...] = ()


# Makes a named tuple from all its fields, at a third of the cost of calling its class.
make = tuple.__new__

_KINDS = Inline, InBlock, InShared, InFile
_KIND_NUMBERS = {kind: number for number, kind in enumerate(_KINDS)}
_NO_TENSORS = (), ()


def plain(value: object) -> Payload:
    return make(Payload, (PLAIN, value, (), ()))


def flatten(payload: Payload) -> tuple[Any, ...]:
    """As plain tuples, for a message that is sent for every task. A slice of a named tuple is a plain one."""
    encoding, data, specs, buffers = payload
    if not specs:
        return encoding, data
    if len(specs) == 1:  # as is usual, and then it has one buffer
        return encoding, data, specs[0][:], _KIND_NUMBERS[type(buffers[0])], buffers[0][:]
    numbered = [(_KIND_NUMBERS[type(buffer)], buffer[:]) for buffer in buffers]
    return encoding, data, [spec[:] for spec in specs], numbered


def restore(flat: tuple[Any, ...]) -> Payload:
    if len(flat) == 2:
        return make(Payload, flat + _NO_TENSORS)
    if len(flat) == 5:
        encoding, data, spec, number, buffer = flat
        return make(Payload, (encoding, data, (make(Spec, spec),), (make(_KINDS[number], buffer),)))
    encoding, data, flat_specs, numbered = flat
    specs = tuple([make(Spec, spec) for spec in flat_specs])
    buffers = tuple([make(_KINDS[number], buffer) for number, buffer in numbered])
    return make(Payload, (encoding, data, specs, buffers))
