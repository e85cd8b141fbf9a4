"""How each kind of tensor, storage and torch module pickles: in terms of plain strided tensors."""

import collections
import copyreg
import io
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils import parametrize

from gpupool._internals import of_torch
from gpupool._serialize import decode

Reduction = tuple[Any, ...]

_COMPRESSED_BY_ROW = (torch.sparse_csr, torch.sparse_bsr)
_COMPILED = "_compiled_call_impl"
_HOOKS = [name for name in vars(torch.nn.Module()) if "hooks" in name]
# Stands for an empty dict of them. There is only one, and it pickles as one byte.
_NO_HOOKS = ()
_PICKLING = [
    (name, getattr(torch.nn.Module, name, None))
    for name in (
        "__reduce_ex__",
        "__reduce__",
        "__getstate__",
        "__getnewargs__",
        "__getnewargs_ex__",
        "__new__",
    )
]
_PLAIN_REDUCERS = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether its bytes, dtype, shape and strides say all there is to say."""
    return (
        tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_quantized or tensor.is_nested)
        # The first is enough but for empty ones, and the second would give up the GIL.
        and (tensor.data_ptr() != 0 or not tensor._is_zerotensor())
    )


def is_ordinary(tensor: torch.Tensor) -> bool:
    """Whether its class leaves storage and pickling to torch."""
    kind = type(tensor)
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and kind.__reduce_ex__ in _PLAIN_REDUCERS


def is_simple(value: Any) -> bool:
    """Whether it is a strided tensor with no subclass, gradient or attribute."""
    return (
        type(value) is torch.Tensor
        and not (value.requires_grad or value.__dict__)
        and value.grad is None
        and is_strided(value)
    )


def reduce_tensor(tensor: torch.Tensor, add_leaf: Callable[[torch.Tensor], int], moving: bool) -> Reduction:
    if is_simple(tensor):
        return decode.tensor, (add_leaf(tensor),)
    kind = type(tensor)
    if kind is torch.nn.Parameter and not tensor.__dict__ and is_strided(tensor) and not _autograd_state(tensor):
        return parameter, (add_leaf(tensor), tensor.is_leaf and tensor.requires_grad)  # a model has hundreds
    if not is_ordinary(tensor):
        # The subclass knows best. Its own pickle names its device, so it travels as a CPU tensor.
        moving = moving or tensor.is_cuda
        source: Any = tensor if tensor.is_leaf else tensor.detach()
        own = Reduced((source.cpu() if source.is_cuda else source).__reduce_ex__(5))
        with of_torch.ignoring_subclasses():
            return _move, (own, moving), _autograd_state(tensor), None, None, _set_autograd_state
    with of_torch.ignoring_subclasses():
        if is_strided(tensor):
            data = Reduced((decode.tensor, (add_leaf(tensor),)))
        else:
            own = Reduced(
                reduce_unstrided(tensor.detach().as_subclass(torch.Tensor) if tensor.is_quantized else tensor.detach())
            )
            data = Reduced((_move, (own, (moving or tensor.is_cuda) and not tensor.is_meta)))
        state = _autograd_state(tensor), of_torch.get_attributes(tensor)
        return with_class, (data, kind, tensor.is_leaf and tensor.requires_grad), state, None, None, _set_state


def _autograd_state(tensor: torch.Tensor) -> dict[str, Any] | None:
    """A leaf's gradient and hooks, by attribute, or None if it has neither."""
    if not tensor.is_leaf:
        return None
    state = {name: hooks for name in of_torch.TENSOR_HOOKS if (hooks := getattr(tensor, name))}
    if getattr(tensor, "grad_dtype", tensor.dtype) != tensor.dtype:
        state["grad_dtype"] = tensor.grad_dtype
    if tensor.grad is not None:
        state["grad"] = tensor.grad
    return state or None


def _set_autograd_state(tensor: torch.Tensor, state: dict[str, Any]) -> None:
    for name, value in state.items():
        setattr(tensor, name, value.to(tensor.device) if name == "grad" else value)


