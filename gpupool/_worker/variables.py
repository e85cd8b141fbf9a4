"""The globals that the caller has sent this worker, and when each is overwritten."""

from collections.abc import Callable
from typing import Any

from gpupool._common.digests import digest
from gpupool._common.functions import globals_of
from gpupool._common.messages import Global, Name


class Variables:
    """What tasks store in a global lasts until the caller changes that global, or a call needs it tied to a tensor."""

    def __init__(self, on_overwrite: Callable[[set[int]], None]) -> None:
        """`on_overwrite` is told the parts that are no longer in force."""
        self._on_overwrite = on_overwrite
        # None where the value was only lent by one call.
        self._stamps: dict[Name, int | None] = {}
        self._parts: dict[Name, set[int]] = {}
        # Those that tasks are known to have changed.
        self._changed_here: set[Name] = set()

    def has(self, one: Global) -> bool:
        return self._stamps.get(one[0]) == one[1]

    def must_go(self, one: Global) -> bool:
        return one[2] or not self.has(one)

    def delete(self, name: Name) -> None:
        if name in self._stamps:
            self.clear(name)

    def clear(self, name: Name) -> None:
        self._stamps.pop(name, None)
        self._changed_here.discard(name)
        self._on_overwrite(self._parts.pop(name, set()))
        globals_of(name[0]).pop(name[1], None)

    def offer(self, one: Global, value: Any) -> None:
        name, stamp, _, lasts = one
        if self.has(one) and (name in self._changed_here or not self._is_still(name, value)):
            self._changed_here.add(name)
        else:
            self.bind(name, value, stamp if lasts else None)

    def bind(self, name: Name, value: Any, stamp: int | None) -> None:
        self.clear(name)
        globals_of(name[0])[name[1]] = value
        self._stamps[name] = stamp

    def rely_on(self, name: Name, part: int) -> None:
        self._parts.setdefault(name, set()).add(part)

    def release(self, names: list[Name], part: int) -> None:
        for name in names:
            self._parts.get(name, set()).discard(part)

    def names_of(self, value: object) -> list[Name]:
        return [name for name in self._stamps if globals_of(name[0]).get(name[1]) is value]

    @staticmethod
    def _is_still(name: Name, value: Any) -> bool:
        return digest(globals_of(name[0]).get(name[1])) == digest(value)
