"""The last definition of each global, kept for as long as the caller has that global.

Python tells nobody when a name is deleted or rebound. So the globals are looked over as new ones come, and every few
seconds while a large one is here.
"""

import threading
import weakref
from collections.abc import Callable
from typing import NamedTuple

from gpupool._code.caller.definitions import Definition
from gpupool._code.caller.namespaces import Namespace, Reference, reference_to
from gpupool._code.caller.pickler import PickledCall
from gpupool._os import chores
from gpupool._os.locks import unless_stuck
from gpupool._protocol.code import WHOLE_DICT, Binding, GlobalName
from gpupool._serialize.encode import Packer

_ABSENT = object()
_LARGE_BYTES = 1 << 20
# One new definition pays for looking over this many.
_LOOKS_PER_DEFINITION = 16


class _Kept(NamedTuple):
    """A global's own definition, and the object that it was made from."""

    namespace: Reference
    reference: Callable[[], object]
    definition: Definition

    def is_still_bound(self, target: GlobalName) -> bool:
        value = self.reference()
        has_died = value is None and isinstance(self.reference, weakref.ref)
        return not has_died and (self.namespace() or {}).get(target.name, _ABSENT) is value


def _reference(value: object) -> Callable[[], object]:
    """Weak where it can be, so that `del model` frees the model."""
    try:
        return weakref.ref(value)
    except TypeError:
        return lambda: value


class KeptGlobals:
    """One pool's definitions of globals, and of groups of them. Its user holds `lock`."""

    def __init__(self, packer: Packer, lock: "threading.RLock") -> None:
        self._packer = packer
        self._lock = lock
        self._globals: dict[GlobalName, _Kept] = {}
        self.groups: dict[tuple[Binding, ...], Definition] = {}
        # For each global that has ever been large: an empty definition that every call which uses the global carries.
        # It lasts until the caller deletes the global or sets it to None, and with it go the workers' values.
        # A loose dict has one too, as a whole.
        self._ever_large: set[GlobalName] = set()
        self._keepalives: dict[GlobalName, tuple[Reference, Definition]] = {}
        # Whether or not they are still here.
        self.ever_sent: set[GlobalName] = set()
        self._made_since_sweep = 0

    def namespace_of(self, target: GlobalName) -> Namespace | None:
        kept = self._globals.get(target)
        return None if kept is None else kept.namespace()

    def get(self, target: GlobalName, namespace: Namespace) -> Definition | None:
        """The last one, unless the global has been rebound. Its content may have changed."""
        kept = self._globals.get(target)
        # `%run` and test runners replace `__main__`, so one name may be in several dicts.
        if kept is not None and kept.namespace() is namespace and kept.is_still_bound(target):
            return kept.definition
        return None

    def define(self, target: GlobalName, namespace: Namespace, value: object, pickled: PickledCall) -> Definition:
        # Old copies go first, so that the new one can have their memory.
        self._globals.pop(target, None)
        self.ever_sent.add(target)
        self._made_since_sweep += 1
        if self._made_since_sweep * _LOOKS_PER_DEFINITION >= len(self._globals) + len(self.groups):
            self._sweep()
        definition = Definition(pickled, self._packer, of_global=target)
        self._globals[target] = _Kept(reference_to(namespace), _reference(value), definition)
        if definition.outgoing.weight >= _LARGE_BYTES:
            self._ever_large.add(target)
        return definition

    def keepalive(self, target: GlobalName, namespace: Namespace) -> Definition | None:
        """None for a global that has always been small."""
        if target not in self._ever_large and target.name != WHOLE_DICT:
            return None
        known = self._keepalives.get(target)
        if known is None or known[0]() is not namespace:
            definition = Definition(PickledCall((), "nothing"), self._packer, keepalive_of=target)
            known = self._keepalives[target] = reference_to(namespace), definition
        chores.repeat(self._sweep_while_idle)
        return known[1]

    def close(self) -> None:
        chores.cancel(self._sweep_while_idle)
        self._globals = {}
        self.groups = {}
        self._keepalives = {}

    def _sweep_while_idle(self) -> bool:
        with unless_stuck(self._lock, patience=0) as has_lock:
            if has_lock:
                self._sweep()
        return bool(self._keepalives)

    def _sweep(self) -> None:
        """Let go of every global that has been deleted or rebound, and of the groups that hold any of those."""
        self._made_since_sweep = 0
        versions = set()
        for target, kept in self._globals.copy().items():
            if kept.is_still_bound(target):
                versions.add(kept.definition.id)
            else:
                self._globals.pop(target, None)
        for bindings in self.groups.copy():
            if not all(binding.version in versions for binding in bindings):
                self.groups.pop(bindings, None)
        gone = set()
        for target, (reference, _) in self._keepalives.copy().items():
            namespace = reference()
            if namespace is None:
                gone.add(target.namespace)
            if namespace is None or (target.name != WHOLE_DICT and namespace.get(target.name) is None):
                self._keepalives.pop(target, None)
        if gone:
            for targets in (self.ever_sent, self._ever_large):
                targets -= {target for target in targets.copy() if target.namespace in gone}
