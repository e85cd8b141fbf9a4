"""Which tensors of a call go to the worker's device: those in arguments, and not those merely captured."""

import collections
import dataclasses
import functools
import types
import weakref
from collections.abc import Iterable
from typing import Any

import torch

from gpupool._errors import TransferError
from gpupool._protocol.messages import WRITABLE
from gpupool._serialize import decode, torch_reducers
from gpupool._serialize.encode import ATOMS, is_plain
from gpupool._serialize.pickler import PickledValue
from gpupool._shm import shared_ranges

_SEQUENCES = (list, tuple, collections.deque)
_PLAIN_CONTAINERS = {dict, collections.OrderedDict, list, set}


def _contents(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return value.values()
    if isinstance(value, _SEQUENCES):
        return value
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [getattr(value, field.name, None) for field in dataclasses.fields(value)]
    return ()


def _holds_tensors(value: object) -> bool:
    """Tells a tokenizer's batch from a physical quantity, whose `.to` takes a unit."""
    try:
        return any(isinstance(leaf, torch.Tensor) for leaf in PickledValue(value, "an argument").leaves)
    except TransferError:
        return False  # pickling the whole call will name the cause


def _has_own_way_to_move(root: torch.nn.Module) -> bool:
    usual = torch.nn.Module
    return getattr(root.to, "__func__", None) is not usual.to or any(
        type(module)._apply is not usual._apply
        or not torch_reducers.pickles_as_usual(type(module))
        or isinstance(module, torch.jit.ScriptModule)
        for module in root.modules()
    )


def _is_live(tensor: torch.Tensor) -> bool:
    found = (
        torch_reducers.is_ordinary(tensor)
        and torch_reducers.is_strided(tensor)
        and shared_ranges.find(tensor.data_ptr(), 0)
    )
    return bool(found and found[0].sharing == WRITABLE)


class DevicePlacement:
    """Finds what goes to the device. It is itself pickled around the call, to finish the move in the worker."""

    def __init__(self) -> None:
        self.value: object = None
        # By `id`, with the objects held so that no number is reused.
        self.tensors: dict[int, torch.Tensor] = {}
        self.movers: list[Any] = []
        # With their schedulers. Filled in as the value is pickled, which is before this list is.
        self.optimizers: list[Any] = []
        self._seen: set[int] = set()
        self._has_module = False

    def add_function(self, function: Any) -> None:
        while isinstance(function, functools.partial):
            self.add_arguments((*function.args, *function.keywords.values()))
            function = function.func
        if isinstance(function, types.MethodType):
            function = function.__self__
        if isinstance(function, torch._C.ScriptMethod):
            self.movers.append(function)
        elif isinstance(function, torch.nn.Module):
            self.add_arguments([function])

    def add_arguments(self, values: Iterable[Any]) -> None:
        pending = [(values, False)]
        while pending:
            values, in_module = pending.pop()
            if ATOMS.issuperset(map(type, values)):
                continue
            for value in values:
                if isinstance(value, torch.Tensor):
                    self._add_tensor(value)
                elif not (
                    is_plain(value) or (type(value) in _PLAIN_CONTAINERS and not value) or id(value) in self._seen
                ):
                    self._seen.add(id(value))
                    pending.append(self._look_into(value, in_module))

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        self.tensors[id(tensor)] = tensor
        if tensor.requires_grad and tensor.is_leaf and (grad := tensor.grad) is not None:
            self.tensors[id(grad)] = grad

    def _look_into(self, value: Any, in_module: bool) -> tuple[Iterable[Any], bool]:
        if isinstance(value, torch.nn.Module):
            self._has_module = True
            # `.to` has little left to move, but an LSTM repacks its weights, which would end live sharing.
            if not in_module and _has_own_way_to_move(value) and not any(map(_is_live, value.parameters())):
                self.movers.append(value)
            return list(vars(value).values()), True
        if callable(getattr(type(value), "to", None)) and _holds_tensors(value):
            self.movers.append(value)
            return (), False
        if isinstance(value, functools.partial):
            self.add_function(value)
        return _contents(value), in_module

    def around(self, value: object) -> object:
        """What to pickle in place of `value`."""
        if self.movers or self._has_module or any(tensor.requires_grad for tensor in self.tensors.values()):
            self.value = value
            return self
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return _land, (self.value, self.movers, self.optimizers)


def _land(value: Any, movers: list[Any], trainers: list[Any]) -> Any:
    device = decode.target_device()
    optimizers = [one for one in trainers if isinstance(one, torch.optim.Optimizer)]
    schedulers = [one for one in trainers if hasattr(one, "optimizer")]
    replaced = {}
    for mover in movers:
        if isinstance(mover, torch._C.ScriptMethod):
            torch.jit._recursive.wrap_cpp_module(mover.owner).to(device)  # type: ignore[no-untyped-call]
        elif isinstance(mover, torch.nn.Module) and any(weight.is_meta for weight in mover.parameters()):
            continue  # it has no values to move
        elif (moved := mover.to(device)) is not None and moved is not mover:
            replaced[id(mover)] = moved
    for optimizer in optimizers:
        _follow_parameters(optimizer)
    for scheduler in schedulers:
        _watch_steps(scheduler.optimizer)
    return _substitute(value, replaced) if replaced else value


def _watch_steps(optimizer: Any) -> None:
    """A scheduler wraps its optimizer's `step`. That does not pickle, and without it the scheduler warns."""
    if not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        # Weakly, or the optimizer and its state would stay on the GPU until the next collection.
        step, owner = type(optimizer).step, weakref.ref(optimizer)

        @functools.wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            vars(owner())["_opt_called"] = True
            return step(owner(), *args, **kwargs)

        vars(watched)["_wrapped_by_lr_sched"] = True
        optimizer.step = watched


def _follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    for group in optimizer.param_groups:
        # Torch keeps step counts on the CPU, except for these kernels.
        stays = None if group.get("capturable") or group.get("fused") else "step"
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if key != stays and isinstance(value, torch.Tensor):
                    state[key] = value.to(parameter.device)
                elif isinstance(value, list):
                    value[:] = [one.to(parameter.device) if torch.is_tensor(one) else one for one in value]


def _substitute(value: Any, done: dict[int, Any]) -> Any:
    """Put what each `.to` returned in the place of its object. `done` maps an `id` to its replacement."""
    if id(value) in done or type(value) in ATOMS:
        return done.get(id(value), value)
    done[id(value)] = value
    if isinstance(value, tuple):
        items = [_substitute(item, done) for item in value]
        if any(new is not old for new, old in zip(items, value, strict=True)):
            done[id(value)] = tuple.__new__(type(value), items)
            done[-id(value)] = value  # held, so that its number is not reused
    elif isinstance(value, dict | list | collections.deque):
        for key, old in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if (new := _substitute(old, done)) is not old:
                value[key] = new
    elif isinstance(value, functools.partial):
        state = _substitute((value.func, value.args, value.keywords), done)
        value.__setstate__((*state, vars(value)))  # type: ignore[attr-defined]
    elif isinstance(value, torch.nn.Module):
        _substitute(vars(value), done)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            if hasattr(value, field.name):
                object.__setattr__(value, field.name, _substitute(getattr(value, field.name), done))
    return done[id(value)]
