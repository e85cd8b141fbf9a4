"""The definitions that this worker has been sent, and which of them its globals and classes now reflect."""

import collections
import types
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gpupool._code.worker import generators, sent_code
from gpupool._code.worker.generators import Draw, WatchedGenerator
from gpupool._code.worker.main_module import MainModule
from gpupool._code.worker.variables import Variables, value_of
from gpupool._protocol.code import WHOLE_DICT, GlobalName
from gpupool._protocol.messages import Define, Run
from gpupool._protocol.payloads import Payload
from gpupool._serialize import by_value, class_tokens, decode
from gpupool._serialize.decode import LoadedTensors, Memory

_Functions = list["weakref.ref[types.FunctionType]"]


def _take(arrivals: list[Any], start: int) -> list[Any]:
    """What one unpickling has added. Another may be under way around it."""
    taken = arrivals[start:]
    del arrivals[start:]
    return taken


def _as_holder(function: Any) -> dict[str, Any]:
    return {getattr(function, "__name__", type(function).__name__): function}


def _holders(definition: Define, values: Any) -> dict[str, Any]:
    """By name, those of a definition's values that are captured."""
    if definition.class_token is not None:
        return _as_holder(values)
    if not definition.is_function:
        return {binding.target.name: value for binding, value in zip(definition.bindings, values, strict=True)}
    function, *joined = values
    holders = {binding.target.name: value for binding, value in zip(definition.bindings, joined, strict=True)}
    # That of a `submit` is a `partial` with the call's arguments.
    return holders | _as_holder(function if definition.is_shared_by_tasks else getattr(function, "func", function))


class WriteDetector:
    """Notices writes to some tensors, as far as torch's version counters do."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._counters = [(tensor, tensor._version) for tensor in tensors]

    def saw_write(self) -> bool:
        return any(tensor._version != old for tensor, old in self._counters)


class _LoadedFunction:
    """The unpickled definition of a task's function."""

    def __init__(self, values: tuple[Any, ...], watched: list[torch.Tensor]) -> None:
        self.function = values[0]
        # The values of the globals that share objects with it.
        self.joined = values[1:]
        self._writes = WriteDetector(watched)
        self._uses = 0

    def was_written(self) -> bool:
        """Checks after the 1st, 2nd, 4th, 8th... task, since a model has hundreds of tensors."""
        self._uses += 1
        return self._uses.bit_count() == 1 and self._writes.saw_write()


