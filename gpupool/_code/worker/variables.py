"""The globals that the caller has sent this worker, and when each is overwritten."""

from collections.abc import Callable, Iterator
from typing import Any

from gpupool._code.fingerprint import digest
from gpupool._protocol.code import Binding, GlobalName, NamespaceId
from gpupool._serialize.by_value import drop_namespace, globals_of, sent_namespaces


def value_of(target: GlobalName) -> Any:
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
        # The `id` of each value that was bound. Holding the value would keep a task from freeing it.
        self._bound_ids: dict[GlobalName, int] = {}
        # The values that are out of their dicts for the running task.
        self.hidden: dict[GlobalName, Any] = {}
        # The last version of each that any call brought; and those where it has differed, until someone clears this.
        self._last_versions: dict[GlobalName, int] = {}
        self.changed_by_caller: set[GlobalName] = set()

    def is_current(self, binding: Binding) -> bool:
        return self._versions.get(binding.target) == binding.version

    def offer(self, binding: Binding, value: Any) -> None:
        """Assign `value`, unless that would undo what tasks have done to this same version.

        An equal value is replaced, since the new one shares objects with the rest of its definition.
        """
        target = binding.target
        if self._last_versions.get(target) != binding.version:
            self._last_versions[target] = binding.version
            self.changed_by_caller.add(target)
        if self.is_current(binding) and self._was_changed(target, value):
            self._changed_by_tasks.add(target)
        else:
            self.bind(target, value, binding.version if binding.outlasts_call else None)

    def bind(self, target: GlobalName, value: Any, version: int | None) -> None:
        self.clear(target)
        globals_of(target.namespace)[target.name] = value
        self._versions[target] = version
        self._bound_ids[target] = id(value)

    def clear(self, target: GlobalName) -> None:
        self._disown(target)
        globals_of(target.namespace).pop(target.name, None)

    def _disown(self, target: GlobalName) -> None:
        self._versions.pop(target, None)
        self._bound_ids.pop(target, None)
        self._changed_by_tasks.discard(target)
        self._on_overwrite(self._dependents.pop(target, set()))

    def delete(self, target: GlobalName) -> None:
        """The caller has deleted it. A value that only a task or the initializer put there stays."""
        if target in self._versions:
            self.clear(target)
            self.changed_by_caller.add(target)

    def drop_namespaces(self, spaces: set[NamespaceId]) -> None:
        """Forget these dicts without emptying them, since a stored function may still have one."""
        for target in [target for target in self._last_versions | self._versions if target.namespace in spaces]:
            self._disown(target)
            self._last_versions.pop(target, None)
            self.changed_by_caller.discard(target)
        for space in spaces:
            drop_namespace(space)

    def sent(self) -> list[GlobalName]:
        return list(self._versions)

    def is_as_sent(self, target: GlobalName) -> bool:
        """Whether it holds an object that came from the caller, and not one that a task has assigned."""
        namespace = globals_of(target.namespace)
        return target.name in namespace and self._bound_ids.get(target) == id(namespace[target.name])

    def stored(self) -> Iterator[Any]:
        """The values that tasks and the initializer have assigned."""
        sent_ids = set(self._bound_ids.values())
        for _, namespace in sent_namespaces():
            yield from [value for value in list(namespace.values()) if id(value) not in sent_ids]

    def hide(self, targets: list[GlobalName]) -> None:
        for target in targets:
            namespace = globals_of(target.namespace)
            if target.name in namespace:
                self.hidden[target] = namespace.pop(target.name)

    def show_hidden(self) -> None:
        """A task may have assigned one meanwhile, and that stands."""
        while self.hidden:
            target, value = self.hidden.popitem()
            globals_of(target.namespace).setdefault(target.name, value)

    def add_dependent(self, target: GlobalName, definition_id: int) -> None:
        self._dependents.setdefault(target, set()).add(definition_id)

    def remove_dependent(self, target: GlobalName, definition_id: int) -> None:
        self._dependents.get(target, set()).discard(definition_id)

    def bound_to(self, value: object) -> list[GlobalName]:
        return [target for target in self._versions if value_of(target) is value]

    def _was_changed(self, target: GlobalName, original: Any) -> bool:
        return target in self._changed_by_tasks or digest(value_of(target)) != digest(original)