class Reduced:
    """Pickles as the reduction that it was given."""

    __slots__ = ("_reduction",)

    def __init__(self, reduction: Any) -> None:
        self._reduction = reduction

    def __reduce__(self) -> Any:
        return self._reduction


def reduce_unstrided(tensor: torch.Tensor) -> Any:
    if tensor.is_cuda:
        tensor = tensor.cpu()
    layout, shape = tensor.layout, tuple(tensor.shape) if not tensor.is_nested else ()
    if layout is torch.sparse_coo:
        return _coo, (tensor._indices(), tensor._values(), shape, tensor.is_coalesced())
    if layout in _COMPRESSED_BY_ROW:
        return _compressed, (tensor.crow_indices(), tensor.col_indices(), tensor.values(), shape, str(layout))
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        return _compressed, (tensor.ccol_indices(), tensor.row_indices(), tensor.values(), shape, str(layout))
    if tensor.is_mkldnn:
        return torch.Tensor.to_mkldnn, (tensor.to_dense(),)
    if not (tensor.is_cpu or tensor.is_meta):
        return _move, (tensor.cpu(), True)
    # A clone, because torch's own pickle takes a view's whole storage.
    return tensor.clone().__reduce_ex__(5)  # type: ignore[no-untyped-call]


def _coo(indices: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...], coalesced: bool) -> torch.Tensor:
    return torch.sparse_coo_tensor(
        indices, values, shape, device=values.device, is_coalesced=coalesced, check_invariants=False
    )


def _compressed(
    outer: torch.Tensor, inner: torch.Tensor, values: torch.Tensor, shape: tuple[int, ...], layout: str
) -> torch.Tensor:
    kind = getattr(torch, layout.removeprefix("torch."))
    return torch.sparse_compressed_tensor(
        outer, inner, values, shape, layout=kind, device=values.device, check_invariants=False
    )


def _move(tensor: torch.Tensor, moving: bool) -> torch.Tensor:
    device = decode.target_device()
    if not moving or tensor.device == device or tensor.is_mkldnn:
        return tensor
    if torch.nn.parameter.is_lazy(tensor):
        tensor.data = tensor.data.to(device)
        return tensor
    moved = tensor.detach().to(device)
    if isinstance(tensor, torch.nn.Parameter):
        moved = torch.nn.Parameter(moved, tensor.requires_grad)
    for name, value in vars(tensor).items():
        vars(moved).setdefault(name, value)  # a wrapper's own `.to` has moved the tensors that it holds
    return moved.requires_grad_(tensor.requires_grad)


def parameter(index: int, requires_grad: bool) -> torch.Tensor:
    return of_torch.make_subclass(torch.nn.Parameter, decode.tensor(index), requires_grad)


def with_class(data: torch.Tensor, kind: type[torch.Tensor], requires_grad: bool) -> torch.Tensor:
    if kind is torch.Tensor:
        return data.requires_grad_(requires_grad)
    return of_torch.make_subclass(kind, data, requires_grad)


def _set_state(tensor: torch.Tensor, state: tuple[dict[str, Any] | None, Any]) -> None:
    autograd_state, attributes = state
    if autograd_state:
        _set_autograd_state(tensor, autograd_state)
    if type(tensor).__setstate__ is not torch.Tensor.__setstate__:
        tensor.__setstate__(attributes)  # type: ignore[no-untyped-call]
    elif attributes:
        of_torch.set_attributes(tensor, attributes)


def reduce_storage(storage: torch.UntypedStorage | torch.TypedStorage) -> Reduction:
    untyped = storage._untyped_storage if isinstance(storage, torch.TypedStorage) else storage
    flat = torch.empty(0, dtype=torch.uint8, device=untyped.device).set_(untyped)
    return _storage, (flat, storage.dtype if isinstance(storage, torch.TypedStorage) else None)


