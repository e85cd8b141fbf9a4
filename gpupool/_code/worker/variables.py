"""The globals that the caller has sent this worker, and when each is overwritten."""

from collections.abc import Callable
from typing import Any

from gpupool._code.fingerprint import digest
from gpupool._protocol.code import Binding, GlobalName
from gpupool._serialize.by_value import globals_of


class Variables:
    """What tasks store in a global lasts until the caller changes that global, or a call needs it tied to a tensor."""

    def __init__(self, on_overwrite: Callable[[set[int]], None]) -> None:
        """`on_overwrite` is told the parts that are no longer in force."""
        self._on_overwrite = on_overwrite
        # None where the value was only lent by one call.
        self._stamps: dict[GlobalName, int | None] = {}
        self._parts: dict[GlobalName, set[int]] = {}
        # Those that tasks are known to have changed.
        self._changed_here: set[GlobalName] = set()

    def has(self, one: Binding) -> bool:
        return self._stamps.get(one[0]) == one[1]

    def must_go(self, one: Binding) -> bool:
        return one[2] or not self.has(one)

    def delete(self, name: GlobalName) -> None:
        if name in self._stamps:
            self.clear(name)

    def clear(self, name: GlobalName) -> None:
        self._stamps.pop(name, None)
        self._changed_here.discard(name)
        self._on_overwrite(self._parts.pop(name, set()))
        globals_of(name[0]).pop(name[1], None)

    def offer(self, one: Binding, value: Any) -> None:
        name, stamp, _, lasts = one
        if self.has(one) and (name in self._changed_here or not self._is_still(name, value)):
            self._changed_here.add(name)
        else:
            self.bind(name, value, stamp if lasts else None)

    def bind(self, name: GlobalName, value: Any, version: int | None) -> None:
        self.clear(name)
        globals_of(name[0])[name[1]] = value
        self._stamps[name] = version

    def rely_on(self, name: GlobalName, part: int) -> None:
        self._parts.setdefault(name, set()).add(part)

    def release(self, names: list[GlobalName], part: int) -> None:
        for name in names:
            self._parts.get(name, set()).discard(part)

    def names_of(self, value: object) -> list[GlobalName]:
        return [name for name in self._stamps if globals_of(name[0]).get(name[1]) is value]

    @staticmethod
    def _is_still(name: GlobalName, value: Any) -> bool:
        return digest(globals_of(name[0]).get(name[1])) == digest(value)
