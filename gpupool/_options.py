"""Checking users' arguments, so that a bad one is refused before anything is started."""

import numbers
import operator
import os
from collections.abc import Callable, Iterable
from typing import Any, Literal, NamedTuple

ToDevice = bool | Literal["all"]


class Options:
    """The arguments that every executor has, checked. `GPUPoolExecutor` says what each means."""

    def __init__(
        self,
        *,
        max_workers: int | None = None,
        gpus_per_worker: int = 1,
        workers_per_device: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_tasks_per_child: int | None = None,
        retries: int = 0,
        task_timeout: float | None = None,
        to_device: ToDevice = True,
        preload: Iterable[str] = (),
        idle_timeout: float | None = None,
    ) -> None:
        if max_workers is not None and workers_per_device is not None:
            raise ValueError("max_workers and workers_per_device both say how many workers: give only one of them")
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, not {initializer!r}")
        self.max_workers = optional_count("max_workers", max_workers)
        self.gpus_per_worker = count("gpus_per_worker", gpus_per_worker)
        self.workers_per_device = optional_count("workers_per_device", workers_per_device)
        self.initializer = initializer
        self.initargs = tuple(initargs)
        self.max_tasks_per_child = optional_count("max_tasks_per_child", max_tasks_per_child)
        self.retries = count("retries", retries, least=0)
        self.task_timeout = optional_seconds("task_timeout", task_timeout)
        self.to_device: ToDevice = "all" if to_device == "all" else bool(to_device)
        self.preload = _module_names(preload)
        self.idle_timeout = optional_seconds("idle_timeout", idle_timeout)


class _Unchanged:
    def __repr__(self) -> str:
        return "<unchanged>"


# The default of each argument of `options`, where None has a meaning of its own.
UNCHANGED: Any = _Unchanged()


class TaskOptions(NamedTuple):
    """What the tasks of a view carry, checked. `Submitter.options` says what each means."""

    name: str | None = None
    priority: int = 0
    retries: int = 0
    task_timeout: float | None = None
    fresh: bool = False
    # Absolute, so that it stays the same folder when the caller or a task changes its own.
    log_dir: str | None = None
    ranks: int | None = None

    def updated(self, **arguments: Any) -> "TaskOptions":
        checks: dict[str, Callable[[Any], Any]] = {
            "name": _task_name,
            "priority": _priority,
            "retries": lambda value: count("retries", value, least=0),
            "task_timeout": lambda value: optional_seconds("task_timeout", value),
            "fresh": _fresh,
            "log_dir": _log_dir,
            "ranks": lambda value: optional_count("ranks", value),
        }
        return self._replace(**{key: checks[key](value) for key, value in arguments.items() if value is not UNCHANGED})


def _task_name(name: Any) -> str | None:
    if name is None:
        return None
    if not isinstance(name, str):
        raise TypeError(f"name must be a string, not {name!r}")
    if not name.strip():
        raise ValueError(f"name must not be blank, as {name!r} is")
    return str.__str__(name)  # a subclass could not be sent, and would bring the user's code to the supervisor


def _priority(priority: Any) -> int:
    if isinstance(priority, bool) or not hasattr(priority, "__index__"):
        raise TypeError(f"priority must be an integer, not {priority!r}")
    return operator.index(priority)


def _fresh(fresh: Any) -> bool:
    if not isinstance(fresh, bool):
        raise TypeError(f"fresh must be True or False, not {fresh!r}")
    return fresh


def _log_dir(log_dir: Any) -> str | None:
    if log_dir is None:
        return None
    if not isinstance(log_dir, str | os.PathLike):
        raise TypeError(f"log_dir must be a folder's path, not {log_dir!r}")
    return os.path.abspath(os.fsdecode(log_dir))


def _module_names(preload: Any) -> tuple[str, ...]:
    if isinstance(preload, Iterable) and not isinstance(preload, str):
        names = tuple(preload)
        if all(isinstance(name, str) and all(map(str.isidentifier, name.split("."))) for name in names):
            return names
    raise TypeError(f'preload must be a list of modules\' names, such as ["transformers"], not {preload!r}')


# Seconds. It stands for infinity, which no system call takes.
LONGEST_TIMEOUT = 1e9


def count(name: str, value: Any, least: int = 1) -> int:
    """The argument `name` as an int, which must be `least` or more."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        hint = " To choose GPUs, pass devices=[...]" if name == "max_workers" else ""
        raise TypeError(f"{name} must be an integer, {least} or more, not {value!r}.{hint}")
    if value < least:
        raise ValueError(f"{name} must be {'greater than 0' if least else '0 or more'}, not {value}")
    return operator.index(value)


def optional_count(name: str, value: Any) -> int | None:
    return None if value is None else count(name, value)


def seconds(name: str, value: Any, choices: str) -> float:
    """The argument `name` as a positive, finite float. `choices` tells the user what is allowed."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number of seconds, {choices}, not {value!r}")
    if not float(value) > 0:
        raise ValueError(f"{name} must be {choices}, not {value}")
    return min(float(value), LONGEST_TIMEOUT)


def seconds_or_zero(name: str, value: Any) -> float:
    return 0.0 if value == 0 else seconds(name, value, "0 or more")


def optional_seconds(name: str, value: Any) -> float | None:
    return None if value is None else seconds(name, value, "greater than 0, or None for no limit")
