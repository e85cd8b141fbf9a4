"""The globals that the caller has sent this worker, and when each is overwritten."""

from collections.abc import Callable
from typing import Any

from gpupool._code.fingerprint import digest
from gpupool._protocol.code import Binding, GlobalName
from gpupool._serialize.by_value import globals_of


def _value_of(target: GlobalName) -> Any:
    return globals_of(target.namespace).get(target.name)


class Variables:
    """Assigns and deletes those globals, and knows which version of each is in place.

    What tasks store in a global lasts until the caller changes that global, or a call needs it to share a tensor.
    """

    def __init__(self, on_overwrite: Callable[[set[int]], None]) -> None:
        """`on_overwrite` is told the ids of the definitions that would have to be installed again."""
        self._on_overwrite = on_overwrite
        # None where the value was for one call only.
        self._versions: dict[GlobalName, int | None] = {}
        # The ids of the installed definitions that rely on each global's present value.
        self._dependents: dict[GlobalName, set[int]] = {}
        # Those that tasks are known to have changed.
        self._changed_by_tasks: set[GlobalName] = set()

    def is_current(self, binding: Binding) -> bool:
        return self._versions.get(binding.target) == binding.version

    def offer(self, binding: Binding, value: Any) -> None:
        """Assign `value`, unless that would undo what tasks have done to this same version.

        An equal value is replaced, since the new one shares objects with the rest of its definition.
        """
        target = binding.target
        if self.is_current(binding) and self._was_changed(target, value):
            self._changed_by_tasks.add(target)
        else:
            self.bind(target, value, binding.version if binding.outlasts_call else None)

    def bind(self, target: GlobalName, value: Any, version: int | None) -> None:
        self.clear(target)
        globals_of(target.namespace)[target.name] = value
        self._versions[target] = version

    def clear(self, target: GlobalName) -> None:
        self._versions.pop(target, None)
        self._changed_by_tasks.discard(target)
        self._on_overwrite(self._dependents.pop(target, set()))
        globals_of(target.namespace).pop(target.name, None)

    def delete(self, target: GlobalName) -> None:
        """The caller has deleted it. A value that only a task or the initializer put there stays."""
        if target in self._versions:
            self.clear(target)

    def add_dependent(self, target: GlobalName, definition_id: int) -> None:
        self._dependents.setdefault(target, set()).add(definition_id)

    def remove_dependent(self, target: GlobalName, definition_id: int) -> None:
        self._dependents.get(target, set()).discard(definition_id)

    def bound_to(self, value: object) -> list[GlobalName]:
        return [target for target in self._versions if _value_of(target) is value]

    def _was_changed(self, target: GlobalName, original: Any) -> bool:
        return target in self._changed_by_tasks or digest(_value_of(target)) != digest(original)
