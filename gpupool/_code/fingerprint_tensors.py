"""The content of a tensor or array as plain facts and bytes, whatever its layout and device."""

import io
import zipfile
from typing import Any, NamedTuple

import numpy as np
import torch

from gpupool._serialize import layout, torch_reducers
from gpupool._shm import memmap, shared_ranges


class Described(NamedTuple):
    facts: tuple[Any, ...]
    data: Any = b""
    # In place of the value's type, where that does not matter or differs between versions of NumPy.
    kind: str = ""


def _bytes_of(leaf: layout.Leaf) -> Any:
    return np.ascontiguousarray(layout.elements(leaf)).reshape(-1).view(np.uint8) if 0 not in leaf.shape else b""


def describe_shared(value: object) -> Described | None:
    """Shared data by where it is, which is quick, and does not change when live memory is written to."""
    if isinstance(value, np.ndarray) or (
        isinstance(value, torch.Tensor) and torch_reducers.is_ordinary(value) and torch_reducers.is_strided(value)
    ):
        view = layout.elements(value)
        address = view.__array_interface__["data"][0]
        if found := shared_ranges.find(address, 0):
            return Described((found[0].id, found[1], str(value.dtype), view.shape, view.strides))
        if file := memmap.find(value, address, 0):
            return Described((*file, str(value.dtype), view.shape, view.strides))
    return None


def describe(value: object) -> Described | None:
    if isinstance(value, np.generic):
        return Described((np.asarray(value),), kind="scalar")
    if isinstance(value, np.dtype):
        return Described((str(value),), kind="dtype")
    if isinstance(value, np.memmap):
        return describe(np.asarray(value))
    if isinstance(value, np.ndarray):
        facts = str(value.dtype), value.shape, getattr(value, "__dict__", {})
        if not layout.holds_only_bytes(value):
            return Described((*facts, np.asarray(value).tolist()))
        if value.dtype.names:  # the padding between fields is no content
            return Described((*facts, [np.asarray(value)[name] for name in value.dtype.names]))
        return Described(facts, _bytes_of(np.asarray(value)))
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        return Described(torch_reducers.reduce_storage(value)[1])
    if isinstance(value, torch.nn.Module | torch.jit.ScriptFunction):
        return _describe_code(value)
    if not isinstance(value, torch.Tensor) or not torch_reducers.is_ordinary(value):
        return None
    with torch._C.DisableTorchFunctionSubclass():
        plain = value.detach()
        if not torch_reducers.is_strided(plain):
            return Described(tuple(torch_reducers.reduce_unstrided(plain)[:3]))
        grad = value.grad if value.is_leaf else None
        state: tuple[Any, ...] = (
            str(plain.dtype),
            tuple(plain.shape),
            plain.is_conj(),
            plain.is_neg(),
            grad,
            vars(value),
        )
        state += (value.requires_grad and value.is_leaf,)
        return Described(state, _bytes_of(plain.cpu()))


def _describe_code(value: Any) -> Described | None:
    """What refuses to pickle."""
    if isinstance(value, torch.jit.ScriptFunction | torch.jit.ScriptModule):
        # The archive has the constants and attributes too. Its id is random, and its debug files have line numbers.
        with zipfile.ZipFile(io.BytesIO(value.save_to_buffer(_extra_files={}))) as archive:
            names = [
                name for name in sorted(archive.namelist()) if "debug" not in name and "serialization_id" not in name
            ]
            return Described(([archive.read(name) for name in names],))
    return Described((vars(value),)) if torch.nn.utils.parametrize.is_parametrized(value) else None
