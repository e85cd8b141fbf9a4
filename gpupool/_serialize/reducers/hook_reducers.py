"""Hooks of modules, tensors and optimizers, and the handles that remove them.

Torch keeps each kind in an `OrderedDict`, under numbers from one counter for each process. A hook that arrives keeps
its number, so that its handle still works. The counter is then moved on, or the next new hook would take its place.
"""

import collections
from typing import Any

from torch.utils.hooks import RemovableHandle

Hooks = collections.OrderedDict[int, Any]


def reduce_ordered_dict(mapping: collections.OrderedDict[Any, Any]) -> Any:
    """Whoever holds them, hooks are known by their shape. To take another dict for one only skips some numbers."""
    if not mapping or not all(type(key) is int and callable(value) for key, value in mapping.items()):
        return NotImplemented
    return _empty_hooks, (max(mapping),), vars(mapping) or None, None, iter(mapping.items())


def _empty_hooks(last_number: int) -> Hooks:
    if RemovableHandle.next_id <= last_number:
        RemovableHandle.next_id = last_number + 1
    return collections.OrderedDict()


def hooks_of(owner: object) -> dict[str, Any]:
    """Its attributes that hold any."""
    return {name: hooks for name, hooks in vars(owner).items() if "_hooks" in name and hooks}


def reduce_handle(handle: RemovableHandle) -> Any:
    """It keeps only the dicts that list its hook.

    A module's empty dicts are made anew on arrival, and torch can neither copy nor save a handle whose dict has gone.
    """
    hooks, number, options = handle.__getstate__()  # type: ignore[no-untyped-call]
    listing = tuple(one for one in options if one is not None and number in one)
    return object.__new__, (RemovableHandle,), (hooks, number, listing)
