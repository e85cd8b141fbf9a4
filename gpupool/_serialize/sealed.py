"""A value that has been pickled and goes inside another, so that a process can pass it on without unpickling it."""

import pickle
from collections.abc import Container
from typing import Any, NamedTuple

import torch

from gpupool._protocol.payloads import PICKLE, Inline, Payload, Spec, make
from gpupool._serialize import class_tokens, decode
from gpupool._serialize.decode import CPU, Memory
from gpupool._serialize.encode import ATOMS
from gpupool._serialize.layout import LARGE, lay_out
from gpupool._serialize.pickler import PickledValue
from gpupool._shm.lending import Bytes, bytes_at

_ANY_BUFFER = Inline(0, False, b"")


class Sealed(NamedTuple):
    """Its large buffers are arrays over the value's own memory, which must not change until they have been packed."""

    data: bytes
    # The fields of each `Spec`.
    specs: list[tuple[Any, ...]]
    buffers: list[bytes | Bytes]
    on_device: list[bool]
    # The tokens of the caller's classes that whoever opens it must have.
    classes: frozenset[str]

    @property
    def nbytes(self) -> int:
        return len(self.data) + sum(map(len, self.buffers))

    def open(self, device: torch.device = CPU, uploaded: dict[int, Memory] | None = None) -> Any:
        """`uploaded` has, by index, the buffers that are on `device` already."""
        memory = [
            _on_host(buffer) if not uploaded or index not in uploaded else uploaded[index]
            for index, buffer in enumerate(self.buffers)
        ]
        specs = tuple([make(Spec, spec) for spec in self.specs])
        return decode.load(Payload(PICKLE, self.data, specs, (_ANY_BUFFER,) * len(memory)), memory, device)


def _on_host(buffer: bytes | Bytes) -> Memory:
    if isinstance(buffer, bytes):
        return decode.own_copy(buffer)
    return bytes_at(buffer.ctypes.data, buffer.nbytes, buffer)  # writable, even if it shows shared data


class _NotingClasses(PickledValue):
    """A pickle that notes which of the caller's classes it refers to."""

    def __init__(self, value: object, what: str, moving: Container[int]) -> None:
        self.tokens: set[str] = set()
        super().__init__(value, what, moving)

    def reduce_class(self, cls: type) -> Any:
        if token := class_tokens.received.get(cls):
            self.tokens.add(token)
        return super().reduce_class(cls)


def seal_pickled(pickled: PickledValue, classes: frozenset[str] = frozenset()) -> Sealed:
    specs, spans = lay_out(pickled.leaves, pickled.moving, by_reference=None)
    buffers = [span.read() if span.nbytes < LARGE else span.on_host() for span in spans]
    return Sealed(pickled.data, [spec[:] for spec in specs], buffers, [span.on_device for span in spans], classes)


def of_pickle(data: bytes) -> Sealed:
    return Sealed(data, [], [], [], frozenset())


def seal_plain(values: list[Any]) -> Sealed | None:
    """The quick way, for a list of numbers, strings and bytes. None for any other."""
    if ATOMS.issuperset(map(type, values)):
        return of_pickle(pickle.dumps(values, 5))
    return None


def seal(value: object, what: str, moving: Container[int] = ()) -> Sealed:
    """In a worker. `what` names the value in errors, and `moving` has the `id` of each tensor bound for the device."""
    if type(value) is list and (plain := seal_plain(value)):
        return plain
    pickled = _NotingClasses(value, what, moving)
    return seal_pickled(pickled, frozenset(pickled.tokens))
