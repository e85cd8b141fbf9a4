"""From the user's function and arguments to what a worker is sent."""

import contextvars
import functools
import pickle
import time
import types
from collections.abc import Callable
from typing import Any

from gpupool._code.caller import importable, reloads, task_context
from gpupool._code.caller.definitions import Definition
from gpupool._code.caller.globals_cache import GlobalsCache, Scope
from gpupool._code.caller.module_drift import ModuleFacts
from gpupool._code.caller.pickler import PickledCall
from gpupool._code.caller.slow_globals import Costs
from gpupool._ids import new_id
from gpupool._scheduler.model import DurationEstimate
from gpupool._serialize import encode
from gpupool._serialize.by_value import OwnFunction, WithConstants
from gpupool._serialize.encode import OutgoingPayload, Packer, TensorsValue, Unpacked
from gpupool._serialize.to_device import DevicePlacement
from gpupool._warnings import warn_without_raising

_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType
_NO_ARGUMENTS = encode.pack_plain(())
_NO_CALL = encode.pack_plain((pickle.dumps(None),))


class Origin:
    """What the user called, and the state of the calling thread at that moment."""

    __slots__ = ("context", "context_variables", "estimate", "name")

    def __init__(self, name: str, estimate: DurationEstimate) -> None:
        self.name, self.estimate = name, estimate
        self.context = task_context.capture()
        # A notebook finds the cell to print in through a context variable.
        self.context_variables = contextvars.copy_context()


class Call:
    """What all the tasks of one `submit` or `map` have in common."""

    __slots__ = ("definition_ids", "definitions", "deleted_globals", "function", "id", "module_facts", "origin")

    def __init__(self, origin: Origin, scope: Scope | None, function: Definition | None) -> None:
        self.id, self.origin = new_id(), origin
        self.function = function.id if function else None
        self.definitions = (*(scope.parts if scope else ()), *([function] if function else ()))
        self.definition_ids = tuple([part.id for part in self.definitions])
        self.deleted_globals = tuple(scope.deleted) if scope else ()
        self.module_facts = tuple(scope.expected) if scope else ()

    def empty_item(self) -> OutgoingPayload:
        """An item with no arguments, for a task that only needs this call's globals and modes."""
        return _NO_CALL if self.function is None else _NO_ARGUMENTS


def _is_stateless(function: Any) -> bool:
    """Whether it is a function that holds no tensor, nor anything else that is costly to pickle."""
    if type(function) is types.BuiltinFunctionType:
        return isinstance(function.__self__, types.ModuleType | None)
    if type(function) is not types.FunctionType:
        return False
    has_state = function.__closure__ or vars(function) or function.__kwdefaults__
    return not has_state and encode.is_plain(function.__defaults__)


