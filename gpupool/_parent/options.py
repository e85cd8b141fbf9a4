"""An executor's arguments, checked."""

from collections.abc import Callable, Iterable
from typing import Any

from gpupool._parent import checks


class Options:
    def __init__(
        self,
        max_workers: int | None,
        workers_per_device: int | None,
        initializer: Callable[..., object] | None,
        initargs: Iterable[Any],
        max_tasks_per_child: int | None,
        retries: int,
        task_timeout: float | None,
        to_device: bool,
    ) -> None:
        if max_workers is not None and workers_per_device is not None:
            raise ValueError("max_workers and workers_per_device both say how many workers: give only one of them")
        if initializer is not None and not callable(initializer):
            raise TypeError(f"initializer must be a callable, not {initializer!r}")
        self.max_workers = checks.optional_count("max_workers", max_workers)
        self.workers_per_device = checks.optional_count("workers_per_device", workers_per_device)
        self.initializer, self.initargs = initializer, tuple(initargs)
        self.max_tasks_per_child = checks.optional_count("max_tasks_per_child", max_tasks_per_child)
        self.retries = checks.count("retries", retries, least=0)
        self.task_timeout = checks.optional_seconds("task_timeout", task_timeout)
        self.to_device = bool(to_device)
