"""A worker's way from the payloads of many requests to one batch, and from its output to the payloads of answers.

Small tensors and arrays are joined or sliced as bytes, so that a column takes one copy to or from the device.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from gpupool._device.device import Device
from gpupool._features.batched import rows
from gpupool._features.batched.rows import OutgoingRow
from gpupool._protocol import payloads
from gpupool._protocol.payloads import InBlock, Payload
from gpupool._serialize import collate, decode
from gpupool._serialize.collate import ARRAY, NUMBER, OTHER, Form
from gpupool._serialize.layout import LARGE
from gpupool._shm.lending import Borrower, bytes_at


def stack(form: Form, requests: Sequence[list[Payload]], borrowers: Sequence[Borrower], gpu: Device | None) -> Any:
    """The batch, from the leaves of each request and its client's segments. Its tensors are on `gpu`, if given."""
    columns = zip(*requests, strict=True)
    return collate.assemble(form, lambda leaf_form: _stack_column(leaf_form, next(columns), borrowers, gpu))


def _stack_column(form: Form, column: Sequence[Payload], borrowers: Sequence[Borrower], gpu: Device | None) -> Any:
    kind, _, _ = form
    if kind in (OTHER, NUMBER):
        leaves = list(map(rows.load_leaf, column, borrowers))
    elif collate.row_bytes(form) < LARGE:
        return _stack_small(form, column, gpu)
    else:
        leaves = list(map(_view_in_block, column, borrowers))
    batch = collate.stack_column(form, leaves)
    if gpu is None or kind in (OTHER, ARRAY):
        return batch
    uploaded = torch.empty(batch.shape, dtype=batch.dtype, device=gpu.torch_device)
    gpu.upload(uploaded, batch.data_ptr(), batch.nbytes, batch)
    return uploaded


def _stack_small(form: Form, column: Sequence[Payload], gpu: Device | None) -> Any:
    kind, dtype, row_shape = form
    shape = len(column), *row_shape
    pieces = [payload.data for payload in column]
    if gpu is None or kind == ARRAY:
        return rows.from_bytes(form, shape, pieces)
    data = b"".join(pieces)
    batch = rows.tensor_for(data, dtype, shape, gpu.torch_device)
    gpu.upload(batch, data, len(data))
    return batch


def _view_in_block(payload: Payload, borrower: Borrower) -> Any:
    """A large row where it lies, to be copied once, into the batch. Its client keeps the block until it is answered."""
    (buffer,) = payload.buffers
    assert type(buffer) is InBlock
    segment_id, offset = buffer.block
    segment = borrower.segment(segment_id)
    if not 0 <= offset <= segment.size - buffer.nbytes:
        raise ValueError("a block lies outside its segment")
    return decode.load(payload, [bytes_at(segment.address + offset, buffer.nbytes, segment)])


def split(output: Any, answers: Sequence[OutgoingRow], device: Device, name: str) -> Form:
    """Add each row of the output of the function `name` to its answer. Returns the form that they all have."""

    def add_column(form: Form, column: Any) -> None:
        kind, _, _ = form
        if kind == OTHER:
            for answer, leaf in zip(answers, column, strict=True):
                answer.add_other(leaf, "the answer")
        elif collate.row_bytes(form) < LARGE:
            data = column.tobytes() if type(column) is np.ndarray else _read(column, device)
            _split_small(data, answers)
        else:
            for answer, leaf in zip(answers, collate.in_order(column), strict=True):
                answer.add_large(leaf)

    return collate.split(output, len(answers), name, add_column)


def _read(column: Any, device: Device) -> bytes:
    (data,) = device.read([collate.span_of(collate.in_order(column))])
    return data


def _split_small(data: bytes, answers: Sequence[OutgoingRow]) -> None:
    nbytes = len(data) // len(answers)
    start = 0
    for answer in answers:
        answer.leaves.append(payloads.plain(data[start : start + nbytes]))
        start += nbytes
