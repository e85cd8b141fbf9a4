"""Private names of torch. They have run on 2.5, 2.9, 2.11 and 2.13, and those for CUDA on 2.11.

The serializers also read these private attributes of torch's objects: a tensor's `_version`, `_backward_hooks`,
`_indices`, `_values` and `_is_zerotensor`; a storage's `_cdata` and `_untyped_storage`; a module's `_apply`, `_modules`
and `_c`; and an optimizer's `_opt_called`.
"""

import contextlib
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


def set_lazy_flags(tensor: torch.Tensor, is_conj: bool, is_neg: bool) -> None:
    _torch._C._set_conj(tensor, is_conj)
    _torch._C._set_neg(tensor, is_neg)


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


def current_stream() -> int:
    """The handle of the current stream on the first GPU, at a small part of the cost of `torch.cuda.current_stream`."""
    handle: int = _torch._C._cuda_getCurrentRawStream(0)
    return handle


def synchronize() -> None:
    _torch._C._cuda_synchronize()


def has_context(index: int) -> bool:
    """Whether this process has made a context on that GPU. Asking makes none."""
    return bool(_torch._C._cuda_hasPrimaryContext(index))


def close_graph_pool(pool: Any) -> None:
    """Stop allocating from a capture's pool, and let its memory go. A capture that ends well does that itself."""
    end = getattr(_torch._C, "_cuda_endAllocateToPool", None) or _torch._C._cuda_endAllocateCurrentStreamToPool
    with contextlib.suppress(RuntimeError):  # it got as far as that
        end(0, pool)
        _torch._C._cuda_releasePool(0, pool)
