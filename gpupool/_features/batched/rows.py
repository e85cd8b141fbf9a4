"""How one row travels between a client and a worker: as its form, and an ordinary payload for each leaf.

A small tensor or array is encoded as a plain value, its bytes, since the form has its dtype and shape already. A spec
and a buffer for each would double a worker's time for a call.

Unlike a task's, these payloads never refer to shared data or to files, since the two processes may have neither in
common. Their blocks are copied out, and not borrowed.
"""

import ctypes
import sys
from typing import Any

import cloudpickle
import numpy as np
import torch

from gpupool._errors import RemoteTraceback, TransferError, summarise_with_origin
from gpupool._features.batched.messages import Answer, Request
from gpupool._protocol import payloads
from gpupool._protocol.payloads import PLAIN, TENSOR, Buffer, InBlock, Inline, Payload, make
from gpupool._serialize import class_tokens, collate, decode, encode
from gpupool._serialize.collate import ARRAY, NUMBER, OTHER, Form
from gpupool._serialize.layout import DTYPES, LARGE, lay_out
from gpupool._serialize.pickler import PickledValue
from gpupool._shm.arena import Arena, Block
from gpupool._shm.lending import Borrower

MOST_BYTES = 1 << 30


class _PickledLeaf(PickledValue):
    """The other side may be any process, so a script's class goes by token, by name and by value at once."""

    def reduce_class(self, cls: type) -> Any:
        is_from_script = cls.__module__ in ("__main__", "__mp_main__") or cls in class_tokens.received
        is_local = "<" in cls.__qualname__
        if is_from_script or is_local:
            return _find_class, (class_tokens.token_of(cls), cls.__qualname__, cloudpickle.dumps(cls))
        return super().reduce_class(cls)


def _find_class(token: str, qualname: str, definition: bytes) -> Any:
    found = class_tokens.lookup(token) or getattr(sys.modules["__main__"], qualname, None)
    return found if isinstance(found, type) else cloudpickle.loads(definition)


def _too_large(nbytes: int, what: str) -> ValueError:
    return ValueError(
        f"{what} has {nbytes:,} bytes, and the most for one call of a batched function is "
        f"{MOST_BYTES:,} (1 GiB). Use submit for a value of this size."
    )


class OutgoingRow:
    """The payloads of one request or answer, as they are made. It must live until the other side has read `blocks`."""

    __slots__ = ("_arena", "_request_bytes", "blocks", "leaves")

    def __init__(self, arena: Arena) -> None:
        self.leaves: list[Payload] = []
        self.blocks: list[Block] = []
        self._arena = arena
        self._request_bytes = 0

    def pack_request(self, id: int, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Request:
        """Copy a call's arguments as they are now. Raises `ValueError` if they are too large."""
        row = (args, kwargs) if kwargs else args
        form = collate.take_apart(row, self._add_to_request)
        return make(Request, (id, form, bool(kwargs), self.leaves, False))

    def _add_to_request(self, form: Form, leaf: Any) -> None:
        kind, _, _ = form
        if kind == NUMBER:
            self.leaves.append(payloads.plain(leaf))
            return
        self._request_bytes += self.add_other(leaf, "the request") if kind == OTHER else leaf.nbytes
        if self._request_bytes > MOST_BYTES:  # before a tensor or array is copied
            raise _too_large(self._request_bytes, "the request")
        if kind == OTHER:
            return
        if leaf.nbytes >= LARGE:
            self.add_large(collate.in_order(leaf))
        elif type(leaf) is np.ndarray:
            self.leaves.append(payloads.plain(leaf.tobytes()))
        else:
            self.leaves.append(payloads.plain(collate.span_of(collate.in_order(leaf)).read()))

    def add_large(self, leaf: Any) -> None:
        """A tensor or array that has been through `collate.in_order`. Only its values travel."""
        self._pack(encode.TensorsValue(TENSOR, [leaf], on_device=False))

    def add_other(self, value: object, what: str) -> int:
        """Any value, which `what` names in errors. Returns its size."""
        if encode.is_plain(value):
            packed = encode.pack_plain(value)
            self.leaves.append(packed.payload)
            return packed.nbytes
        pickled = _PickledLeaf(value, what)
        _, spans = lay_out(pickled.leaves, by_reference=None)
        nbytes = sum([span.nbytes for span in spans])
        if nbytes > MOST_BYTES:
            raise _too_large(nbytes, what)
        return self._pack(pickled)

    def _pack(self, value: encode.Unpacked) -> int:
        if not value.leaves:
            self.leaves.append(make(Payload, (value.encoding, value.data, (), ())))
            return len(value.data)
        packed = encode.pack(value, self._arena, by_reference=None)
        self.leaves.append(packed.payload)
        self.blocks += packed.blocks
        return packed.nbytes


def load_leaf(payload: Payload, borrower: Borrower) -> Any:
    """A copy on the CPU. `borrower` has mapped the sender's segments."""
    if payload.encoding == PLAIN:
        return payload.data
    return decode.load(payload, [_copy_of(buffer, borrower) for buffer in payload.buffers])


def _copy_of(buffer: Buffer, borrower: Borrower) -> decode.Memory:
    if type(buffer) is Inline:
        return decode.own_copy(buffer.data)
    assert type(buffer) is InBlock
    storage = decode.own_memory(buffer.nbytes)
    borrower.copy_out(buffer.block, buffer.nbytes, storage.data_ptr(), storage)
    return storage


def from_bytes(form: Form, shape: tuple[int, ...], pieces: list[bytes]) -> Any:
    """A tensor or array of the form's dtype, on the CPU, with a copy of `pieces`, one after another."""
    kind, dtype, _ = form
    if kind == ARRAY:
        return np.frombuffer(bytearray().join(pieces), dtype).reshape(shape)
    data = b"".join(pieces)
    tensor = tensor_for(data, dtype, shape, decode.CPU)
    ctypes.memmove(tensor.data_ptr(), data, len(data))
    return tensor


def tensor_for(data: bytes, dtype: str, shape: tuple[int, ...], device: torch.device) -> torch.Tensor:
    """A tensor that has yet to be filled with `data`, which the peer may have made any size."""
    tensor = torch.empty(shape, dtype=DTYPES[dtype], device=device)
    if tensor.nbytes != len(data):
        raise ValueError("a row is not of the size that its form says")
    return tensor


def load_answer(answer: Answer, borrower: Borrower, where: str) -> tuple[Any, BaseException | None]:
    """A call's value, or its error. `where` names the worker."""
    leaves = iter(answer.leaves)

    def next_leaf(form: Form) -> Any:
        kind, _, shape = form
        payload = next(leaves)
        if kind != OTHER and payload.encoding == PLAIN:
            leaf = from_bytes(form, shape, [payload.data])
        else:
            leaf = load_leaf(payload, borrower)
        return leaf[()] if kind == ARRAY and not shape else leaf  # a scalar, as a row of a flat array is

    try:
        value = collate.assemble(answer.form, next_leaf)
    except Exception as error:
        return None, TransferError(f"cannot unpickle the answer from {where}: {summarise_with_origin(error)}")
    if answer.traceback is None:
        return value, None
    object.__setattr__(value, "__cause__", RemoteTraceback(f"in {where}:\n{answer.traceback.rstrip()}"))
    return None, value
