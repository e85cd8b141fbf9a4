"""Pickling any value, with its tensors and arrays left out of the pickle and listed beside it."""

import functools
import importlib
import io
import sys
import types
from collections.abc import Callable, Container
from typing import Any

import cloudpickle
import numpy as np
import torch

from gpupool._errors import TransferError, summarise
from gpupool._internals import of_torch
from gpupool._os.finalizers import WeakTable
from gpupool._protocol.payloads import PICKLE
from gpupool._serialize import class_copies, class_tokens, decode
from gpupool._serialize.layout import Leaf, holds_only_bytes
from gpupool._serialize.reducers import (
    by_base,
    device_records,
    exception_reducer,
    other_reducers,
    torch_reducers,
    transformers_models,
)

_CachedFunction = type(functools.cache(len))
_LARGEST_CLASS_COPY = 64 << 10
# A class's pickle, and the tokens of the other classes that it names.
_Copy = tuple[bytes, list[str]]
_NO_COPY: _Copy = b"", []
_small_copies: WeakTable[type, _Copy] = WeakTable()


class PickledValue(cloudpickle.Pickler):  # type: ignore[misc]
    """One value, pickled. Its tensors and arrays are only listed: their bytes have not been read."""

    encoding = PICKLE

    def __init__(self, value: object, what: str, moving: Container[int] = ()) -> None:
        """`what` names the value in errors. `moving` holds the `id` of each tensor and model bound for the device."""
        self.leaves: list[Leaf] = []
        self.moving = moving
        self._last: object = value
        self._reducers_by_base: dict[type, by_base.Reducer | None] = {}
        file = io.BytesIO()
        super().__init__(file, 5)
        try:
            self.dump(value)
        except (KeyboardInterrupt, MemoryError):
            raise
        except TransferError as error:  # a reducer has refused something, and says why
            raise TransferError(f"cannot pickle {what}: {error}") from None
        except BaseException as error:
            raise TransferError(
                f"cannot pickle {what}, because of {_describe(self._last)} in it ({summarise(error)}). "
                "Create such an object in the process that uses it, or send plain data in its place."
            ) from error
        self.data = file.getvalue()

    def add_leaf(self, leaf: Leaf) -> int:
        self.leaves.append(leaf)
        return len(self.leaves) - 1

    def reducer_override(self, obj: Any) -> Any:
        self._last = obj
        kind = type(obj)
        if kind is types.FunctionType:
            if obj in _REBUILDERS:
                return NotImplemented
            if other_reducers.is_dispatcher(obj) and not self.has_name(obj):
                return other_reducers.dispatcher, (dict(obj.registry),)
            return self.reduce_function(obj)
        if issubclass(kind, torch.Tensor):
            return torch_reducers.reduce_tensor(obj, self.add_leaf, id(obj) in self.moving)
        if kind is np.ndarray or kind is np.memmap:
            if not holds_only_bytes(obj):
                return np.asarray(obj).__reduce__()
            return decode.array, (self.add_leaf(obj), obj.dtype, kind is np.memmap)
        if issubclass(kind, type):
            return other_reducers.reduce_renamed_class(obj) or self.reduce_class(obj)
        if issubclass(kind, np.ndarray) and kind.__reduce_ex__ is np.ndarray.__reduce_ex__:
            return obj.__reduce__()  # protocol 5 would keep a read-only array read-only
        if issubclass(kind, torch.nn.Module):
            return self._reduce_module(obj)
        if issubclass(kind, BaseException):
            return exception_reducer.reduce_exception(obj)
        if kind is _CachedFunction and not self.has_name(obj):
            return other_reducers.cached_function, (obj.__wrapped__, obj.cache_parameters())
        if id(obj) in other_reducers.SINGLETONS:
            return other_reducers.reduce_singleton(obj)
        reducer = other_reducers.REDUCERS.get(kind)
        if reducer:
            return reducer(obj)
        reduction = self.reduce_other(obj)
        return self._reduce_instance(obj) if reduction is NotImplemented else reduction

    def _reduce_module(self, module: torch.nn.Module) -> Any:
        reduction = self._reduce_by_base(module)
        if reduction is NotImplemented:
            reduction = torch_reducers.reduce_module(module)
        if transformers_models.is_model(module):
            reduction = transformers_models.with_registration(module, reduction)
        return device_records.update(module, reduction, id(module) in self.moving)

    def _reduce_instance(self, obj: Any) -> Any:
        kind = type(obj)
        if kind is types.ModuleType:
            return NotImplemented
        if issubclass(kind, types.ModuleType):
            return other_reducers.reduce_module_object(obj)
        if sys.modules.get(kind.__module__) is obj:  # its module has put it in its own place
            return importlib.import_module, (kind.__module__,)
        return device_records.update(obj, self._reduce_by_base(obj), id(obj) in self.moving)

    def _reduce_by_base(self, obj: Any) -> Any:
        kind = type(obj)
        if kind not in self._reducers_by_base:
            self._reducers_by_base[kind] = by_base.reducer_for(kind)
        reducer = self._reducers_by_base[kind]
        return reducer(obj, self) if reducer else NotImplemented

    def reduce_function(self, function: types.FunctionType) -> Any:
        reduction = super().reducer_override(function)
        if reduction is NotImplemented:  # it goes by name
            return reduction
        # By value, a compiled function would take a copy of dynamo's globals.
        return of_torch.dynamo_call_behind(function) or reduction

    def reduce_class(self, cls: type) -> Any:
        token = class_tokens.received.get(cls)
        if not token:
            return super().reducer_override(cls)
        if class_tokens.is_held_by_caller(token):
            return decode.known_class, (token,)
        return class_copies.find_or_load, (token, self._copy_classes(token))

    def _copy_classes(self, first: str) -> dict[str, bytes]:
        """For a value that an earlier task has stored. A large class is copied only if the caller has freed it."""
        copies: dict[str, bytes] = {}
        tokens = [first]
        for token in tokens:  # it grows meanwhile
            if token not in copies and (cls := class_tokens.lookup(token)) is not None:
                copies[token], named = (
                    _copy(cls, self.add_leaf) if class_tokens.is_forgotten(token) else _small_copy(cls)
                )
                tokens += named
        return {token: data for token, data in copies.items() if data}

    def reduce_other(self, obj: Any) -> Any:
        return NotImplemented

    def has_name(self, obj: Any) -> bool:
        """Whether the other side can import `obj` by its name."""
        return obj.__module__ != "__main__" and "<locals>" not in obj.__qualname__

    def can_pickle(self, value: object) -> bool:
        try:
            _Trial(value, "it")
        except TransferError:
            return False
        return True


