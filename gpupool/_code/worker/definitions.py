"""The parts that this worker has been sent, and which of them its globals and classes now reflect."""

from collections.abc import Callable
from typing import Any

import torch

from gpupool._code.worker.variables import Variables
from gpupool._protocol.messages import Define, Run
from gpupool._protocol.payloads import Payload
from gpupool._serialize import class_tokens, decode
from gpupool._serialize.decode import LoadedTensors, Memory


class WriteDetector:
    """Notices the writes that torch's version counters do."""

    def __init__(self, tensors: list[torch.Tensor]) -> None:
        self._versions = [(tensor, tensor._version) for tensor in tensors]

    def saw_write(self) -> bool:
        return any(tensor._version != old for tensor, old in self._versions)


class _Function:
    """A map's function as loaded here, then any globals that share objects with it."""

    def __init__(self, values: tuple[Any, ...], tensors: list[torch.Tensor]) -> None:
        self.values = values
        self._versions = WriteDetector(tensors)
        self._uses = 0

    def was_written(self) -> bool:
        """Looks after the 1st, 2nd, 4th, 8th... task, since a model has hundreds of tensors."""
        self._uses += 1
        return self._uses.bit_count() == 1 and self._versions.saw_write()


class DefinitionStore:
    def __init__(self, fetch: Callable[[Payload], list[Memory]], device: torch.device) -> None:
        """`fetch` brings a payload's buffers to the host or to `device`."""
        self._fetch = fetch
        self._device = device
        self._defined: dict[int, Define] = {}
        # Parts that are in force, and by token, the one that last set each class.
        self._current: set[int] = set()
        self._classes: dict[str, int] = {}
        self.variables = Variables(on_overwrite=self._current.difference_update)
        self._functions: dict[int, _Function] = {}
        self._snapshots: dict[int, WriteDetector] = {}
        self._wanted: tuple[int, ...] = ()

    def define(self, part: Define) -> None:
        self._defined[part.id] = part

    def forget(self, id: int) -> None:
        if part := self._defined.pop(id, None):
            self.variables.release([one[0] for one in part.bindings], id)
        self._unload(id)

    def _unload(self, id: int) -> None:
        self._functions.pop(id, None)
        self._snapshots.pop(id, None)
        self._current.discard(id)

    def unbind(self, module: object) -> None:
        """Have the globals that are bound to `module` loaded again by the next task that uses them."""
        for name in self.variables.names_of(module):
            self.variables.clear(name)

    def prepare(self, run: Run) -> Any:
        """Give the task the globals of its own call. Returns its function, if that is a part."""
        self._wanted = run.definitions
        for name in run.deleted_globals:
            self.variables.delete(name)
        if not self._current.issuperset(run.definitions):
            for id in run.definitions:
                if id not in self._current:
                    self._install(self._defined[id])
        return None if run.function is None else self._functions[run.function].values[0]

    def wrote_to_read_only(self, run: Run) -> bool:
        """If so, the next task gets the snapshot afresh."""
        if not self._snapshots:
            return False
        spoiled = [id for id in run.definitions if id in self._snapshots and self._snapshots[id].saw_write()]
        for id in spoiled:
            self._unload(id)
            for one in self._defined[id].bindings:
                self.variables.clear(one[0])
        return bool(spoiled)

    def wrote_to_map_function(self, run: Run) -> bool:
        function = self._functions.get(run.function or 0)
        return function is not None and function.was_written()

    def load(self, payload: Payload, memory: list[Memory], loaded: LoadedTensors | None) -> Any:
        return decode.load(payload, memory, self._device, self._find_class, loaded)

    def _install(self, part: Define) -> None:
        variables = self.variables
        if part.class_token is not None:
            self._current.discard(self._classes.pop(part.class_token, 0))
        is_alone = len(part.bindings) == 1 and not part.is_function
        if not (is_alone and variables.has(part.bindings[0])):
            for one in filter(variables.must_go, part.bindings):
                variables.clear(one[0])  # first, so that old and new need not both fit
            values = self._values(part)
            for one, value in zip(part.bindings, values[part.is_function :] if part.bindings else (), strict=True):
                variables.offer(one, value)
        for one in part.bindings:
            variables.rely_on(one[0], part.id)
        if part.class_token is not None:
            self._classes[part.class_token] = part.id
        self._current.add(part.id)

    def _values(self, part: Define) -> Any:
        if part.id in self._functions:
            return self._functions[part.id].values
        loaded = LoadedTensors()
        values = self.load(part.payload, self._fetch(part.payload), loaded)
        if loaded.read_only:
            self._snapshots[part.id] = WriteDetector(loaded.read_only)
        if part.is_function:
            self._functions[part.id] = _Function(values, loaded.copies if part.is_shared_by_tasks else [])
        return values

    def _find_class(self, token: str) -> type:
        if class_tokens.lookup(token) is None:
            self._install(next(part for id in self._wanted if (part := self._defined[id]).class_token == token))
        return class_tokens.find(token)
