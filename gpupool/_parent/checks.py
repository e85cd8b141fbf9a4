"""Refusing a bad argument before anything is started."""

import numbers
import operator
from typing import Any

# Stands for infinity, which no system call takes.
LONGEST = 1e9


def count(name: str, value: Any, least: int = 1) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        hint = " To choose GPUs, pass devices=[...]" if name == "max_workers" else ""
        raise TypeError(f"{name} must be an integer, {least} or more, not {value!r}.{hint}")
    if value < least:
        raise ValueError(f"{name} must be {'greater than 0' if least else '0 or more'}, not {value}")
    return operator.index(value)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else count(name, value)


def seconds(name: str, value: Any, choices: str) -> float:
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, {choices}, not {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be {choices}, not {value}")
    return min(float(value), LONGEST)


def optional_seconds(name: str, value: Any) -> float | None:
    return None if value is None else seconds(name, value, "greater than 0, or None for no limit")