class DefinitionStore:
    """Keeps each definition until the caller says to forget it, and installs those that a task needs.

    To install one is to unpickle it, and assign its globals or fill in its class. It stays installed until another
    overwrites any of that. So each task sees the globals of its own call, in whatever order calls run.
    """

    def __init__(self, fetch: Callable[[Payload], list[Memory]], device: torch.device) -> None:
        """`fetch` brings a payload's buffers to the host or to `device`."""
        self._fetch = fetch
        self._device = device
        self._received: dict[int, Define] = {}
        self._installed: set[int] = set()
        self.variables = Variables(on_overwrite=self._installed.difference_update)
        # By a class's token: the id of the definition that last filled it in, and the class, which this keeps alive.
        self._classes: dict[str, tuple[int, type]] = {}
        # How many keepalives each global has, and the globals that have lost their last and are still here.
        self._keepalives: collections.Counter[GlobalName] = collections.Counter()
        self._abandoned: set[GlobalName] = set()
        # Whether `free_abandoned` is worth calling.
        self.has_abandoned = False
        class_tokens.is_held_by_caller = self._is_wanted_class
        class_tokens.is_forgotten = lambda token: token not in self._classes
        # By a definition's id: its function, and a watch on its tensors that are shared as read-only.
        self._functions: dict[int, _LoadedFunction] = {}
        self.read_only: dict[int, WriteDetector] = {}
        # The ids of the functions whose tensors several tasks use.
        self.with_tensors: set[int] = set()
        # The definitions of the last task to be prepared.
        self._wanted: tuple[int, ...] = ()
        self._refilled_classes: set[type] = set()

        self.main = MainModule(self.variables, self._wanted_globals, self._wanted_names)
        # By a definition's id: the script's named functions in it. Those of a task's item stay in `by_value`'s list.
        self._named_functions: dict[int, _Functions] = {}
        # By a definition's id: the random generators that it has captured.
        self.watched_generators: dict[int, list[WatchedGenerator]] = {}
        # The same for the function in the running task's item, with that function.
        self._generators_in_item: tuple[list[WatchedGenerator], Any] | None = None

    def define(self, definition: Define) -> None:
        self._received[definition.id] = definition
        if target := definition.keepalive_of:
            self._keepalives[target] += 1
            self._abandoned.discard(target)

    def received(self, id: int) -> Define:
        return self._received[id]

    def forget(self, id: int) -> None:
        """The globals that it has assigned keep their values, until they lose their keepalives."""
        if definition := self._received.pop(id, None):
            for binding in definition.bindings:
                self.variables.remove_dependent(binding.target, id)
            if (token := definition.class_token) in self._classes and self._classes[token][0] == id:
                del self._classes[token]
            if target := definition.keepalive_of:
                self._keepalives[target] -= 1
                if not self._keepalives[target]:
                    del self._keepalives[target]
                    self._abandoned.add(target)
                    self.has_abandoned = True
        self._unload(id)
        self._named_functions.pop(id, None)

    def free_abandoned(self) -> None:
        """Free the dicts and large globals that the caller has let go of, unless stored code uses them."""
        self.has_abandoned = False
        self.variables.show_hidden()
        if spaces := {target.namespace for target in self._abandoned if target.name == WHOLE_DICT}:
            self._abandoned = {target for target in self._abandoned if target.namespace not in spaces}
            self.variables.drop_namespaces(spaces)
        for target in self._abandoned - self.main.used_by_stored_code(ignoring=self._abandoned):
            self._abandoned.remove(target)
            self.variables.delete(target)
        self.main.reset()

    def unbind(self, module: object) -> None:
        """Have the globals that are bound to `module` loaded again by the next task that uses them."""
        self.variables.show_hidden()
        for target in self.variables.bound_to(module):
            self.variables.clear(target)

    def prepare(self, run: Run) -> Any:
        """Give the task the globals of its own call. Returns its function, if that is in a definition."""
        if self.variables.hidden:
            self.variables.show_hidden()
        if run.definitions != self._wanted:
            self._wanted = run.definitions
            self.main.reset()
        for target in run.deleted_globals:
            self.variables.delete(target)
        if not self._installed.issuperset(run.definitions):
            for id in run.definitions:
                if id not in self._installed:
                    self._install(self._received[id])
            self.main.reset()
        if self.variables.changed_by_caller or self._refilled_classes:
            self._clear_stale_caches()
        if run.looks_by_name:
            self.main.hide_leftovers()
        return None if run.function is None else self._functions[run.function].function

    def load(self, payload: Payload, memory: list[Memory], loaded: LoadedTensors | None) -> Any:
        """Unpickle a payload, which may refer to the classes in the last prepared task's definitions."""
        return decode.load(payload, memory, self._device, self._find_class, loaded)

    def watch_generators(self, function: Any) -> None:
        """Call it if any random generator has come. `function` is the item's own, if it has one, and may seed them."""
        arrived = _take(by_value.new_generators, 0)
        if function is not None:
            self._generators_in_item = generators.watch(arrived, _as_holder(function)), function

    def end_task(self, run: Run) -> list[Draw]:
        """Returns the captured random generators that the task has drawn from."""
        if by_value.new_named_functions:
            by_value.new_named_functions.clear()
        if not (self.watched_generators or self._generators_in_item):
            return []
        watched, function = self._generators_in_item or ([], None)
        self._generators_in_item = None
        watched += [one for id in run.definitions for one in self.watched_generators.get(id, ())]
        if not watched:
            return []
        if run.function in self._functions:
            function = self._functions[run.function].function
        code = [function, *map(value_of, self._wanted_globals()), *self._wanted_names().values()]
        # The steps of a stream are tasks with an action, and count as one.
        return [draw for one in watched if (draw := one.check(code, is_last=run.action is not None))]

    def wrote_to_read_only(self, run: Run) -> bool:
        """Whether the task wrote to read-only shared data in its definitions. If so, the next loads them afresh."""
        if not self.read_only:
            return False
        written = [id for id in run.definitions if id in self.read_only and self.read_only[id].saw_write()]
        for id in written:
            self._unload(id)
            for binding in self._received[id].bindings:
                self.variables.clear(binding.target)
        return bool(written)

    def wrote_to_map_function(self, run: Run) -> bool:
        """Whether a task has been seen to write to a tensor in the function that it shares with others."""
        return run.function is not None and self._functions[run.function].was_written()

    def _unload(self, id: int) -> None:
        self._functions.pop(id, None)
        self.with_tensors.discard(id)
        self.read_only.pop(id, None)
        self.watched_generators.pop(id, None)
        self._installed.discard(id)

    def _install(self, definition: Define) -> None:
        if definition.class_token is None:
            self._assign_globals(definition)
        else:
            self._fill_class(definition, definition.class_token)
        self._installed.add(definition.id)

    def _fill_class(self, definition: Define, token: str) -> None:
        if (known := class_tokens.lookup(token)) is not None:
            self._refilled_classes.add(known)
        if token in self._classes:
            self._installed.discard(self._classes[token][0])
        cls, _ = self._unpickle(definition)  # which changes the class in place, or makes it
        self._classes[token] = definition.id, cls

    def _assign_globals(self, definition: Define) -> None:
        variables = self.variables
        bindings = definition.bindings
        is_one_global = len(bindings) == 1 and not definition.is_function
        is_in_place = is_one_global and variables.is_current(bindings[0])
        if not is_in_place:
            for binding in bindings:
                if binding.must_overwrite or not variables.is_current(binding):
                    variables.clear(binding.target)  # first, so that old and new need not both fit
            for binding, value in zip(bindings, self._values_of_globals(definition), strict=True):
                variables.offer(binding, value)
        for binding in bindings:
            variables.add_dependent(binding.target, definition.id)

    def _values_of_globals(self, definition: Define) -> Any:
        """One for each binding. A function is unpickled only once, since its tasks must all call the same object."""
        if not definition.is_function:
            values, _ = self._unpickle(definition)
            return values
        if definition.id not in self._functions:
            values, tensors = self._unpickle(definition)
            watched = tensors.copies if definition.is_shared_by_tasks else []
            self._functions[definition.id] = _LoadedFunction(values, watched)
            if watched:
                self.with_tensors.add(definition.id)
        return self._functions[definition.id].joined

    def _unpickle(self, definition: Define) -> tuple[Any, LoadedTensors]:
        tensors = LoadedTensors()
        functions_before = len(by_value.new_named_functions)
        generators_before = len(by_value.new_generators)
        try:
            values = self.load(definition.payload, self._fetch(definition.payload), tensors)
        finally:
            self._named_functions[definition.id] = _take(by_value.new_named_functions, functions_before)
            arrived = _take(by_value.new_generators, generators_before)
        if arrived:
            self.watched_generators[definition.id] = generators.watch(arrived, _holders(definition, values))
        if tensors.read_only:
            self.read_only[definition.id] = WriteDetector(tensors.read_only)
        return values, tensors

    def _wanted_definitions(self) -> list[Define]:
        return [self._received[id] for id in self._wanted if id in self._received]

    def _is_wanted_class(self, token: str) -> bool:
        return token in self._classes and self._classes[token][0] in self._wanted

    def _wanted_globals(self) -> set[GlobalName]:
        return {binding.target for definition in self._wanted_definitions() for binding in definition.bindings}

    def _wanted_names(self) -> dict[str, Any]:
        """The running task's classes and functions that the caller's `__main__` holds under their own names."""
        functions = [function for id in self._wanted for function in self._named_functions.get(id, ())]
        found: list[Any] = [function() for function in (*functions, *by_value.new_named_functions)]
        for definition in self._wanted_definitions():
            if (
                definition.class_token
                and (cls := class_tokens.lookup(definition.class_token)) in by_value.named_classes
            ):
                found.append(cls)
        return {obj.__qualname__: obj for obj in found if obj is not None}

    def _clear_stale_caches(self) -> None:
        """Empty each `lru_cache` whose function can read a global or a class that the caller has changed."""
        changed = self.variables.changed_by_caller
        for function in list(by_value.cached_functions):
            if function.cache_info().currsize:
                reached = sent_code.reached_from([function])
                if not (changed.isdisjoint(reached.globals) and self._refilled_classes.isdisjoint(reached.objects)):
                    function.cache_clear()
        changed.clear()
        self._refilled_classes.clear()

    def _find_class(self, token: str) -> type:
        """A pickle may refer to a class whose definition comes later in the task's list."""
        if (known := class_tokens.lookup(token)) is not None:
            return known
        wanted = (self._received[id] for id in self._wanted)
        self._install(next(definition for definition in wanted if definition.class_token == token))
        return class_tokens.find(token)
