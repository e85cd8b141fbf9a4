"""The definitions that this worker has been sent, and which of them its globals and classes now reflect."""

from collections.abc import Callable
from typing import Any

import torch

from gpupool._code.worker.variables import Variables
from gpupool._protocol.messages import Define, Run
from gpupool._protocol.payloads import Payload
from gpupool._serialize import class_tokens, decode
from gpupool._serialize.decode import LoadedTensors, Memory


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
        # By a class's token: the id of the definition that last filled it in.
        self._classes: dict[str, int] = {}
        # By a definition's id: its function, and a watch on its tensors that are shared as read-only.
        self._functions: dict[int, _LoadedFunction] = {}
        self._read_only: dict[int, WriteDetector] = {}
        # The definitions of the last task to be prepared.
        self._wanted: tuple[int, ...] = ()

    def define(self, definition: Define) -> None:
        self._received[definition.id] = definition

    def forget(self, id: int) -> None:
        """The globals that it has assigned keep their values."""
        if definition := self._received.pop(id, None):
            for binding in definition.bindings:
                self.variables.remove_dependent(binding.target, id)
        self._unload(id)

    def unbind(self, module: object) -> None:
        """Have the globals that are bound to `module` loaded again by the next task that uses them."""
        for target in self.variables.bound_to(module):
            self.variables.clear(target)

    def prepare(self, run: Run) -> Any:
        """Give the task the globals of its own call. Returns its function, if that is in a definition."""
        self._wanted = run.definitions
        for target in run.deleted_globals:
            self.variables.delete(target)
        if not self._installed.issuperset(run.definitions):
            for id in run.definitions:
                if id not in self._installed:
                    self._install(self._received[id])
        return None if run.function is None else self._functions[run.function].function

    def load(self, payload: Payload, memory: list[Memory], loaded: LoadedTensors | None) -> Any:
        """Unpickle a payload, which may refer to the classes in the last prepared task's definitions."""
        return decode.load(payload, memory, self._device, self._find_class, loaded)

    def wrote_to_read_only(self, run: Run) -> bool:
        """Whether the task wrote to read-only shared data in its definitions. If so, the next loads them afresh."""
        if not self._read_only:
            return False
        written = [id for id in run.definitions if id in self._read_only and self._read_only[id].saw_write()]
        for id in written:
            self._unload(id)
            for binding in self._received[id].bindings:
                self.variables.clear(binding.target)
        return bool(written)

    def wrote_to_map_function(self, run: Run) -> bool:
        """Whether a task has been seen to write to a tensor in the function that it shares with others."""
        if run.function is None:
            return False
        function = self._functions.get(run.function)
        return function is not None and function.was_written()

    def _unload(self, id: int) -> None:
        self._functions.pop(id, None)
        self._read_only.pop(id, None)
        self._installed.discard(id)

    def _install(self, definition: Define) -> None:
        if definition.class_token is None:
            self._assign_globals(definition)
        else:
            self._fill_class(definition, definition.class_token)
        self._installed.add(definition.id)

    def _fill_class(self, definition: Define, token: str) -> None:
        if token in self._classes:
            self._installed.discard(self._classes.pop(token))
        self._unpickle(definition)  # which changes the class in place, or makes it
        self._classes[token] = definition.id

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
        return self._functions[definition.id].joined

    def _unpickle(self, definition: Define) -> tuple[Any, LoadedTensors]:
        tensors = LoadedTensors()
        values = self.load(definition.payload, self._fetch(definition.payload), tensors)
        if tensors.read_only:
            self._read_only[definition.id] = WriteDetector(tensors.read_only)
        return values, tensors

    def _find_class(self, token: str) -> type:
        """A pickle may refer to a class whose definition comes later in the task's list."""
        if class_tokens.lookup(token) is None:
            wanted = (self._received[id] for id in self._wanted)
            self._install(next(definition for definition in wanted if definition.class_token == token))
        return class_tokens.find(token)
