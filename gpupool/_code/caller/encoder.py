"""From the user's function and arguments to what a worker is sent: a `Call`, and a payload for each item.

`Encoder` serves `submit` and its like, and `MapEncoder` one map. Each tries the cheapest encoding first.
"""

import contextvars
import functools
import pickle
import sys
import time
import types
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gpupool._code import introspect, reachable
from gpupool._code.caller import importable, reloads, task_context
from gpupool._code.caller.definitions import Definition
from gpupool._code.caller.globals_cache import Dependencies, GlobalsCache
from gpupool._code.caller.module_drift import ModuleFacts
from gpupool._code.caller.pickler import PickledCall, is_stateless
from gpupool._code.caller.placement import pickle_placed
from gpupool._code.caller.slow_globals import SlowGlobalsCheck
from gpupool._code.introspect import is_library
from gpupool._ids import new_id
from gpupool._options import ToDevice
from gpupool._protocol.code import GlobalName, ModuleFact
from gpupool._protocol.payloads import make
from gpupool._scheduler.model import DurationEstimate
from gpupool._serialize import encode
from gpupool._serialize.by_value import OwnFunction, WithConstants
from gpupool._serialize.encode import OutgoingPayload, Packer, TensorsValue, Unpacked
from gpupool._warnings import warn_without_raising

_FUNCTIONS = types.FunctionType, types.BuiltinFunctionType
_NO_ARGUMENTS = encode.pack_plain(())
_NO_CALL = encode.pack_plain((pickle.dumps(None),))


class Origin:
    """What the user called, and the state of the calling thread at that moment."""

    __slots__ = ("context", "context_variables", "estimate", "name")

    def __init__(self, name: str, estimate: DurationEstimate) -> None:
        self.name = name
        self.estimate = estimate
        self.context = task_context.capture()
        # A notebook finds the cell to print in through a context variable.
        self.context_variables = contextvars.copy_context()


class Call:
    """What all the tasks of one `submit` or `map` have in common. It keeps their definitions and classes alive."""

    __slots__ = (
        "classes",
        "definition_ids",
        "definitions",
        "deleted_globals",
        "function",
        "id",
        "looks_by_name",
        "module_facts",
        "origin",
    )

    def __init__(
        self, origin: Origin, dependencies: Dependencies | None = None, function: Definition | None = None
    ) -> None:
        self.id = new_id()
        self.origin = origin
        # A result names one by its token alone.
        self.classes: tuple[type, ...] = ()
        # The rest is what a `Run` carries under the same names.
        self.function: int | None = None
        self.definitions: tuple[Definition, ...] = ()
        self.deleted_globals: tuple[GlobalName, ...] = ()
        self.looks_by_name = False
        self.module_facts: tuple[ModuleFact, ...] = ()
        if dependencies is not None:
            self.classes = tuple(dependencies.classes)
            self.definitions = tuple(dependencies.definitions)
            self.deleted_globals = tuple(dependencies.deleted_globals)
            self.looks_by_name = dependencies.looks_by_name
            self.module_facts = tuple(dependencies.module_facts)
        if function is not None:
            self.function = function.id
            self.definitions += (function,)
        self.definition_ids = tuple([definition.id for definition in self.definitions])

    def empty_item(self) -> OutgoingPayload:
        """An item with no arguments, for a task that only needs this call's globals and modes."""
        return _NO_CALL if self.function is None else _NO_ARGUMENTS


class Submission(NamedTuple):
    """One call of a function, ready to be a task."""

    call: Call
    item: OutgoingPayload
    # Gives its warnings. That is a step of its own because a filter may turn them into errors, which belong to
    # whoever submitted it, whereas an error in encoding belongs to its future.
    warn: Callable[[], None]


def _is_cheap_to_pickle(function: Any) -> bool:
    """Whether it is a function that holds no tensor, nor any other state."""
    if type(function) is types.BuiltinFunctionType:
        return isinstance(function.__self__, types.ModuleType | None)
    return type(function) is types.FunctionType and is_stateless(function)


