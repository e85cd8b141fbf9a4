"""A piece: some of a call's items, which travel and are preprocessed together. And the calls that carry pieces."""

import copy
import dataclasses
import pathlib
import pickle
import threading
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from gpupool._code.caller import importable
from gpupool._code.caller.encoder import Call, Encoder, MapEncoder, Origin
from gpupool._features.map_batches.stages import CPUStages
from gpupool._scheduler.model import DurationEstimate
from gpupool._serialize import class_tokens, encode
from gpupool._serialize.encode import OutgoingPayload
from gpupool._serialize.pickler import PickledValue
from gpupool._serialize.sealed import Sealed, seal_pickled, seal_plain

_PATH = type(pathlib.Path())
_NO_FUNCTION = pickle.dumps(None)


@dataclasses.dataclass(eq=False)
class Piece:
    """It keeps its items, since any part of it may have to be sent again."""

    indices: Sequence[int]
    items: list[Any]
    # After a failure: the most rows that a batch of it may have.
    batch_size: int | None = None
    # Until it is first sent.
    payload: OutgoingPayload | None = None

    def __len__(self) -> int:
        return len(self.items)

    def __lt__(self, other: "Piece") -> bool:
        return self.indices[0] < other.indices[0]

    def part(self, positions: Iterable[int]) -> "Piece":
        positions = list(positions)
        indices = list(map(self.indices.__getitem__, positions))
        return Piece(indices, list(map(self.items.__getitem__, positions)), self.batch_size)

    def split(self, size: int) -> list["Piece"]:
        return [self.part(range(start, min(start + size, len(self)))) for start in range(0, len(self), size)]


class _Paths:
    """Pickles as a list of paths, at a tenth of the cost."""

    def __init__(self, paths: list[Any]) -> None:
        self._texts = list(map(str, paths))

    def __reduce__(self) -> tuple[Any, ...]:
        return _as_paths, (self._texts,)


def _as_paths(texts: list[str]) -> list[pathlib.Path]:
    return list(map(pathlib.Path, texts))


def describe(call: Call) -> bytes:
    """For a worker to make its own call of: the name and the call, without what it has been sent already."""
    bare = copy.copy(call)
    del bare.classes, bare.definitions, bare.origin
    return pickle.dumps((call.origin.name, bare))


class Calls:
    """One `map_batches`' code, as it was at the call. The reader and the supervisor may both use it."""

    def __init__(self, encoder: Encoder, function: Callable[[Any], Any], stages: CPUStages) -> None:
        self._packer = encoder.packer
        self._is_passed_on = stages.need_workers
        self._lock = threading.RLock()
        self.gpu = MapEncoder(encoder.with_placement("all"), function, {})
        named = [importable.describe(one) for one in (stages.preprocess, stages.postprocess) if one is not None]
        name = " or ".join(named) or "the preparing of a batch"
        self.cpu = MapEncoder(encoder.with_placement(False), stages, {}, name)
        self.gpu.warn()
        self.cpu.warn()
        # For tasks that run no code of the user's.
        self.bare = Call(Origin("map_batches", DurationEstimate()))
        self._carrier: tuple[Call | None, Call, bytes] = None, self.bare, b""

    def carrier(self) -> tuple[Call, bytes]:
        """A call that brings a GPU worker the CPU stages' definitions without installing them, and their call."""
        call = self.cpu.call
        if self._carrier[0] is not call:
            carrier = Call(self.bare.origin)
            carrier.definitions = call.definitions
            self._carrier = call, carrier, describe(call)
        _, carrier, described = self._carrier
        return carrier, described

    def add_classes(self, encoder: MapEncoder, tokens: Iterable[str]) -> None:
        """One stage has made values of these classes, which the next must know."""
        with self._lock:
            encoder.pickle_part([class_tokens.find(token) for token in tokens], "a class")

    def seal(self, items: list[Any]) -> Sealed:
        if sealed := seal_plain(items):
            return sealed
        value = _Paths(items) if {_PATH}.issuperset(map(type, items)) else items
        with self._lock:
            return seal_pickled(self.cpu.pickle_part(value, "an item"))

    def pack(self, items: list[Any]) -> OutgoingPayload:
        """The payload of the task that takes these items to a worker."""
        sealed = self.seal(items)
        if not sealed.buffers:  # as is usual, and then its bytes are all there is to it
            return encode.pack_plain((_NO_FUNCTION, sealed.data) if self._is_passed_on else (sealed.data,))
        return self._packer.pack(PickledValue((None, (sealed,), {}) if self._is_passed_on else (sealed,), "an item"))
