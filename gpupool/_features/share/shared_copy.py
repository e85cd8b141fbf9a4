"""`share`: the same kind of object, with its tensors and arrays held once in shared memory."""

import copy
import gc
import types
from typing import Any, TypeVar

import numpy as np
import torch

from gpupool._code import fingerprint_tensors
from gpupool._os import machine
from gpupool._os.memory import Segment, round_up
from gpupool._protocol.messages import READ_ONLY, WRITABLE
from gpupool._serialize import decode, torch_reducers
from gpupool._serialize.encode import ATOMS
from gpupool._serialize.layout import Leaf, holds_only_bytes, lay_out
from gpupool._shm import memmap
from gpupool._shm.shared_ranges import ALIGNMENT, SharedMapping

_T = TypeVar("_T")
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


def _data_in(value: object) -> list[Any]:
    """The tensors, arrays and scripted modules that a deep copy of `value` would copy, in the order of their places."""
    found, seen, pending = [], set(), [value]
    while pending:
        obj = pending.pop()
        if type(obj) in ATOMS or isinstance(obj, _CODE) or id(obj) in seen:
            continue
        seen.add(id(obj))
        if isinstance(obj, torch.Tensor | np.ndarray | torch.jit.ScriptModule):
            found.append(obj)
        else:
            pending += gc.get_referents(obj)
    return found


def _can_share(obj: object) -> bool:
    if isinstance(obj, torch.Tensor):
        return torch_reducers.is_ordinary(obj) and torch_reducers.is_strided(obj)
    return type(obj) in (np.ndarray, np.memmap) and holds_only_bytes(obj)


def _is_on_file(obj: object) -> bool:
    return isinstance(obj, np.ndarray) and memmap.find(obj, 0, 0) is not None


def _is_in_shared_memory(obj: Any) -> bool:
    if isinstance(obj, torch.jit.ScriptModule):
        return all(map(_is_in_shared_memory, torch_reducers.weights_of(obj).values()))
    return _can_share(obj) and (0 in obj.shape or fingerprint_tensors.describe_shared(obj) is not None)


def _copy_in(leaves: list[Leaf], kind: str) -> list[Leaf]:
    specs, spans = lay_out(leaves, by_reference=None)
    offsets, size = [], 0
    for span in spans:
        offsets.append(size)
        size += round_up(span.nbytes, ALIGNMENT)
    machine.require_memory(size)
    segment = Segment.create(round_up(size + 1))
    segment.sharing = kind
    for span, offset in zip(spans, offsets, strict=True):
        segment.value_ranges.add((offset, span.nbytes))
        span.write_to(segment.address + offset, segment)
    window = SharedMapping(segment)
    memory: list[decode.Memory] = [window.bytes(at, span.nbytes) for at, span in zip(offsets, spans, strict=True)]
    return [
        decode.shared_tensor(decode.tensor_from(spec, memory))
        if isinstance(leaf, torch.Tensor)
        else decode.array_from(spec, memory, leaf.dtype, writable=kind == WRITABLE)
        for leaf, spec in zip(leaves, specs, strict=True)
    ]


def share(obj: _T, writable: bool) -> _T:
    data = _data_in(obj)
    # By `id`, what stands for each thing in the copy. Arrays on read-only files are held once already.
    memo: dict[int, Any] = {id(one): one for one in data if not writable and _is_on_file(one)}
    data = [one for one in data if id(one) not in memo]
    scripted = [one for one in data if isinstance(one, torch.jit.ScriptModule)]
    data += [tensor for module in scripted for tensor in torch_reducers.weights_of(module).values()]
    leaves = list({id(one): one for one in data if _can_share(one)}.values())
    if not leaves and not memo:
        raise TypeError(
            f"there is nothing to share in this {type(obj).__name__}: share takes dense tensors, NumPy arrays "
            "of numbers, modules, and containers of them"
        )
    with torch.inference_mode(False), torch._C.DisableTorchFunctionSubclass():
        copies = _copy_in(leaves, WRITABLE if writable else READ_ONLY) if leaves else []
        for leaf, shared in zip(leaves, copies, strict=True):
            if isinstance(leaf, torch.Tensor) and isinstance(shared, torch.Tensor):
                shared = torch_reducers.with_class(shared, type(leaf), leaf.is_leaf and leaf.requires_grad)
            memo[id(leaf)] = shared
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            vars(memo[id(leaf)]).update(copy.deepcopy(vars(leaf), memo))
    for module in scripted:
        memo[id(module)] = copy.deepcopy(module)
        torch_reducers.set_weights(
            memo[id(module)], {name: memo.get(id(w), w) for name, w in torch_reducers.weights_of(module).items()}
        )
    result = copy.deepcopy(obj, memo)
    if writable and (left_out := [one for one in _data_in(result) if not _is_in_shared_memory(one)]):
        raise TypeError(
            f"a {type(left_out[0]).__name__} in this {type(obj).__name__} cannot be live memory. Only dense tensors "
            "and plain arrays of numbers can, and only where their holder's deep copy keeps them as they are"
        )
    return result
