"""The caller's globals and classes, as the workers were last told them.

A global keeps its part until the caller rebinds it or its content differs, and a worker overwrites
a name only for a new part. Globals that share an object (a model and its optimizer) make one part.
"""

import threading
import types
import weakref
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from gpupool._common import classes
from gpupool._common.arena import Arena
from gpupool._common.codec import ATOMS
from gpupool._common.messages import Expectation, Name
from gpupool._parent.costs import timed_draft
from gpupool._parent.drafts import CallDraft, Definition
from gpupool._parent.parts import Part

_ABSENT = object()


class _Binding(NamedTuple):
    namespace: dict[str, Any]
    value: Callable[[], object]
    part: Part

    def is_of(self, name: Name, namespace: dict[str, Any]) -> bool:
        """`%run` and test runners replace `__main__`, so one name may be in several dicts."""
        return self.namespace is namespace and self.stands(name)

    def stands(self, name: Name) -> bool:
        value = self.value()
        return self.namespace.get(name[1], _ABSENT) is value and not (
            value is None and isinstance(self.value, weakref.ref)
        )


def _reference(value: object) -> Callable[[], object]:
    """Weak where it can be, so that `del model` frees the model."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class _Global(NamedTuple):
    name: Name
    namespace: dict[str, Any]
    value: object
    draft: CallDraft


class Scope:
    """All that a call needs beside its own pickle, in the order to load it."""

    def __init__(self) -> None:
        self.parts: list[Part] = []
        self.deleted: list[Name] = []
        self.seen: set[Name | type] = set()
        # Globals that share objects with the call itself, and must be pickled with it.
        self.joined: dict[Name, object] = {}
        self.expected: dict[Expectation, None] = {}
        self.modules: set[str] = set()
        # Each global that was pickled, and the seconds that took. The call's maker takes these away.
        self.readings: list[tuple[Name, CallDraft, float]] = []

    def covers(self, draft: CallDraft) -> bool:
        return self.seen.issuperset(draft.globals) and self.seen.issuperset(draft.classes)


def _sharing(marks: list[set[int]]) -> list[list[int]]:
    """Groups of indices into `marks` that are connected by a common mark."""
    groups: list[tuple[list[int], set[int]]] = []
    for index, own in enumerate(marks):
        members, merged, apart = [index], own, []
        for group in groups:
            if group[1].isdisjoint(own):
                apart.append(group)
            else:
                members, merged = group[0] + members, group[1] | merged
        groups = [*apart, (members, merged)]
    return [members for members, _ in groups]


class Catalog:
    def __init__(self, arena: Arena, inspect: Callable[[CallDraft], None]) -> None:
        """`inspect` is shown every draft of a global."""
        self._arena, self._inspect = arena, inspect
        self._lock = threading.RLock()
        self._bindings: dict[Name, _Binding] = {}
        # Held strongly: a worker may return an instance long after the call that sent the class.
        self._classes: dict[type, Part] = {}
        self._ever_sent: set[Name] = set()

    def close(self) -> None:
        self._bindings, self._classes = {}, {}

    def extend(self, scope: Scope, root: CallDraft, may_join: bool) -> None:
        """Add to `scope` whatever `root` uses that is not there yet, as it is now."""
        with self._lock:
            found, class_parts = self._gather(scope, root)
            marks = [one.draft.marks() for one in found]
            if may_join and any(marks):
                marks.append(root.marks())
            code, data = [], []
            for members in _sharing(marks):
                group = sorted((found[index] for index in members if index < len(found)), key=lambda one: one.name[1])
                if len(group) < len(members):
                    scope.joined.update((one.name, one.value) for one in group)
                elif any(marks[index] for index in members):
                    data.append(self._part_for(group))
                else:
                    code.append(self._part_for(group))
            # Unpickling data may run the user's code, which needs its own globals; later finds are those.
            scope.parts += [*code, *class_parts, *reversed(data)]

    def _gather(self, scope: Scope, root: CallDraft) -> tuple[list[_Global], list[Part]]:
        found: list[_Global] = []
        class_parts: list[Part] = []
        drafts = [root]
        for draft in drafts:
            scope.expected.update(dict.fromkeys(draft.expected.values))
            scope.modules |= draft.expected.modules
            for cls in draft.classes.keys() - scope.seen:
                scope.seen.add(cls)
                drafts.append(CallDraft(Definition(cls), f"the class {cls.__qualname__}"))
                class_parts.append(self._class_part(cls, drafts[-1]))
            for name, namespace in self._with_companions(draft.globals.items()):
                if name not in scope.seen:
                    scope.seen.add(name)
                    if one := self._look_at(name, namespace, scope):
                        found.append(one)
                        drafts.append(one.draft)
        return found, class_parts

    def _with_companions(self, names: Iterable[tuple[Name, dict[str, Any]]]) -> list[tuple[Name, dict[str, Any]]]:
        """Globals that made one part stay together, or tasks that use only some would keep replacing them."""
        result = list(names)
        for name, namespace in result.copy():
            if (binding := self._bindings.get(name)) and binding.namespace is namespace and len(binding.part.names) > 1:
                others = ((other, self._bindings.get(other)) for other in binding.part.names)
                result += [(other, held.namespace) for other, held in others if held and held.stands(other)]
        return result

    def _look_at(self, name: Name, namespace: dict[str, Any], scope: Scope) -> _Global | None:
        value = namespace.get(name[1], _ABSENT)
        if value is _ABSENT:
            if name in self._ever_sent:
                scope.deleted.append(name)
            return None
        self._ever_sent.add(name)
        if type(value) in ATOMS or type(value) is types.ModuleType:
            binding = self._bindings.get(name)
            if binding is None or not binding.is_of(name, namespace):
                self._part_for([_Global(name, namespace, value, CallDraft((value,), f"the global {name[1]!r}"))])
            scope.parts.append(self._bindings[name].part)
            return None
        draft, seconds = timed_draft(value, f"the global {name[1]!r}")
        self._inspect(draft)
        scope.readings.append((name, draft, seconds))
        return _Global(name, namespace, value, draft)

    def _class_part(self, cls: type, draft: CallDraft) -> Part:
        part = self._classes.get(cls)
        if part is None or not part.holds(draft, self._arena):
            part = self._classes[cls] = Part(draft, self._arena, token=classes.token_of(cls))
        return part

    def _part_for(self, group: list[_Global]) -> Part:
        names = tuple(one.name for one in group)
        draft = group[0].draft if len(group) == 1 else CallDraft(tuple(one.value for one in group), "the globals")
        old = [self._bindings.get(name) for name in names]
        if (
            (first := old[0]) is not None
            and first.part.names == names
            and all(b and b.part is first.part and b.is_of(*one[:2]) for one, b in zip(group, old, strict=True))
            and first.part.holds(draft, self._arena)
        ):
            return first.part
        del old, first
        # Out-of-date snapshots go first, so that the new one can have their memory.
        self._bindings = {n: b for n, b in self._bindings.items() if n not in names and b.stands(n)}
        part = Part(draft, self._arena, names)
        for one in group:
            self._bindings[one.name] = _Binding(one.namespace, _reference(one.value), part)
        return part
