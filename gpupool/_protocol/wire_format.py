"""How a message is written: as a plain tuple of its type's name and its fields, which pickles several times faster.

A message is a `NamedTuple` under `@message`. The core's are in `messages`, and a feature keeps its own.
"""

from collections.abc import Callable
from typing import Any, TypeVar

Message = tuple[Any, ...]
Flat = tuple[Any, ...]
_M = TypeVar("_M", bound=Message)

# By type and by name. A channel, which has no time for another call, looks into these itself.
flatteners: dict[type, Callable[[Any], Flat]] = {}
restorers: dict[str, Callable[[Flat], Message]] = {}
# The types with a field `fd`, whose descriptor the channel has to carry beside them.
WITH_DESCRIPTOR: set[type] = set()


def message(kind: type[_M]) -> type[_M]:
    """Let channels carry this type. Both processes must have imported it.

    A type that is sent for every task, and has fields that are not plain data, brings its own methods `flatten` and
    `restore`. In any other, such a field is left to pickle.
    """
    name = kind.__name__
    flatteners[kind] = getattr(kind, "flatten", lambda message: (name, *message))
    restorers[name] = getattr(kind, "restore", lambda flat: tuple.__new__(kind, flat[1:]))
    if hasattr(kind, "fd"):
        WITH_DESCRIPTOR.add(kind)
    return kind


def flatten(message: Message) -> Flat:
    return flatteners[type(message)](message)


def restore(flat: Flat) -> Message:
    return restorers[flat[0]](flat)
