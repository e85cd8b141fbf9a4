"""Pickling any value, with its tensors and arrays left out of the pickle and listed beside it."""

import contextlib
import functools
import importlib
import io
import sys
import types
from collections.abc import Container
from typing import Any

import cloudpickle
import numpy as np
import torch

from gpupool._errors import TransferError, summarise
from gpupool._internals import of_torch
from gpupool._os.finalizers import WeakTable
from gpupool._protocol.payloads import PICKLE
from gpupool._serialize import class_tokens, decode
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
_copies: WeakTable[type, bytes] = WeakTable()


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
            return self.reduce_class(obj)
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
        if not class_tokens.is_held_by_caller(token) and (copy := _copy_of(cls)):
            return class_tokens.find_or_load, (token, copy)
        return decode.known_class, (token,)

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
    """A pickle of one of the caller's classes by value, and of the others that it names as usual."""

    def __init__(self, cls: type) -> None:
        self._cls = cls
        super().__init__(cls, "a class")

    def reduce_class(self, cls: type) -> Any:
        return cloudpickle.Pickler.reducer_override(self, cls) if cls is self._cls else super().reduce_class(cls)


def _copy_of(cls: type) -> bytes:
    """It goes with a value that an earlier task has stored. Empty for a class that is large, or will not pickle."""
    if _copies.get(cls) is None:
        _copies.put(cls, b"")  # first, to end any cycle of classes
        with contextlib.suppress(TransferError):
            copy = _ClassCopy(cls)
            if not copy.leaves and len(copy.data) <= _LARGEST_CLASS_COPY:
                _copies.put(cls, copy.data)
    return _copies.get(cls) or b""


def _describe(obj: object) -> str:
    kind = type(obj)
    return f"an object of type {kind.__module__}.{kind.__qualname__}".replace("builtins.", "")


_REBUILDERS = frozenset({torch_reducers.with_class, decode.tensor, decode.array, decode.known_class})
