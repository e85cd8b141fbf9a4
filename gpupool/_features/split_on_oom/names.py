"""What `rows=` and the notes call an argument, or a value inside one: `batch.labels`, `pair.0`."""

import inspect
import sys
from collections.abc import Callable, Iterable
from typing import Any

# A parameter's name, and then a key, index or field for each container on the way.
Path = tuple[Any, ...]

_POSITIONAL = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD


def dotted(path: Path) -> str:
    return ".".join(map(str, path))


def _parameters(function: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """A module's are those of its `forward`. None where Python cannot tell."""
    torch = sys.modules.get("torch")
    try:
        if torch is not None and isinstance(function, torch.nn.Module):
            function = function.forward
        return list(inspect.signature(function).parameters.values())
    except (TypeError, ValueError):
        return None


def of_positions(function: Callable[..., Any], count: int) -> list[str]:
    """A name for each of `count` positional arguments. One that has none goes by its position."""
    named = [parameter.name for parameter in _parameters(function) or () if parameter.kind in _POSITIONAL]
    return named[:count] + [str(position) for position in range(len(named), count)]


def parse(rows: str | Iterable[str], function: Callable[..., Any]) -> tuple[Path, ...]:
    """The paths that `rows=` names."""
    given = list(rows) if isinstance(rows, Iterable) and not isinstance(rows, str) else [rows]
    if not given or not all(isinstance(name, str) for name in given):
        raise TypeError(f"rows must be the name of an argument, or a list of names, not {rows!r}")
    paths = tuple(tuple(name.split(".")) for name in given)
    parameters = _parameters(function)
    if parameters is not None and not any(one.kind in (one.VAR_POSITIONAL, one.VAR_KEYWORD) for one in parameters):
        known = [parameter.name for parameter in parameters]
        for name, *_ in paths:
            if name not in known:
                raise ValueError(f"rows names {name!r}, but the function's arguments are {', '.join(known)}")
    return paths


def agree(declared: Path, path: Path) -> bool:
    """Whether one leads to the other. A `*` stands for any member."""
    return all(wanted in ("*", str(key)) for wanted, key in zip(declared, path, strict=False))
