"""`share`: the same kind of object, with its tensors and arrays held once in shared memory."""

import copy
import gc
import types
from typing import Any, TypeVar

import numpy as np
import torch

from gpupool._code import fingerprint_tensors
from gpupool._internals import of_torch
from gpupool._os import machine
from gpupool._os.memory import Segment, round_up
from gpupool._protocol.messages import READ_ONLY, WRITABLE
from gpupool._serialize import decode
from gpupool._serialize.encode import ATOMS
from gpupool._serialize.layout import Leaf, holds_only_bytes, lay_out
from gpupool._serialize.reducers import torch_reducers
from gpupool._shm import common_pages, memmap
from gpupool._shm.shared_ranges import ALIGNMENT, SharedMapping

_T = TypeVar("_T")
# As `copy.deepcopy` takes it: by `id`, what stands for each thing in the copy.
_Memo = dict[int, Any]
_CODE = (type, types.ModuleType, types.FunctionType, types.BuiltinFunctionType)


def _data_in(value: object) -> list[Any]:
    """The tensors, arrays and scripted modules that a deep copy of `value` would copy, in the order of their places.

    A deep copy goes into any object, and not only into the containers that `nested.Walker` knows. So this asks the
    garbage collector what each object refers to.
    """
    found = []
    seen = set()
    pending = [value]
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


def _copy_in(leaves: list[Leaf], sharing: str) -> list[Leaf]:
    """Copies of `leaves` in one new segment, which is READ_ONLY or WRITABLE. Views that overlap still do."""
    specs, spans = lay_out(leaves, by_reference=None)
    offsets = []
    size = 0
    for span in spans:
        offsets.append(size)
        size += round_up(span.nbytes, ALIGNMENT)
    machine.require_memory(size)
    segment = common_pages.add(Segment.create(round_up(size + 1)))
    segment.sharing = sharing
    for span, offset in zip(spans, offsets, strict=True):
        segment.value_ranges.add((offset, span.nbytes))
        span.write_to(segment.address + offset, segment)
    mapping = SharedMapping(segment)
    memory: list[decode.Memory] = [mapping.bytes(at, span.nbytes) for at, span in zip(offsets, spans, strict=True)]
    return [
        decode.shared_tensor(decode.tensor_from(spec, memory))
        if isinstance(leaf, torch.Tensor)
        else decode.array_from(spec, memory, leaf.dtype, writable=sharing == WRITABLE)
        for leaf, spec in zip(leaves, specs, strict=True)
    ]


def _share_leaves(leaves: list[Leaf], writable: bool, memo: _Memo) -> None:
    """Add each leaf's shared copy to `memo`. A tensor keeps its class, its attributes and `requires_grad`."""
    with torch.inference_mode(False), of_torch.ignoring_subclasses():
        copies = _copy_in(leaves, WRITABLE if writable else READ_ONLY)
        for leaf, shared in zip(leaves, copies, strict=True):
            if isinstance(leaf, torch.Tensor) and isinstance(shared, torch.Tensor):
                shared = torch_reducers.with_class(shared, type(leaf), leaf.is_leaf and leaf.requires_grad)
            memo[id(leaf)] = shared
    for leaf in leaves:
        if isinstance(leaf, torch.Tensor):
            attributes = copy.deepcopy(vars(leaf), memo)
            memo[id(leaf)].__dict__.update(attributes)


def _copy_scripted(module: torch.jit.ScriptModule, memo: _Memo) -> torch.jit.ScriptModule:
    """Its deep copy is made in C++, which takes no notice of `memo`, so the shared weights are put in afterwards."""
    result = copy.deepcopy(module)
    weights = torch_reducers.weights_of(module)
    torch_reducers.set_weights(result, {name: memo.get(id(weight), weight) for name, weight in weights.items()})
    return result


def _check_all_shared(result: object, original: object) -> None:
    """A private copy among writable data would lose the writes to it, in silence."""
    for one in _data_in(result):
        if not _is_in_shared_memory(one):
            raise TypeError(
                f"a {type(one).__name__} in this {type(original).__name__} cannot be shared as writable. Only "
                "dense tensors and plain arrays of numbers can, and only where their holder's deep copy keeps them"
            )


def share(obj: _T, writable: bool) -> _T:
    """A deep copy of `obj`, which finds each tensor and array already copied, to shared memory."""
    data = _data_in(obj)
    # Arrays on read-only files are held once already.
    memo: _Memo = {id(one): one for one in data if not writable and _is_on_file(one)}
    data = [one for one in data if id(one) not in memo]
    scripted = [one for one in data if isinstance(one, torch.jit.ScriptModule)]
    data += [tensor for module in scripted for tensor in torch_reducers.weights_of(module).values()]
    leaves = list({id(one): one for one in data if _can_share(one)}.values())
    if not leaves and not memo:
        raise TypeError(
            f"there is nothing to share in this {type(obj).__name__}: share takes dense tensors, NumPy arrays "
            "of numbers, modules, and containers of them"
        )
    if leaves:
        _share_leaves(leaves, writable, memo)
    for module in scripted:
        memo[id(module)] = _copy_scripted(module, memo)
    result = copy.deepcopy(obj, memo)
    if writable:
        _check_all_shared(result, obj)
    return result
