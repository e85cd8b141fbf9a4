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
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpupool._code.caller.definitions import Definition
from gpupool._code.caller.groups import connected_groups
from gpupool._code.caller.kept import KeptGlobals
from gpupool._code.caller.module_containers import Place
from gpupool._code.caller.pickler import ClassByValue, PickledCall
from gpupool._code.caller.slow_globals import Pickle, pickle_timed
from gpupool._errors import TransferError
from gpupool._os.finalizers import WeakTable
from gpupool._os.locks import unless_stuck
from gpupool._protocol.code import WHOLE_DICT, Binding, GlobalName, ModuleFact
from gpupool._serialize import class_tokens
from gpupool._serialize.encode import ATOMS, Packer

_ABSENT = object()
# The lock keeps two threads from each making a version of one global. Going on without it risks only that.
_PATIENCE_SECONDS = 10.0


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
        # Those that travel by value.
        self.classes: list[type] = []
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


class GlobalsCache:
    """One pool's definitions of globals and classes. Any thread may use it."""

    def __init__(self, packer: Packer, pickle: Pickle) -> None:
        self._packer = packer
        self._pickle = pickle
        self._lock = threading.RLock()
        self._kept = KeptGlobals(packer, self._lock)
        self._classes: WeakTable[type, Definition] = WeakTable()
        # Every task can find these by name, so a call that may look brings them up to date.
        self._initializers_globals: dict[GlobalName, dict[str, Any]] = {}
        # Where the containers are that any call's imported code has been seen to fill.
        self._filled: set[Place] = set()

    def note_initializer(self, dependencies: Dependencies) -> None:
        for target in dependencies.seen - dependencies.assigned:
            if not isinstance(target, type) and (namespace := self._kept.namespace_of(target)) is not None:
                self._initializers_globals[target] = namespace

    def close(self) -> None:
        self._kept.close()
        self._classes.clear()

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
            for group in connected_groups(all_ids):
                members = [found[index] for index in group.indices if index != root_index]
                members.sort(key=lambda one: one.target.name)
                if root_index in group.indices:
                    for one in members:
                        outlasts_call = one.target in dependencies.assigned
                        binding = Binding(one.target, one.definition.id, group.shares_storage, outlasts_call)
                        dependencies.joined[binding] = one.value
                elif len(members) > 1:
                    data.append(self._define_group(members, group.shares_storage))
                elif all_ids[group.indices[0]].is_empty():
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
            targets = [target for target in dependencies.mentioned if target not in tried]
            tried.update(targets)
            # Being able to undo costs as much as all that is there already, so many are tried at once.
            attempts = [targets]
            while attempts:
                targets = attempts.pop()
                try:
                    with dependencies.all_or_nothing():
                        more_found, more_classes = self._follow_mentions(dependencies, targets)
                except TransferError:
                    if half := len(targets) // 2:
                        attempts += targets[half:], targets[:half]
                else:
                    found += more_found
                    classes += more_classes
        return found, classes

    def _follow_mentions(
        self, dependencies: Dependencies, targets: list[GlobalName]
    ) -> tuple[list[PickledGlobal], list[Definition]]:
        found: list[PickledGlobal] = []
        classes: list[Definition] = []
        for target in targets:
            if target not in dependencies.seen:
                dependencies.seen.add(target)
                if one := self._define_global(target, dependencies.mentioned[target], dependencies):
                    more_found, more_classes = self._follow(dependencies, one.pickled)
                    found += one, *more_found
                    classes += more_classes
        return found, classes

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
                    dependencies.classes.append(cls)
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
            if target in self._kept.ever_sent:
                dependencies.deleted_globals.append(target)
            elif target.name == WHOLE_DICT and (keepalive := self._kept.keepalive(target, namespace)):
                dependencies.definitions.append(keepalive)
            return None
        definition = self._kept.get(target, namespace)
        if type(value) is types.ModuleType:
            dependencies.imports.add(value.__name__)
        is_constant = type(value) in ATOMS or type(value) is types.ModuleType
        if definition is None or not is_constant:
            pickled, seconds = pickle_timed(value, f"the global {target.name!r}", self._pickle_globals)
            if definition is None or not definition.matches(pickled, self._packer):
                del definition  # so that the new copy can have its memory
                definition = self._kept.define(target, namespace, value, pickled)
        if value is not None and (keepalive := self._kept.keepalive(target, namespace)):
            dependencies.definitions.append(keepalive)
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
        namespace = self._kept.namespace_of(one.target)
        return (namespace and self._define_global(one.target, namespace, dependencies)) or one

    def _define_class(self, cls: type, pickled: PickledCall) -> Definition:
        definition = self._classes.get(cls)
        if definition is None or not definition.matches(pickled, self._packer):
            definition = Definition(pickled, self._packer, class_token=class_tokens.token_of(cls))
            self._classes.put(cls, definition)
        return definition

    def _define_group(self, members: list[PickledGlobal], shares_storage: bool) -> Definition:
        bindings = tuple(
            Binding(one.target, one.definition.id, must_overwrite=shares_storage, outlasts_call=True) for one in members
        )
        definition = self._kept.groups.get(bindings)
        if definition is None:
            pickled = self._pickle_globals(tuple(one.value for one in members), "the globals")
            definition = self._kept.groups[bindings] = Definition(pickled, self._packer, bindings)
        return definition