def _storage(flat: torch.Tensor, dtype: torch.dtype | None) -> torch.UntypedStorage | torch.TypedStorage:
    if dtype is None:
        return flat.untyped_storage()
    return torch.TypedStorage(wrap_storage=flat.untyped_storage(), dtype=dtype, _internal=True)  # type: ignore[no-untyped-call]


def reduce_module(module: torch.nn.Module) -> Any:
    """Two kinds of module refuse to pickle, and the usual kind is slow to. Any other pickles as it likes."""
    if isinstance(module, torch.jit.ScriptModule):
        # The weights travel again beside the archive, so that they stay tied, and an optimizer's own.
        weights = weights_of(module)
        return _script, (module._c.save_to_buffer(), any(tensor.is_cuda for tensor in weights.values()), weights)
    if "parametrizations" in module.__dict__.get("_modules", ()) and parametrize.is_parametrized(module):
        kind = parametrize.type_before_parametrizations(module)
        names = list(vars(module)["_modules"]["parametrizations"])
        return _parametrized, (kind, names), _with_compiled(module, kind.__getstate__(module))  # type: ignore[call-arg]
    if _COMPILED in module.__dict__ and not isinstance(usual := module.__reduce_ex__(5), str) and len(usual) > 2:
        return *usual[:2], _with_compiled(module, usual[2]), *usual[3:]
    if not pickles_as_usual(type(module)):
        return NotImplemented
    # Each module has a dozen empty dicts of hooks, which would take most of the time.
    state = module.__getstate__()  # type: ignore[no-untyped-call]
    for name in _HOOKS:
        if type(hooks := state.get(name)) is collections.OrderedDict and not hooks:
            state[name] = _NO_HOOKS
    return copyreg.__newobj__, (type(module),), state, None, None, fill_module  # type: ignore[attr-defined]


def _with_compiled(module: torch.nn.Module, state: Any) -> Any:
    """Add what `module.compile()` made, which torch's pickle forgets."""
    if _COMPILED in vars(module) and type(state) is dict:
        return {**state, _COMPILED: vars(module)[_COMPILED]}
    return state


def pickles_as_usual(kind: Any) -> bool:
    """The `__setstate__` of torch's own layers only fills in what older versions did not store."""
    for name, usual in _PICKLING:
        if getattr(kind, name, None) is not usual:
            return False
    return kind not in copyreg.dispatch_table and str(kind.__setstate__.__module__).startswith("torch.nn.modules.")


def fill_module(module: torch.nn.Module, state: dict[str, Any]) -> None:
    for name in _HOOKS:
        if state.get(name) is _NO_HOOKS:
            state[name] = collections.OrderedDict()
    module.__setstate__(state)  # type: ignore[no-untyped-call]


def reduce_script_function(function: Any) -> Reduction:
    return _script, (function.save_to_buffer(), False, {})


def reduce_script_method(method: Any) -> Reduction:
    return getattr, (of_torch.owner_of(method), method.name)


def _script(archive: bytes, on_gpu: bool, weights: dict[str, torch.Tensor]) -> Any:
    device = decode.target_device() if on_gpu else decode.CPU
    module = torch.jit.load(io.BytesIO(archive), map_location=device)  # type: ignore[no-untyped-call]
    set_weights(module, weights)
    return module


def weights_of(module: torch.nn.Module) -> dict[str, torch.Tensor]:
    return {
        **dict(module.named_parameters(remove_duplicate=False)),
        **dict(module.named_buffers(remove_duplicate=False)),
    }


def set_weights(module: torch.nn.Module, weights: dict[str, torch.Tensor]) -> None:
    for name, tensor in weights.items():
        *path, last = name.split(".")
        owner = module
        for step in path:
            owner = getattr(owner, step)
        setattr(owner, last, tensor)


def _parametrized(kind: type[torch.nn.Module], names: list[str]) -> torch.nn.Module:
    module = kind.__new__(kind)
    of_torch.make_parametrized(module, names)
    return module
