"""Private names of torch. They have run on 2.5, 2.9, 2.11 and 2.13, and those for CUDA on 2.11.

The serializers also read these private attributes of torch's objects: a tensor's `_version`, `_indices`, `_values`
and `_is_zerotensor`; a storage's `_cdata` and `_untyped_storage`; a module's `_apply`, `_modules`, `_c` and
`_compiled_call_impl`; an optimizer's `_opt_called`; and whatever has `_hooks` in its name.
"""

import contextlib
import functools
import gc
import sys
import types
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch.nn.utils import parametrize

_torch: Any = torch

ScriptMethod: Any = _torch._C.ScriptMethod
OPERATOR_TYPES = _torch._ops.OpOverload, _torch._ops.OpOverloadPacket

# Tensors.

# A context in which a subclass's `__torch_function__` is not called.
ignoring_subclasses = _torch._C.DisableTorchFunctionSubclass
# From a class, a tensor and `requires_grad`, without calling the class.
make_subclass: Callable[[type, torch.Tensor, bool], torch.Tensor] = _torch.Tensor._make_subclass
# A tensor's Python attributes, slots included.
get_attributes = _torch._utils._get_obj_state
set_attributes = _torch._utils._set_obj_state
# Each is None or a dict, and assigning one registers it with autograd.
TENSOR_HOOKS = "_backward_hooks", "_post_accumulate_grad_hooks"


def set_lazy_flags(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> None:
    _torch._C._set_conj(tensor, is_conj)
    _torch._C._set_neg(tensor, is_neg)


def _users(tensor: torch.Tensor) -> tuple[int, int, bool]:
    storage = tensor.untyped_storage()
    return _torch._C._storage_Use_Count(storage._cdata), sys.getrefcount(storage), storage.resizable()


# Older versions can count only in their builds for CUDA.
_NO_OTHER_USERS = _users(torch.empty(1, device="cpu")) if hasattr(_torch._C, "_storage_Use_Count") else None


def has_storage_to_itself(tensor: torch.Tensor) -> bool:
    """Whether nothing else refers to its storage, in C++ or in Python, and the memory is torch's own.

    False where torch cannot tell.
    """
    return _NO_OTHER_USERS is not None and _users(tensor) == _NO_OTHER_USERS


# Modules.


def owner_of(method: Any) -> torch.nn.Module:
    """The module that a `ScriptMethod` belongs to."""
    module: torch.nn.Module = _torch.jit._recursive.wrap_cpp_module(method.owner)
    return module


def make_parametrized(module: torch.nn.Module, names: list[str]) -> None:
    """Give it the class and the properties that `register_parametrization` would."""
    parametrize._inject_new_class(module)
    for name in names:
        parametrize._inject_property(module, name)


# Traced, exported and compiled models.


def graph_attributes(graph: Any) -> dict[str, Any]:
    """What decides an fx graph's code, beside its nodes."""
    return {"_codegen": graph._codegen, "_co_fields": graph._co_fields}


def exported_tensors(program: Any) -> tuple[Any, Any, Any]:
    """An `ExportedProgram`'s weights, constants and example inputs."""
    return program._state_dict, program._constants, program._example_inputs


def set_exported_tensors(program: Any, tensors: tuple[Any, Any, Any]) -> None:
    program._state_dict, program._constants, program._example_inputs = tensors


def leaf_spec() -> Any:
    """The pytree structure of a leaf. Its class warns that it is deprecated when it is unpickled."""
    return _torch.utils._pytree.tree_structure(0)


def config_patch(changes: dict[str, Any]) -> Any:
    """A `DynamoConfigPatchProxy`, as is around the checks of an exported module's inputs."""
    return _torch._dynamo.patch_dynamo_config(changes)


def dynamo_call_behind(function: types.FunctionType) -> tuple[Any, tuple[Any]] | None:
    """If `torch.compile` or `torch.compiler.disable` made `function`: a callable and arguments that make it again."""
    if function.__globals__.get("__name__") != "torch._dynamo.eval_frame":
        return None
    cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
    if "self" not in cells or "_torchdynamo_orig_callable" not in vars(function):
        return None
    return cells["self"].cell_contents, (vars(function)["_torchdynamo_orig_callable"],)


# This thread's state.

# With False, a context whose exit restores autograd's state exactly as it was at its entry.
InferenceMode = _torch._C._InferenceMode
_device_holder = _torch._GLOBAL_DEVICE_CONTEXT


def default_device_mode() -> Any:
    """An object that is replaced whenever the default device is set, or None."""
    return vars(_device_holder).get("device_context")


class FunctionModes(NamedTuple):
    """The active `TorchFunctionMode`s. Torch keeps the default device as one of them."""

    stack: list[Any]
    device_mode: Any


def function_modes() -> FunctionModes:
    stack = [_torch._C._get_function_stack_at(index) for index in range(_torch._C._len_torch_function_stack())]
    return FunctionModes(stack, default_device_mode())


def swap_function_modes(modes: FunctionModes) -> FunctionModes:
    """Returns those that were active."""
    before = function_modes()
    for _ in before.stack:
        _torch._C._pop_torch_function_stack()
    for mode in modes.stack:
        _torch._C._push_on_torch_function_stack(mode)
    _device_holder.device_context = modes.device_mode
    return before


# CUDA. A build without it lacks these names.


def gpu_count() -> int:
    """As the driver counts. `torch.cuda.device_count` may ask NVML instead."""
    count: int = _torch._C._cuda_getDeviceCount()
    return count


# The handle of the current stream on the first GPU, at a small part of the cost of `torch.cuda.current_stream`.
current_stream: Callable[[], int] = functools.partial(getattr(_torch._C, "_cuda_getCurrentRawStream", int), 0)


def synchronize() -> None:
    _torch._C._cuda_synchronize()


def pinned_bytes() -> int | None:
    """All that torch has pinned, in use or cached. None before torch 2.7, which does not say."""
    figures: Any = getattr(torch.cuda, "host_memory_stats_as_nested_dict", dict)()
    nbytes: int | None = figures.get("allocated_bytes", {}).get("current")
    return nbytes


def free_cached_pinned() -> None:
    getattr(_torch._C, "_host_emptyCache", int)()


def has_context(index: int) -> bool:
    """Whether this process has made a context on that GPU. Asking makes none."""
    return bool(_torch._C._cuda_hasPrimaryContext(index))


def close_graph_pool(pool: Any) -> None:
    """Stop allocating from a capture's pool, and let its memory go. A capture that ends well does that itself."""
    end = getattr(_torch._C, "_cuda_endAllocateToPool", None) or _torch._C._cuda_endAllocateCurrentStreamToPool
    with contextlib.suppress(RuntimeError):  # it got as far as that
        end(0, pool)
        _torch._C._cuda_releasePool(0, pool)


# Data loaders.


def persistent_loader_workers() -> set[int]:
    """The process ids of the workers that living `DataLoader`s keep for their next epoch."""
    kind = _torch.utils.data.dataloader._MultiProcessingDataLoaderIter
    iterators = [vars(one) for one in gc.get_referrers(kind) if type(one) is kind]
    return {worker.pid for one in iterators if one.get("_persistent_workers") for worker in one.get("_workers", ())}


# Process groups.


def gloo_backends() -> list[object]:
    """Those of all process groups. Whoever drops one last ends gloo's threads without holding the GIL.

    Up to torch 2.7, a group's own destructor waits for them with the GIL, which they may need to free a tensor.
    """
    cpu = torch.device("cpu")
    groups = _torch.distributed.distributed_c10d._world.pg_map
    return [group._get_backend(cpu) for group in groups if cpu in group._device_types]