class _Trial(PickledValue):
    """A pickle of an optimizer's attribute, which is thrown away. It stops at optimizers, to end any cycle."""

    def reduce_other(self, obj: Any) -> Any:
        return (tuple, ()) if isinstance(obj, torch.optim.Optimizer) else NotImplemented


class _ClassCopy(PickledValue):
    """A pickle of one of the caller's classes by value, for `class_copies`."""

    def __init__(self, cls: type, add_leaf: Callable[[Leaf], int]) -> None:
        self._cls = cls
        self._add_leaf = add_leaf
        self.named: list[str] = []
        super().__init__(cls, "a class")

    def add_leaf(self, leaf: Leaf) -> int:
        return self._add_leaf(leaf)

    def persistent_id(self, obj: Any) -> str | None:
        if obj is self._cls or not issubclass(type(obj), type) or not (token := class_tokens.received.get(obj)):
            return None
        self.named.append(token)
        return token

    def reduce_class(self, cls: type) -> Any:
        reduction = cloudpickle.Pickler.reducer_override(self, cls)
        if cls is not self._cls or reduction is NotImplemented:
            return reduction
        make, arguments, *rest = reduction
        return class_copies.blank_class, (class_tokens.received[cls], cls.__qualname__, make, arguments), *rest

    def reduce_function(self, function: types.FunctionType) -> Any:
        if function.__globals__ is vars(sys.modules["__main__"]):
            return class_copies.reduce_method(function)
        return super().reduce_function(function)


def _copy(cls: type, add_leaf: Callable[[Leaf], int]) -> _Copy:
    try:
        copy = _ClassCopy(cls, add_leaf)
    except TransferError:
        return _NO_COPY
    return copy.data, copy.named


def _small_copy(cls: type) -> _Copy:
    """It goes along in case the caller frees the class while the task runs."""
    if (copy := _small_copies.get(cls)) is None:
        copy = _copy(cls, _refuse_leaf)
        if len(copy[0]) > _LARGEST_CLASS_COPY:
            copy = _NO_COPY
        _small_copies.put(cls, copy)
    return copy


def _refuse_leaf(leaf: Leaf) -> int:
    raise TransferError("it holds a tensor or an array")


def _describe(obj: object) -> str:
    kind = type(obj)
    return f"an object of type {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")


_REBUILDERS = frozenset(
    {
        torch_reducers.with_class,
        torch_reducers.parameter,
        torch_reducers.fill_module,
        decode.tensor,
        decode.array,
        decode.known_class,
    }
)