class Encoder:
    """Makes one pool's serialized copies of calls, and owns its globals cache. Any thread may use it."""

    def __init__(self, to_device: ToDevice, packer: Packer) -> None:
        self._to_device = to_device
        self.moves_arguments = bool(to_device)
        self.packer = packer
        self.globals_cache = GlobalsCache(packer, self._pickle_captured)
        self._has_warned_of_share_memory = False
        self._slow_globals = SlowGlobalsCheck()
        # By a function's name, so that each `submit` learns from the last.
        self._estimates: dict[str, DurationEstimate] = {}
        self._others: dict[ToDevice, Encoder] = {}

    def with_placement(self, to_device: ToDevice) -> "Encoder":
        """The pool's encoder for calls that have their own `to_device`. Each has its own copies of globals."""
        if to_device == self._to_device:
            return self
        return self._others.get(to_device) or self._others.setdefault(to_device, Encoder(to_device, self.packer))

    def close(self) -> None:
        self.globals_cache.close()
        for other in self._others.values():
            other.close()

    def origin(self, function: object) -> Origin:
        name = importable.describe(function)
        estimate = self._estimates.get(name) or self._estimates.setdefault(name, DurationEstimate())
        return Origin(name, estimate)

    def submission(
        self, origin: Origin, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> Submission:
        """Copy the call, and the globals that it uses, as they are now."""
        if not kwargs and (by_name := self._by_name(origin, function, args)):
            return by_name
        dependencies = Dependencies()
        began = time.perf_counter()
        call, item = self._encode(origin, function, args, kwargs, dependencies)
        seconds = time.perf_counter() - began

        def warn() -> None:
            reloads.watch.check_files(dependencies.modules)
            for one in dependencies.pickled_globals:
                what = f"the global {one.target.name!r}"
                self._slow_globals.check(one.target, what, one.value, one.pickled, one.seconds)
            self._slow_globals.check_closure(function, seconds)

        return make(Submission, (call, item, warn))

    def initializer(
        self, origin: Origin, function: Callable[..., Any], args: tuple[Any, ...]
    ) -> tuple[Call, OutgoingPayload]:
        dependencies = Dependencies()
        encoded = self._encode(origin, function, args, {}, dependencies)
        self.globals_cache.note_initializer(dependencies)
        return encoded

    def _by_name(self, origin: Origin, function: Any, args: tuple[Any, ...]) -> Submission | None:
        """An importable function needs none of our pickling, and nor do plain values and tensors as its arguments."""
        if type(function) not in _FUNCTIONS or importable.under_its_name(function) is not function:
            return None
        whole = pickle.dumps(function, 5), *args
        if encode.is_plain(whole):
            item = encode.pack_plain(whole)
        elif value := encode.as_tensors(whole, self.moves_arguments):
            item = self.packer.pack(value)
        else:
            return None
        facts = ModuleFacts()
        facts.add_named(function)
        call = Call(origin)
        call.module_facts = tuple(facts.facts)
        warn = functools.partial(reloads.watch.check_files, facts.modules)
        return make(Submission, (call, item, warn))

    def _encode(
        self,
        origin: Origin,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        dependencies: Dependencies,
    ) -> tuple[Call, OutgoingPayload]:
        """Any call at all. `dependencies` is empty, and is filled in."""
        what = f"the call of {origin.name}"
        value: Unpacked
        if not kwargs and (with_tensors := self._with_tensor_arguments(function, args, what)):
            pickled, value = with_tensors
        else:
            pickled = self.pickle_value((function, args, kwargs), what, function, (*args, *kwargs.values()))
            value = pickled
        if not (
            pickled.globals
            or pickled.classes
            or pickled.module_facts.modules
            or pickled.mentioned
            or pickled.looks_by_name
        ):
            return Call(origin), self.packer.pack(value)
        self.globals_cache.extend(dependencies, pickled, may_join=True)
        if not dependencies.joined:
            return Call(origin, dependencies), self.packer.pack(value)
        # Only a definition can assign globals, so the call becomes one, arguments and all.
        whole = functools.partial(function, *args, **kwargs)
        joint = self.pickle_with_joined(origin, dependencies, whole, whole, ())
        definition = Definition(joint, self.packer, tuple(dependencies.joined), is_function=True)
        return Call(origin, dependencies, definition), _NO_ARGUMENTS

    def _with_tensor_arguments(
        self, function: Any, args: tuple[Any, ...], what: str
    ) -> tuple[PickledCall, TensorsValue] | None:
        """The tensor fast path, for a function that holds nothing: its own pickle, and the whole call."""
        if not _is_cheap_to_pickle(function):
            return None
        value = encode.as_tensors(args, self.moves_arguments)
        if value is None or not value.leaves:
            return None
        pickled = PickledCall(function, what)
        if pickled.leaves:  # in its annotations
            return None
        pickled.leaves = value.leaves  # so that a global that shares memory with an argument is seen to
        value.data = pickled.data, *value.data
        return pickled, value

    def pickle_value(self, value: object, what: str, function: object, arguments: tuple[Any, ...]) -> PickledCall:
        """Pickle `value`, with the tensors of `function` and `arguments` bound for the device."""
        pickled = pickle_placed(value, what, self._to_device, function, arguments)
        self._warn_of_share_memory(pickled)
        return pickled

    def _pickle_captured(self, value: object, what: str) -> PickledCall:
        return self.pickle_value(value, what, None, ())

    def pickle_with_joined(
        self, origin: Origin, dependencies: Dependencies, value: object, function: object, arguments: tuple[Any, ...]
    ) -> PickledCall:
        """For a function's definition: a tuple of `value`, then each global that shares an object with it."""
        values = value, *dependencies.joined.values()
        return self.pickle_value(values, f"the function {origin.name}", function, arguments)

    def _warn_of_share_memory(self, pickled: PickledCall) -> None:
        if pickled.uses_share_memory and not self._has_warned_of_share_memory:
            self._has_warned_of_share_memory = True
            warn_without_raising(
                "a module or Parameter that share_memory() was called on is copied like any other, so the caller "
                "will not see a task's writes. For weights that all can write, use share(..., writable=True)."
            )


def _trainable_ids(pickled: PickledCall) -> set[int]:
    return {id(leaf) for leaf in pickled.leaves if getattr(leaf, "requires_grad", False)}


def _is_librarys(cls: type) -> bool:
    module = sys.modules.get(str(cls.__module__))
    return isinstance(module, types.ModuleType) and is_library(module)


def _members_of_code(code: Any) -> list[Any]:
    """A class that a library has made at run time may have the user's bases and methods."""
    if isinstance(code, type) and _is_librarys(code) and importable.under_its_name(code) is not code:
        return [*code.__bases__, *vars(code).values()]
    return reachable.members(code)


def _code_by_value_in(values: Iterable[object]) -> list[Any]:
    """The user's classes that travel by value, and one function for each piece of code that does.

    Nothing is pickled. A library's class is left out, since its instances may never name it, or be refused.
    """
    found: dict[object, Any] = {}
    for obj in reachable.code_in(values, _members_of_code):
        if type(obj) is types.FunctionType:
            found.setdefault((obj.__code__, id(obj.__globals__)), obj)
        elif not _is_librarys(obj):
            found[id(obj)] = obj
    return [obj for obj in found.values() if importable.under_its_name(obj) is not obj]


class MapEncoder:
    """Copies a map's function and its globals once, as definitions, and then one item at a time."""

    def __init__(self, encoder: Encoder, function: Any, constants: dict[int, object], name: str = "") -> None:
        """`constants` are the arguments that every item has in common, by position."""
        self._encoder = encoder
        self._origin = Origin(name or importable.describe(function), DurationEstimate())
        self._function = function
        self._constants = tuple(constants.values())
        # What a worker calls with each item.
        self._callable = WithConstants(function, constants) if constants else function

        self._dependencies = dependencies = Dependencies()
        pickled = self._pickle_function()
        encoder.globals_cache.extend(dependencies, pickled, may_join=True)
        if dependencies.joined:
            pickled = self._pickle_function()  # again, now with those globals

        # The trainable tensors that the function can reach, and the globals that hold any.
        self._trainable_ids = _trainable_ids(pickled)
        self._trainable_globals: dict[GlobalName, object] = {}
        for one in dependencies.pickled_globals:
            if ids := _trainable_ids(one.pickled):
                self._trainable_ids |= ids
                self._trainable_globals[one.target] = one.value

        bindings = tuple(dependencies.joined)
        self._definition = Definition(pickled, encoder.packer, bindings, is_function=True, is_shared_by_tasks=True)
        dependencies.pickled_globals.clear()
        # It is replaced by a larger one when an item brings code of its own.
        self.call = Call(self._origin, dependencies, self._definition)

    def add_code_in(self, items: Iterable[object]) -> None:
        """Copy the classes and globals of items that will be pickled later, so that they are as at the call."""
        code = _code_by_value_in(items)
        if code and not self._add_code(code):
            for one in code:
                self._add_code([one])

    def _add_code(self, code: list[Any]) -> bool:
        """Returns whether it could be pickled. If not, the items that need it fail in their turn."""
        try:
            self._extend(PickledCall(code, "the items' code"))
        except Exception:
            return False
        return True

    def _extend(self, pickled: PickledCall) -> None:
        with self._dependencies.all_or_nothing():
            self._encoder.globals_cache.extend(self._dependencies, pickled, may_join=False)
        self._dependencies.pickled_globals.clear()
        self.call = Call(self._origin, self._dependencies, self._definition)

    def warn(self) -> None:
        reloads.watch.check_files(self._dependencies.modules)

    def item(self, args: tuple[Any, ...], on_copied: Callable[[], None] | None) -> OutgoingPayload:
        """With `on_copied`, the bytes of `args` may be read later."""
        if encode.is_plain(args):
            return encode.pack_plain(args)
        if len(args) == 1 and (small := encode.pack_small_argument(args[0], self._encoder.moves_arguments)):
            return small
        value = encode.as_tensors(args, self._encoder.moves_arguments) or self._pickle_item(args)
        packer = self._encoder.packer
        return packer.pack(value) if on_copied is None else packer.pack_later(value, on_copied)

    def pickle_part(self, value: object, what: str) -> PickledCall:
        """For a value that travels in its own way. `call` then brings the code that it needs."""
        pickled = PickledCall(value, what)
        if not self._dependencies.covers(pickled):
            self._extend(pickled)
        return pickled

    def libraries(self) -> list[str]:
        """The installed modules that a worker would import for this call, also by way of the user's own."""
        names = sorted(self._dependencies.imports)
        for name in names:  # it grows meanwhile
            if name in sys.modules and introspect.is_users(name):
                for value in list(vars(sys.modules[name]).values()):
                    home = value.__name__ if type(value) is types.ModuleType else introspect.home_module(value)
                    if isinstance(home, str) and home not in names:
                        names.append(home)
        return [name for name in names if importable.is_library(name)]

    def _pickle_function(self) -> PickledCall:
        return self._encoder.pickle_with_joined(
            self._origin, self._dependencies, self._callable, self._function, self._constants
        )

    def _pickle_item(self, args: tuple[Any, ...]) -> PickledCall:
        what = f"an argument of {self._origin.name}"
        pickled = self._encoder.pickle_value(args, what, None, args)
        if self._trainable_ids and not self._trainable_ids.isdisjoint(map(id, pickled.leaves)):
            # An optimizer for the function's own model must find that model, so this item takes its own copy.
            whole = OwnFunction(self._callable, args, self._trainable_globals)
            pickled = self._encoder.pickle_value(whole, what, self._function, (*self._constants, *args))
        if not self._dependencies.covers(pickled):
            self._extend(pickled)
        return pickled
