"""Which tensors of a call go to the worker's device: those in its arguments, and in a model that it calls.

The caller finds them, and their buffers are marked to be uploaded. What an upload cannot do is finished in the worker,
as the call is unpickled: objects with their own `.to` move themselves, and optimizers follow their parameters.

With `to_device="all"`, `_code/caller/placement.py` adds whatever else the call reaches.
"""

import collections
import contextlib
import functools
import inspect
import logging
import types
from collections.abc import Iterable
from typing import Any

import torch

from gpupool._errors import PACKAGE, TransferError
from gpupool._internals import of_torch
from gpupool._protocol.messages import WRITABLE
from gpupool._serialize import decode, nested, optimizers
from gpupool._serialize.encode import ATOMS, is_plain
from gpupool._serialize.pickler import PickledValue
from gpupool._serialize.reducers import pipelines, torch_reducers
from gpupool._shm import shared_ranges

_WALKER = nested.Walker(sequences=(list, tuple, collections.deque), mappings=dict, opens_dataclasses=True)
_PLAIN_CONTAINERS = {dict, collections.OrderedDict, list, set}


def _holds_tensors(value: object) -> bool:
    """Tells a tokenizer's batch from a physical quantity, whose `.to` takes a unit."""
    try:
        return any(isinstance(leaf, torch.Tensor) for leaf in PickledValue(value, "an argument").leaves)
    except TransferError:
        return False  # pickling the whole call will name the cause


def moves_itself(value: object) -> bool:
    return callable(getattr(type(value), "to", None)) and _holds_tensors(value)


def _wrapped_by(function: types.FunctionType) -> Any:
    """What a decorator such as `torch.no_grad()` was given. `split_on_oom` keeps that in its closure alone."""
    if function.__code__.co_filename.startswith(PACKAGE) and "function" in function.__code__.co_freevars:
        return inspect.getclosurevars(function).nonlocals["function"]
    return vars(function).get("__wrapped__")


def _has_own_way_to_move(root: torch.nn.Module) -> bool:
    usual = torch.nn.Module
    kinds: set[Any] = set(map(type, root.modules()))
    return getattr(root.to, "__func__", None) is not usual.to or any(
        kind._apply is not usual._apply
        or not torch_reducers.pickles_as_usual(kind)
        or issubclass(kind, torch.jit.ScriptModule)
        for kind in kinds
    )


def _is_writable_shared(tensor: torch.Tensor) -> bool:
    if not (torch_reducers.is_ordinary(tensor) and torch_reducers.is_strided(tensor)):
        return False
    found = shared_ranges.find(tensor.data_ptr(), 0)
    if found is None:
        return False
    segment, _ = found
    return segment.sharing == WRITABLE