class Encoder:
    """One pool's way of taking snapshots. Any thread may use it."""

    def __init__(self, to_device: bool, packer: Packer) -> None:
        self.packer = packer
        self.globals_cache = GlobalsCache(self.packer, self._inspect)
        self._warned_of_sharing = False
        self.to_device = to_device
        self._costs = Costs()
        self._estimates: dict[str, DurationEstimate] = {}

    def close(self) -> None:
        self.globals_cache.close()

    def origin(self, function: object) -> Origin:
        name = importable.describe(function)
        return Origin(name, self._estimates.get(name) or self._estimates.setdefault(name, DurationEstimate()))

    def draft(self, value: object, what: str, function: object, arguments: tuple[Any, ...]) -> PickledCall:
        """Pickle `value`, with the tensors of `function` and `arguments` bound for the device."""
        landing = DevicePlacement()
        if self.to_device:
            landing.add_function(function)
            landing.add_arguments(arguments)
        draft = PickledCall(landing.around(value), what, landing.tensors, landing.optimizers)
        self._inspect(draft)
        return draft

    def _inspect(self, draft: PickledCall) -> None:
        if draft.has_torchs_sharing and not self._warned_of_sharing:
            self._warned_of_sharing = True
            warn_without_raising(
                "a module or Parameter that share_memory() was called on is copied like any other, so the caller "
                "will not see a task's writes. For weights that all can write, use share(..., writable=True)."
            )

    def initializer(
        self, origin: Origin, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> tuple[Call, OutgoingPayload]:
        return self.single(origin, function, args, {}, Scope())

    def single(
        self, origin: Origin, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], scope: Scope
    ) -> tuple[Call, OutgoingPayload]:
        """`scope` is empty, and is filled in."""
        what = f"the call of {origin.name}"
        simple = None if kwargs else self._without_pickling_arguments(function, args, what)
        if simple is None:
            draft = self.draft((function, args, kwargs), what, function, (*args, *kwargs.values()))
            value: Unpacked = draft
        else:
            draft, value = simple
        if not (draft.globals or draft.classes or draft.expected.modules):
            return Call(origin, None, None), self.packer.pack(value)
        self.globals_cache.extend(scope, draft, may_join=True)
        if not scope.joined:
            return Call(origin, scope, None), self.packer.pack(value)
        whole = functools.partial(function, *args, **kwargs)
        part = Definition(
            self.joint_draft(origin, scope, whole, whole, ()), self.packer, tuple(scope.joined), is_function=True
        )
        return Call(origin, scope, part), _NO_ARGUMENTS

    def _without_pickling_arguments(
        self, function: Any, args: tuple[Any, ...], what: str
    ) -> tuple[PickledCall, TensorsValue] | None:
        """For a function that holds nothing, with tensors as arguments: its own pickle, and the whole call."""
        value = encode.as_tensors(args, self.to_device) if _is_stateless(function) else None
        if value is None or not value.leaves:
            return None
        draft = PickledCall(function, what)
        if draft.leaves:  # in its annotations
            return None
        draft.leaves = value.leaves  # so that a global that shares memory with an argument is seen to
        value.data = draft.data, *value.data
        return draft, value

    def _by_name(
        self, origin: Origin, function: Any, args: tuple[Any, ...]
    ) -> tuple[Call, OutgoingPayload, Callable[[], None]] | None:
        """An importable function needs none of our pickling, and nor do plain values and tensors as its arguments."""
        if type(function) not in _FUNCTIONS or importable.under_its_name(function) is not function:
            return None
        whole = pickle.dumps(function, 5), *args
        if encode.is_plain(whole):
            item = encode.pack_plain(whole)
        elif value := encode.as_tensors(whole, self.to_device):
            item = self.packer.pack(value)
        else:
            return None
        expected = ModuleFacts()
        expected.add_named(function)
        call = Call(origin, None, None)
        call.module_facts = tuple(expected.values)
        return call, item, functools.partial(reloads.watch.check_files, expected.modules)

    def submission(
        self, origin: Origin, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Call, OutgoingPayload, Callable[[], None]]:
        """Also returns what gives this call's warnings, which a filter may turn into errors."""
        if not kwargs and (quick := self._by_name(origin, function, args)):
            return quick
        scope, began = Scope(), time.perf_counter()
        call, item = self.single(origin, function, args, kwargs, scope)
        seconds = time.perf_counter() - began

        def warn() -> None:
            reloads.watch.check_files(scope.modules)
            for one in scope.readings:
                self._costs.check(one.name, f"the global {one.name[1]!r}", one.draft, one.seconds)
            self._costs.check_closure(function, seconds)

        return call, item, warn

    def joint_draft(
        self, origin: Origin, scope: Scope, value: object, function: object, arguments: tuple[Any, ...]
    ) -> PickledCall:
        return self.draft((value, *scope.joined.values()), f"the function {origin.name}", function, arguments)


def _weights(draft: PickledCall) -> set[int]:
    return {id(leaf) for leaf in draft.leaves if getattr(leaf, "requires_grad", False)}


class MapEncoder:
    """Looks at a map's function and its globals once, and then at one item at a time."""

    def __init__(self, encoder: Encoder, function: Callable[..., Any], constants: dict[int, object]) -> None:
        """`constants` are the arguments that every item has in common, by position."""
        self._encoder, self._scope = encoder, Scope()
        self._origin = Origin(importable.describe(function), DurationEstimate())
        self._function = WithConstants(function, constants) if constants else function
        what = self._origin, self._scope, self._function, function, tuple(constants.values())
        draft = encoder.joint_draft(*what)
        encoder.globals_cache.extend(self._scope, draft, may_join=True)
        if self._scope.joined:
            draft = encoder.joint_draft(*what)
        self._trainable = [(one.name, one.value, ids) for one in self._scope.readings if (ids := _weights(one.draft))]
        self._weights = _weights(draft).union(*(ids for _, _, ids in self._trainable))
        self._part = Definition(
            draft, encoder.packer, tuple(self._scope.joined), is_function=True, is_shared_by_tasks=True
        )
        self._scope.readings.clear()
        self._landing = function, tuple(constants.values())
        # It grows when an item brings code of its own.
        self.call = Call(self._origin, self._scope, self._part)

    def warn(self) -> None:
        reloads.watch.check_files(self._scope.modules)

    def item(self, args: tuple[Any, ...], on_copied: Callable[[], None] | None) -> OutgoingPayload:
        """With `on_copied`, the bytes of `args` may be read later."""
        if encode.is_plain(args):
            return encode.pack_plain(args)
        value = encode.as_tensors(args, self._encoder.to_device) or self._draft(args)
        packer = self._encoder.packer
        return packer.pack(value) if on_copied is None else packer.pack_later(value, on_copied)

    def _draft(self, args: tuple[Any, ...]) -> PickledCall:
        what = f"an argument of {self._origin.name}"
        draft = self._encoder.draft(args, what, None, args)
        if self._weights and not self._weights.isdisjoint(map(id, draft.leaves)):
            # An optimizer for the function's own model must find that model, so this item takes its own copy.
            function, constants = self._landing
            whole = OwnFunction(self._function, args, {name: value for name, value, _ in self._trainable})
            draft = self._encoder.draft(whole, what, function, (*constants, *args))
        if not self._scope.covers(draft):
            self._encoder.globals_cache.extend(self._scope, draft, may_join=False)
            self._scope.readings.clear()
            self.call = Call(self._origin, self._scope, self._part)
        return draft
