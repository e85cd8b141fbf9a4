"""How a library's global settings are described: a switch for each, and quick probes that notice a change."""

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

# Each `next` gives a value that differs from the last if some setting has changed.
Probe = Iterator[Any]


class Switch(NamedTuple):
    """One global setting."""

    # Checkpoints store it, so it may never change.
    name: str
    default: Any
    read: Callable[[], Any]
    write: Callable[[Any], object]
    decides_results: bool = True
    is_per_thread: bool = False
    # One of torch's modes, in which the caller has the last word over the initializer.
    is_mode: bool = False
    # An environment variable that gives the library another default.
    variable: str = ""
    # Other values that give the default's results.
    like_default: tuple[Any, ...] = ()


class Library(NamedTuple):
    """One module's settings."""

    # In the order of writing.
    switches: Sequence[Switch]
    probes: Sequence[Probe] = ()
    # Probes that give a dict which the library changes in place.
    live_dicts: Sequence[Probe] = ()


def probe(read: Callable[..., Any], *args: Any) -> Probe:
    """Calls `read(*args)` at each `next`. A `zip` of these reads them all without running any Python."""
    return itertools.starmap(read, itertools.repeat(args))


def entry(name: str, default: Any, holder: dict[str, Any], key: str, decides_results: bool = True) -> Switch:
    """A setting that is an item of a dict, such as a module's globals."""
    read = functools.partial(holder.get, key)
    write = functools.partial(holder.__setitem__, key)
    return Switch(name, default, read, write, decides_results)
