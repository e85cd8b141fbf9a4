"""The globals cache: the last definition made of each global and class, so that an unchanged one is not sent again.

Each global has a definition of its own, which it keeps until the caller rebinds it or its content differs. That
definition's id is the global's version, and a worker overwrites a global only for a new version.

Pickling two values apart would give each its own copy of what they share. So what a call is sent for a global is:

    if it shares nothing                     its own definition
    if it shares with other globals          one definition of that whole group
    if it shares with the call itself        nothing from here: it is *joined* to the call, and pickled with it
"""

import contextlib
import copy
import threading
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from gpupool._code.caller.definitions import Definition
from gpupool._code.caller.module_containers import Place
from gpupool._code.caller.pickler import ClassByValue, MutableIds, PickledCall
from gpupool._code.caller.slow_globals import Pickle, pickle_timed
from gpupool._errors import TransferError
from gpupool._os.locks import unless_stuck
from gpupool._protocol.code import Binding, GlobalName, ModuleFact
from gpupool._serialize import class_tokens
from gpupool._serialize.encode import ATOMS, Packer

_ABSENT = object()
# The lock keeps two threads from each making a version of one global. Going on without it risks only that.
_PATIENCE_SECONDS = 10.0


class _CachedGlobal(NamedTuple):
    """A global's own definition, and the object that it was made from."""

    namespace: dict[str, Any]
    reference: Callable[[], object]
    definition: Definition

    def is_still_bound(self, target: GlobalName) -> bool:
        value = self.reference()
        has_died = value is None and isinstance(self.reference, weakref.ref)
        return not has_died and self.namespace.get(target.name, _ABSENT) is value