class DevicePlacement:
    """Finds what goes to the device. It is itself pickled around the call, to finish the move in the worker."""

    def __init__(self) -> None:
        self.value: object = None
        # By `id`, with the objects held so that no number is reused.
        self.tensors: dict[int, torch.Tensor] = {}
        # Objects whose own `.to` the worker calls.
        self.self_moving: list[Any] = []
        # Filled in as the value is pickled, which is before this list is.
        self.optimizers: list[Any] = []
        self._seen: set[int] = set()
        self._models: set[int] = set()

    @property
    def moving(self) -> set[int]:
        """The `id` of each tensor, model and holder of a model that is bound for the device."""
        return self._models.union(self.tensors)

    def add_function(self, function: Any) -> None:
        while isinstance(function, functools.partial | types.FunctionType):
            if isinstance(function, functools.partial):
                self.add_arguments((*function.args, *function.keywords.values()))
                function = function.func
            else:
                function = _wrapped_by(function)
        if isinstance(function, types.MethodType):
            function = function.__self__
        if isinstance(function, of_torch.ScriptMethod):
            self.self_moving.append(function)
        elif isinstance(function, torch.nn.Module) or pipelines.is_pipeline(function):
            self.add_arguments([function])

    def add_arguments(self, values: Iterable[Any]) -> None:
        # Values to look at, and whether they are inside a module.
        pending = [(values, False)]
        while pending:
            values, in_module = pending.pop()
            if ATOMS.issuperset(map(type, values)):
                continue
            for value in values:
                kind = type(value)
                if kind in ATOMS or (kind in _PLAIN_CONTAINERS and not value):  # as most of a module's dicts are
                    continue
                if isinstance(value, torch.Tensor):
                    self._add_tensor(value)
                elif not (id(value) in self._seen or is_plain(value)):
                    self._seen.add(id(value))
                    pending.append((value.values(), in_module) if kind is dict else self._look_into(value, in_module))

    def add_holder(self, holder: object) -> None:
        """An object whose every model moves, so that its record of their device must follow."""
        self._models.add(id(holder))

    def _add_tensor(self, tensor: torch.Tensor) -> None:
        self.tensors[id(tensor)] = tensor
        if tensor.requires_grad and tensor.is_leaf and (grad := tensor.grad) is not None:
            self.tensors[id(grad)] = grad

    def _look_into(self, value: Any, in_module: bool) -> tuple[Iterable[Any], bool]:
        """What `value` holds that is still to be looked at, and whether that is inside a module."""
        if isinstance(value, torch.nn.Module):
            self._models.add(id(value))
            # `.to` has little left to move, but an LSTM repacks its weights,
            # which would take them out of shared memory.
            if not in_module and _has_own_way_to_move(value) and not any(map(_is_writable_shared, value.parameters())):
                self.self_moving.append(value)
            return list(vars(value).values()), True
        if isinstance(value, torch.export.ExportedProgram):
            self._models.add(id(value))
            return (value.state_dict, value.constants), True
        if pipelines.is_pipeline(value):
            return list(vars(value).values()), in_module
        if moves_itself(value):
            self.self_moving.append(value)
            return (), False
        if isinstance(value, functools.partial | types.FunctionType):
            self.add_function(value)
        members = _WALKER.members(value)
        return () if members is None else members, in_module

    def around(self, value: object) -> object:
        """What to pickle in place of `value`."""
        if self.self_moving or self._models or any(tensor.requires_grad for tensor in self.tensors.values()):
            self.value = value
            return self
        return value

    def __reduce__(self) -> tuple[Any, ...]:
        return _finish_move, (self.value, self.self_moving, self.optimizers)


def _finish_move(value: Any, self_moving: list[Any], met_optimizers: list[Any]) -> Any:
    """In the worker, once `value` has been unpickled with its tensors on the device."""
    device = decode.target_device()
    replaced = {}
    for obj in self_moving:
        if isinstance(obj, of_torch.ScriptMethod):
            of_torch.owner_of(obj).to(device)
        elif isinstance(obj, torch.nn.Module) and any(weight.is_meta for weight in obj.parameters()):
            continue  # it has no values to move
        else:
            moved = obj.to(device)
            if moved is not None and moved is not obj:
                replaced[id(obj)] = moved
    optimizers.follow_move(met_optimizers)
    return _Substitution(replaced).apply(value) if replaced else value


class _Substitution:
    """Puts what each `.to` returned in the place of its object, in a value that may have cycles.

    Containers are changed in place, except for tuples, which are replaced in their turn.
    """

    def __init__(self, replacements: dict[int, Any]) -> None:
        # By `id`: what stands for each object that has been reached.
        self._replacements = replacements
        # Held, so that no `id` above is reused.
        self._replaced_tuples: list[Any] = []

    def apply(self, value: Any) -> Any:
        if type(value) in ATOMS:
            return value
        if id(value) not in self._replacements:
            self._replacements[id(value)] = value  # first, to end a cycle
            self._look_into(value)
        return self._replacements[id(value)]

    def _look_into(self, value: Any) -> None:
        if isinstance(value, tuple):
            members = [self.apply(member) for member in value]
            if any(new is not old for new, old in zip(members, value, strict=True)):
                self._replacements[id(value)] = nested.restore_tuple(type(value), members)
                self._replaced_tuples.append(value)
        elif isinstance(value, functools.partial):
            state = self.apply((value.func, value.args, value.keywords))
            value.__setstate__((*state, vars(value)))  # type: ignore[attr-defined]
        elif isinstance(value, types.FunctionType):
            self.apply(value.__closure__)
        elif isinstance(value, types.MethodType):
            self.apply(value.__self__)
        elif isinstance(value, types.CellType):
            with contextlib.suppress(ValueError):  # it is empty
                value.cell_contents = self.apply(value.cell_contents)
        elif items := _WALKER.items(value):
            for key, old in items.items():
                new = self.apply(old)
                if new is not old:
                    _WALKER.set_item(value, key, new)
        elif not isinstance(value, type | types.ModuleType | logging.Logger):
            self.apply(getattr(value, "__dict__", None))
