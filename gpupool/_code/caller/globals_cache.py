"""The caller's globals and classes, as the workers were last told them.

Each global has a part of its own, which it keeps until the caller rebinds it or its content differs.
That part's id is the global's stamp, and a worker overwrites a name for a new stamp. Globals that share
an object (a model and its optimizer) also make one part together, so that they still share it there.
"""

import threading
import types
import weakref
from collections.abc import Callable
from typing import Any, NamedTuple

from gpupool._code.caller.definitions import Definition
from gpupool._code.caller.pickler import ClassByValue, Marks, PickledCall
from gpupool._code.caller.slow_globals import timed_draft
from gpupool._protocol.code import Binding, GlobalName, ModuleFact
from gpupool._serialize import class_tokens
from gpupool._serialize.encode import ATOMS, Packer

_ABSENT = object()


class _CachedGlobal(NamedTuple):
    namespace: dict[str, Any]
    value: Callable[[], object]
    part: Definition

    def stands(self, name: GlobalName) -> bool:
        value = self.value()
        died = value is None and isinstance(self.value, weakref.ref)
        return not died and self.namespace.get(name[1], _ABSENT) is value


def _reference(value: object) -> Callable[[], object]:
    """Weak where it can be, so that `del model` frees the model."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class Reading(NamedTuple):
    """One look at a global that may hold anything."""

    name: GlobalName
    value: object
    part: Definition
    draft: PickledCall
    seconds: float


class Scope:
    """All that a call needs beside its own pickle, in the order to load it."""

    def __init__(self) -> None:
        self.parts: list[Definition] = []
        self.deleted: list[GlobalName] = []
        self.seen: set[GlobalName | type] = set()
        # Globals that the call's functions assign to.
        self.assigned: set[GlobalName] = set()
        # Globals that share objects with the call itself, and must be pickled with it.
        self.joined: dict[Binding, object] = {}
        self.expected: dict[ModuleFact, None] = {}
        self.modules: set[str] = set()
        # These hold the user's objects, so whoever keeps the scope takes them away.
        self.readings: list[Reading] = []

    def covers(self, draft: PickledCall) -> bool:
        return self.seen.issuperset(draft.globals) and self.seen.issuperset(draft.classes)


def _sharing(marks: list[Marks]) -> list[tuple[list[int], bool]]:
    """Groups of indices that are connected by a common mark, and whether a tensor or array is among those."""
    groups: list[tuple[list[int], bool, Marks]] = []
    for index, own in enumerate(marks):
        members, firm, merged, apart = [index], False, own, []
        for group in groups:
            others, was_firm, theirs = group
            by_storage = not theirs.storages.isdisjoint(own.storages)
            if by_storage or not theirs.objects.isdisjoint(own.objects):
                members, firm = others + members, firm or was_firm or by_storage
                merged = Marks(merged.objects | theirs.objects, merged.storages | theirs.storages)
            else:
                apart.append(group)
        groups = [*apart, (members, firm, merged)]
    return [(members, firm) for members, firm, _ in groups]


class GlobalsCache:
    def __init__(self, packer: Packer, inspect: Callable[[PickledCall], None]) -> None:
        """`inspect` is shown every draft of a global."""
        self._packer, self._inspect = packer, inspect
        self._lock = threading.RLock()
        self._bindings: dict[GlobalName, _CachedGlobal] = {}
        self._groups: dict[tuple[Binding, ...], Definition] = {}
        # Held strongly: a worker may return an instance long after the call that sent the class.
        self._classes: dict[type, Definition] = {}
        self._ever_sent: set[GlobalName] = set()

    def close(self) -> None:
        self._bindings, self._groups, self._classes = {}, {}, {}

    def extend(self, scope: Scope, root: PickledCall, may_join: bool) -> None:
        """Add to `scope` whatever `root` uses that is not there yet, as it is now."""
        with self._lock:
            found, class_parts = self._gather(scope, root)
            marks = [one.draft.marks() for one in found]
            if may_join and any(map(any, marks)):
                marks.append(root.marks())
            code: list[Definition] = []
            data: list[Definition] = []
            for members, firm in _sharing(marks):
                group = sorted((found[index] for index in members if index < len(found)), key=lambda one: one.name[1])
                if len(group) < len(members):
                    for one in group:
                        scope.joined[Binding(one.name, one.part.id, firm, one.name in scope.assigned)] = one.value
                elif len(group) > 1:
                    data.append(self._group_part(group, firm))
                else:
                    (data if any(marks[members[0]]) else code).append(group[0].part)
            # Unpickling data may run the user's code, which needs its own globals; later finds are those.
            scope.parts += [*code, *class_parts, *reversed(data)]
            scope.readings += found

    def _gather(self, scope: Scope, root: PickledCall) -> tuple[list[Reading], list[Definition]]:
        found: list[Reading] = []
        class_parts: list[Definition] = []
        drafts = [root]
        for draft in drafts:
            scope.expected.update(dict.fromkeys(draft.expected.values))
            scope.modules |= draft.expected.modules
            scope.assigned |= draft.assigned
            for cls in draft.classes:
                if cls not in scope.seen:
                    scope.seen.add(cls)
                    drafts.append(PickledCall(ClassByValue(cls), f"the class {cls.__qualname__}"))
                    class_parts.append(self._class_part(cls, drafts[-1]))
            for name, namespace in draft.globals.items():
                if name not in scope.seen:
                    scope.seen.add(name)
                    if one := self._look_at(name, namespace, scope):
                        found.append(one)
                        drafts.append(one.draft)
        return found, class_parts

    def _look_at(self, name: GlobalName, namespace: dict[str, Any], scope: Scope) -> Reading | None:
        value = namespace.get(name[1], _ABSENT)
        if value is _ABSENT:
            if name in self._ever_sent:
                scope.deleted.append(name)
            return None
        binding = self._bindings.get(name)
        # `%run` and test runners replace `__main__`, so one name may be in several dicts.
        part = binding.part if binding and binding.namespace is namespace and binding.stands(name) else None
        is_constant = type(value) in ATOMS or type(value) is types.ModuleType
        if part is not None and is_constant:
            scope.parts.append(part)
            return None
        draft, seconds = timed_draft(value, f"the global {name[1]!r}")
        self._inspect(draft)
        if part is None or not part.holds(draft, self._packer):
            del binding, part
            self._drop_stale(name)  # first, so that the new snapshot can have the old one's memory
            part = Definition(draft, self._packer, alone=name)
            self._bindings[name] = _CachedGlobal(namespace, _reference(value), part)
            self._ever_sent.add(name)
        if is_constant:
            scope.parts.append(part)
            return None
        return Reading(name, value, part, draft, seconds)

    def _drop_stale(self, changed: GlobalName) -> None:
        self._bindings = {name: old for name, old in self._bindings.items() if name != changed and old.stands(name)}
        stamps = {binding.part.id for binding in self._bindings.values()}
        self._groups = {key: part for key, part in self._groups.items() if all(one[1] in stamps for one in key)}

    def _class_part(self, cls: type, draft: PickledCall) -> Definition:
        part = self._classes.get(cls)
        if part is None or not part.holds(draft, self._packer):
            part = self._classes[cls] = Definition(draft, self._packer, token=class_tokens.token_of(cls))
        return part

    def _group_part(self, group: list[Reading], firm: bool) -> Definition:
        key = tuple(Binding(one.name, one.part.id, firm, True) for one in group)
        if key not in self._groups:
            self._groups[key] = Definition(
                PickledCall(tuple(one.value for one in group), "the globals"), self._packer, key
            )
        return self._groups[key]
