"""Taking the containers of a nested value apart, and putting them together again.

What counts as a container differs between features: to `batched` a list is one opaque row, while `split_on_oom`
looks into it. So each makes a `Walker` with its own choice, and does its own recursion.

Torch's pytree would not do. It takes dataclasses and a tokenizer's batch for leaves.
"""

import copy
import dataclasses
from collections.abc import Collection
from typing import Any

# A container's members, by index, key or field name.
Items = dict[Any, Any]


class Walker:
    """Opens one level of the containers that it was told to count, and of their subclasses. All else is a leaf."""

    def __init__(self, *, sequences: tuple[type, ...], mappings: type, opens_dataclasses: bool) -> None:
        """`sequences` are among tuple, list and deque. `mappings` is dict, or an abstract class of mappings."""
        self._sequences: Any = sequences
        self._mappings: Any = mappings
        self._opens_dataclasses = opens_dataclasses

    def members(self, value: Any) -> Collection[Any] | None:
        """What `value` holds, in order, or None for a leaf. Nothing is copied that need not be."""
        members: Collection[Any] | None = None
        if isinstance(value, self._sequences):
            members = value
        elif isinstance(value, self._mappings):
            members = value.values()
        elif self._is_dataclass(value):
            members = _fields(value).values()
        return members

    def items(self, value: Any) -> Items | None:
        """A new dict of what `value` holds, or None for a leaf."""
        if isinstance(value, self._sequences):
            return dict(enumerate(value))
        if isinstance(value, self._mappings):
            return dict(value.items())
        return _fields(value) if self._is_dataclass(value) else None

    def set_item(self, container: Any, key: Any, member: Any) -> None:
        """Replace one member in place. `container` is no tuple."""
        if isinstance(container, (self._sequences, self._mappings)):
            container[key] = member
        else:
            object.__setattr__(container, key, member)  # past a frozen dataclass's guard

    def copy_with(self, container: Any, items: Items) -> Any:
        """A container of the same class with `items` in place of its own. A tuple is made by its constructor."""
        if isinstance(container, tuple):
            kind: Any = type(container)
            return kind(*items.values()) if is_named_tuple(container) else kind(items.values())
        result = copy.copy(container)
        for key, member in items.items():
            self.set_item(result, key, member)
        return result

    def _is_dataclass(self, value: Any) -> bool:
        return self._opens_dataclasses and dataclasses.is_dataclass(value) and not isinstance(value, type)


def _fields(value: Any) -> Items:
    """A field with `init=False` may never have been set."""
    names = [field.name for field in dataclasses.fields(value)]
    return {name: getattr(value, name) for name in names if hasattr(value, name)}


def is_named_tuple(value: object) -> bool:
    return isinstance(value, tuple) and hasattr(value, "_fields")


def restore_tuple(kind: Any, members: Collection[Any]) -> Any:
    """A tuple of class `kind`, for members that have been through its constructor once, and must not again."""
    try:
        return tuple.__new__(kind, members)
    except TypeError:  # a class written in C, such as torch's return types
        return kind(members)
