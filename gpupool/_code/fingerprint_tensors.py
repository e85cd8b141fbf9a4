"""The content of a tensor or array as plain facts and bytes, whatever its layout and device."""

import io
import zipfile
from typing import Any, NamedTuple

import numpy as np
import torch

from gpupool._internals import of_torch
from gpupool._serialize import layout
from gpupool._serialize.reducers import torch_reducers
from gpupool._shm import memmap, shared_ranges


class Described(NamedTuple):
    """What a digester hashes for one value: `facts` as it would any tuple, and `data` as raw bytes."""

    facts: tuple[Any, ...]
    data: Any = b""
    # In place of the value's type, where that does not matter or differs between versions of NumPy.
    kind: str = ""


def _bytes_of(leaf: layout.Leaf) -> Any:
    if 0 in leaf.shape:
        return b""
    return np.ascontiguousarray(layout.elements(leaf)).reshape(-1).view(np.uint8)


def describe_shared(value: object) -> Described | None:
    """Shared or memory-mapped data by where it is, which is quick, and which writes to it do not change."""
    if not isinstance(value, np.ndarray | torch.Tensor):
        return None
    if isinstance(value, torch.Tensor) and not (torch_reducers.is_ordinary(value) and torch_reducers.is_strided(value)):
        return None
    view = layout.elements(value)
    address, _ = view.__array_interface__["data"]
    if found := shared_ranges.find(address, 0):
        segment, offset = found
        return Described((segment.id, offset, str(value.dtype), view.shape, view.strides))
    if file := memmap.find(value, address, 0):
        return Described((*file, str(value.dtype), view.shape, view.strides))
    return None


def describe(value: object) -> Described | None:
    """A value of NumPy's or torch's by its content. None for any other, which then counts by its pickled state."""
    if isinstance(value, np.generic):
        return Described((np.asarray(value),), kind="scalar")
    if isinstance(value, np.dtype):
        return Described((str(value),), kind="dtype")
    if isinstance(value, np.memmap):
        return describe(np.asarray(value))
    if isinstance(value, np.ndarray):
        return _describe_array(value)
    if isinstance(value, torch.UntypedStorage | torch.TypedStorage):
        _, arguments = torch_reducers.reduce_storage(value)
        return Described(arguments)
    if isinstance(value, torch.nn.Module | torch.jit.ScriptFunction):
        return _describe_code(value)
    if isinstance(value, torch.Tensor) and torch_reducers.is_ordinary(value):
        return _describe_tensor(value)
    return None


def _describe_array(value: "np.ndarray[Any, Any]") -> Described:
    facts = str(value.dtype), value.shape, getattr(value, "__dict__", {})
    plain = np.asarray(value)
    if not layout.holds_only_bytes(value):
        return Described((*facts, plain.tolist()))
    if value.dtype.names:  # the padding between fields is no content
        return Described((*facts, [plain[name] for name in value.dtype.names]))
    return Described(facts, _bytes_of(plain))


def _describe_tensor(value: torch.Tensor) -> Described:
    with of_torch.ignoring_subclasses():
        plain = value.detach()
        if not torch_reducers.is_strided(plain):
            return Described(tuple(torch_reducers.reduce_unstrided(plain)[:3]))
        grad = value.grad if value.is_leaf else None
        is_trainable = value.requires_grad and value.is_leaf
        facts = str(plain.dtype), tuple(plain.shape), plain.is_conj(), plain.is_neg(), grad, vars(value), is_trainable
        hooks = [*(value._backward_hooks or {}).values()] if value.is_leaf else []
        return Described((*facts, hooks), _bytes_of(plain.cpu()))


def _describe_code(value: Any) -> Described | None:
    """TorchScript and parametrized modules, which refuse to be pickled."""
    if isinstance(value, torch.jit.ScriptFunction | torch.jit.ScriptModule):
        # The archive has the constants and attributes too. Its id is random, and its debug files have line numbers.
        with zipfile.ZipFile(io.BytesIO(value.save_to_buffer(_extra_files={}))) as archive:
            names = [
                name for name in sorted(archive.namelist()) if "debug" not in name and "serialization_id" not in name
            ]
            return Described(([archive.read(name) for name in names],))
    return Described((vars(value),)) if torch.nn.utils.parametrize.is_parametrized(value) else None