def _reference(value: object) -> Callable[[], object]:
    """Weak where it can be, so that `del model` frees the model."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class PickledGlobal(NamedTuple):
    """A global that is not a constant, as one call found it."""

    target: GlobalName
    value: object
    # Its own, which is up to date.
    definition: Definition
    pickled: PickledCall
    # What pickling it took.
    seconds: float


class Dependencies:
    """All that a call needs beside its own pickle. `GlobalsCache.extend` fills it in."""

    def __init__(self) -> None:
        # In the order to install them.
        self.definitions: list[Definition] = []
        # Globals that an earlier call sent, and that the caller has deleted since.
        self.deleted_globals: list[GlobalName] = []
        # The globals and classes that have been dealt with.
        self.seen: set[GlobalName | type] = set()
        # Globals that the call's functions assign to.
        self.assigned: set[GlobalName] = set()
        # Globals that its code mentions in text, and whether that code may look up any by name.
        self.mentioned: dict[GlobalName, dict[str, Any]] = {}
        self.looks_by_name = False
        # Globals that share objects with the call itself, and must be pickled with it.
        self.joined: dict[Binding, object] = {}
        # For the module drift check: an ordered set of facts, and the names of the user's modules that the call uses.
        self.module_facts: dict[ModuleFact, None] = {}
        self.modules: set[str] = set()
        # Every module that it names.
        self.imports: set[str] = set()
        # These hold the user's objects, so whoever keeps this for long clears them.
        self.pickled_globals: list[PickledGlobal] = []

    def covers(self, pickled: PickledCall) -> bool:
        if pickled.looks_by_name and not self.looks_by_name:
            return False
        if pickled.mentioned and pickled.mentioned.keys() - self.mentioned.keys():
            return False
        return self.seen.issuperset(pickled.globals) and self.seen.issuperset(pickled.classes)

    @contextlib.contextmanager
    def all_or_nothing(self) -> Iterator[None]:
        """Undo what the block has added, if it fails."""
        before = {name: copy.copy(value) for name, value in vars(self).items()}
        try:
            yield
        except BaseException:
            vars(self).update(before)
            raise


class _Group(NamedTuple):
    """Values that are connected by the mutable objects that they share."""

    indices: list[int]
    ids: MutableIds
    # Whether any two have a tensor's or an array's memory in common.
    shares_storage: bool


def _connected_groups(all_ids: list[MutableIds]) -> list[_Group]:
    """Each value starts a group, which absorbs every earlier one that it has something in common with."""
    groups: list[_Group] = []
    for index, own in enumerate(all_ids):
        merged = _Group([index], own, False)
        unconnected = []
        for group in groups:
            by_storage = not group.ids.storages.isdisjoint(own.storages)
            if by_storage or not group.ids.objects.isdisjoint(own.objects):
                shares_storage = by_storage or merged.shares_storage or group.shares_storage
                merged = _Group(group.indices + merged.indices, merged.ids.union(group.ids), shares_storage)
            else:
                unconnected.append(group)
        groups = [*unconnected, merged]
    return groups


class GlobalsCache:
    """One pool's definitions of globals and classes. Any thread may use it."""

    def __init__(self, packer: Packer, pickle: Pickle) -> None:
        self._packer = packer
        self._pickle = pickle
        self._lock = threading.RLock()
        self._globals: dict[GlobalName, _CachedGlobal] = {}
        self._groups: dict[tuple[Binding, ...], Definition] = {}
        # Held strongly: a worker may return an instance long after the call that sent the class.
        self._classes: dict[type, Definition] = {}
        self._ever_sent: set[GlobalName] = set()
        # Every task can find these by name, so a call that may look brings them up to date.
        self._initializers_globals: dict[GlobalName, dict[str, Any]] = {}
        # Where the containers are that any call's imported code has been seen to fill.
        self._filled: set[Place] = set()

    def note_initializer(self, dependencies: Dependencies) -> None:
        for target, cached in self._globals.copy().items():
            if target in dependencies.seen and target not in dependencies.assigned:
                self._initializers_globals[target] = cached.namespace

    def close(self) -> None:
        self._globals = {}
        self._groups = {}
        self._classes = {}

    def extend(self, dependencies: Dependencies, root: PickledCall, may_join: bool) -> None:
        """Add to `dependencies` whatever `root` uses that is not there yet, as it is now.

        `may_join` says that `root` can be pickled again, together with any globals that it shares an object with.
        """
        with unless_stuck(self._lock, _PATIENCE_SECONDS):
            places_known = len(self._filled)
            found, classes = self._gather(dependencies, root)
            if not found:
                dependencies.definitions += classes
                return
            if len(self._filled) > places_known:  # a global that came before the code may hold such a container
                found = [self._define_again(one, dependencies) for one in found]
            all_ids = [one.pickled.mutable_ids() for one in found]
            root_index = len(found)
            if may_join and not all(ids.is_empty() for ids in all_ids):
                all_ids.append(root.mutable_ids())
            code: list[Definition] = []
            data: list[Definition] = []
            for group in _connected_groups(all_ids):
                members = [found[index] for index in group.indices if index != root_index]
                members.sort(key=lambda one: one.target.name)
                if root_index in group.indices:
                    for one in members:
                        outlasts_call = one.target in dependencies.assigned
                        binding = Binding(one.target, one.definition.id, group.shares_storage, outlasts_call)
                        dependencies.joined[binding] = one.value
                elif len(members) > 1:
                    data.append(self._define_group(members, group.shares_storage))
                elif group.ids.is_empty():
                    code.append(members[0].definition)
                else:
                    data.append(members[0].definition)
            # Unpickling data may run the user's code, which needs its own globals. Those were found after it.
            dependencies.definitions += [*code, *classes, *reversed(data)]
            dependencies.pickled_globals += found

    def _gather(self, dependencies: Dependencies, root: PickledCall) -> tuple[list[PickledGlobal], list[Definition]]:
        """What `root` uses, and what it mentions if that can be pickled."""
        found, classes = self._follow(dependencies, root)
        tried: set[GlobalName] = set()
        while len(tried) < len(dependencies.mentioned):  # what is mentioned may mention more
            for target in [target for target in dependencies.mentioned if target not in tried]:
                tried.add(target)
                if target not in dependencies.seen:
                    with contextlib.suppress(TransferError), dependencies.all_or_nothing():
                        more_found, more_classes = self._follow_mention(dependencies, target)
                        found += more_found
                        classes += more_classes
        return found, classes

    def _follow_mention(
        self, dependencies: Dependencies, target: GlobalName
    ) -> tuple[list[PickledGlobal], list[Definition]]:
        dependencies.seen.add(target)
        one = self._define_global(target, dependencies.mentioned[target], dependencies)
        if one is None:
            return [], []
        found, classes = self._follow(dependencies, one.pickled)
        return [one, *found], classes

    def _follow(self, dependencies: Dependencies, root: PickledCall) -> tuple[list[PickledGlobal], list[Definition]]:
        """The globals and classes that `root` uses, those that they use, and so on."""
        found: list[PickledGlobal] = []
        classes: list[Definition] = []
        queue = [root]
        for pickled in queue:  # it grows meanwhile
            dependencies.module_facts.update(dict.fromkeys(pickled.module_facts.facts))
            dependencies.modules |= pickled.module_facts.modules
            dependencies.assigned |= pickled.assigned
            dependencies.imports.update(pickled.named_modules, pickled.imports)
            if pickled.mentioned:
                dependencies.mentioned |= pickled.mentioned
            if pickled.looks_by_name:
                dependencies.looks_by_name = True
                dependencies.mentioned |= self._initializers_globals
            if pickled.filled:
                self._filled.update(pickled.filled)
            for cls in pickled.classes:
                if cls not in dependencies.seen:
                    dependencies.seen.add(cls)
                    pickled_class = self._pickle(ClassByValue(cls), f"the class {cls.__qualname__}")
                    classes.append(self._define_class(cls, pickled_class))
                    queue.append(pickled_class)
            for target, namespace in pickled.globals.items():
                if target not in dependencies.seen:
                    dependencies.seen.add(target)
                    if one := self._define_global(target, namespace, dependencies):
                        found.append(one)
                        queue.append(one.pickled)
        return found, classes

    def _define_global(
        self, target: GlobalName, namespace: dict[str, Any], dependencies: Dependencies
    ) -> PickledGlobal | None:
        """Bring a global's own definition up to date.

        One that is deleted or a constant can share nothing, so it goes straight into `dependencies`, and gives None.
        """
        value = namespace.get(target.name, _ABSENT)
        if value is _ABSENT:
            if target in self._ever_sent:
                dependencies.deleted_globals.append(target)
            return None
        definition = self._cached_definition(target, namespace)
        if type(value) is types.ModuleType:
            dependencies.imports.add(value.__name__)
        is_constant = type(value) in ATOMS or type(value) is types.ModuleType
        if definition is not None and is_constant:
            dependencies.definitions.append(definition)
            return None
        pickled, seconds = pickle_timed(value, f"the global {target.name!r}", self._pickle_globals)
        if definition is None or not definition.matches(pickled, self._packer):
            # The old copy goes first, so that the new one can have its memory.
            del definition
            self._drop_stale(target)
            definition = Definition(pickled, self._packer, of_global=target)
            self._globals[target] = _CachedGlobal(namespace, _reference(value), definition)
            self._ever_sent.add(target)
        if is_constant:
            dependencies.definitions.append(definition)
            return None
        return PickledGlobal(target, value, definition, pickled, seconds)

    def _pickle_globals(self, values: object, what: str) -> PickledCall:
        pickled = self._pickle(values, what)
        if self._filled:
            pickled.keep_in_modules(self._filled)
        return pickled

    def _define_again(self, one: PickledGlobal, dependencies: Dependencies) -> PickledGlobal:
        cached = self._globals.get(one.target)
        return (cached and self._define_global(one.target, cached.namespace, dependencies)) or one

    def _cached_definition(self, target: GlobalName, namespace: dict[str, Any]) -> Definition | None:
        """The last one, unless the global has been rebound. Its content may have changed."""
        cached = self._globals.get(target)
        # `%run` and test runners replace `__main__`, so one name may be in several dicts.
        if cached is not None and cached.namespace is namespace and cached.is_still_bound(target):
            return cached.definition
        return None

    def _drop_stale(self, changed: GlobalName) -> None:
        """Let go of `changed`, of every global that has been rebound, and of the groups that hold any of those."""
        self._globals = {
            target: cached
            for target, cached in self._globals.copy().items()
            if target != changed and cached.is_still_bound(target)
        }
        versions = {cached.definition.id for cached in self._globals.copy().values()}
        self._groups = {
            bindings: definition
            for bindings, definition in self._groups.copy().items()
            if all(binding.version in versions for binding in bindings)
        }

    def _define_class(self, cls: type, pickled: PickledCall) -> Definition:
        definition = self._classes.get(cls)
        if definition is None or not definition.matches(pickled, self._packer):
            definition = Definition(pickled, self._packer, class_token=class_tokens.token_of(cls))
            self._classes[cls] = definition
        return definition

    def _define_group(self, members: list[PickledGlobal], shares_storage: bool) -> Definition:
        bindings = tuple(
            Binding(one.target, one.definition.id, must_overwrite=shares_storage, outlasts_call=True) for one in members
        )
        definition = self._groups.get(bindings)
        if definition is None:
            pickled = self._pickle_globals(tuple(one.value for one in members), "the globals")
            definition = self._groups[bindings] = Definition(pickled, self._packer, bindings)
        return definition
