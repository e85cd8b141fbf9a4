"""`submit`, the maps and `options`: the public methods that an executor shares with its views."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar

from gpupool._options import LONGEST_TIMEOUT, UNCHANGED, TaskOptions, count, optional_count

if TYPE_CHECKING:
    from gpupool._pool.future import TaskFuture
    from gpupool._pool.pool import Pool

_P = ParamSpec("_P")
_T = TypeVar("_T")


class Submitter:
    """Hands tasks to a pool."""

    _pool: Pool
    # None for the executor itself, whose tasks then carry nothing.
    _task_options: TaskOptions | None = None

    def submit(self, fn: Callable[_P, _T], /, *args: _P.args, **kwargs: _P.kwargs) -> TaskFuture[_T]:
        """Schedule `fn(*args, **kwargs)`. The arguments are copied before this returns."""
        return self._pool.submit(fn, args, kwargs, self._task_options)

    def map(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        return_exceptions: bool = False,
        progress: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Iterator[_T]:
        """Like the built-in `map`, with the calls spread over the workers.

        Args:
            timeout: Seconds from this call after which waiting for a result raises `TimeoutError`.
            chunksize: How many items make one task.
            buffersize: Submit at most this many tasks ahead of the reader. By default every item runs.
            return_exceptions: Yield an item's error in its place, and go on.
            progress: Show a tqdm bar.
            checkpoint: A file that keeps each result, so that the same call computes only what is missing.
                Reading one runs pickles: use only files that you trust.
        """
        return self._map(
            fn,
            iterables,
            ordered=True,
            timeout=timeout,
            chunksize=chunksize,
            buffersize=buffersize,
            return_exceptions=return_exceptions,
            progress=progress,
            checkpoint=checkpoint,
        )

    def map_unordered(
        self,
        fn: Callable[..., _T],
        *iterables: Iterable[Any],
        timeout: float | None = None,
        chunksize: int = 1,
        buffersize: int | None = None,
        return_exceptions: bool = False,
        progress: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Iterator[tuple[int, _T]]:
        """As `map`, but yields `(index, result)` as tasks finish."""
        return self._map(
            fn,
            iterables,
            ordered=False,
            timeout=timeout,
            chunksize=chunksize,
            buffersize=buffersize,
            return_exceptions=return_exceptions,
            progress=progress,
            checkpoint=checkpoint,
        )

    def _map(
        self,
        fn: Callable[..., Any],
        iterables: tuple[Iterable[Any], ...],
        *,
        ordered: bool,
        timeout: float | None,
        chunksize: int,
        buffersize: int | None,
        return_exceptions: bool,
        progress: bool,
        checkpoint: str | os.PathLike[str] | None,
    ) -> Iterator[Any]:
        from gpupool._features.map.iterator import Map, MapOptions

        options = MapOptions(
            ordered=ordered,
            deadline=None if timeout is None else time.perf_counter() + min(timeout, LONGEST_TIMEOUT),
            chunksize=count("chunksize", chunksize),
            buffersize=optional_count("buffersize", buffersize),
            return_exceptions=return_exceptions,
            progress=progress,
            checkpoint=checkpoint,
            task_options=self._task_options,
        )
        own = self._task_options
        if options.chunksize > 1 and own is not None and (own.fresh or own.ranks):
            option = f"ranks={own.ranks}" if own.ranks else "fresh=True"
            raise ValueError(
                f"with chunksize={chunksize}, items would share a process, and {option} gives each its own: "
                "leave out one of the two"
            )
        self._pool.check_open()
        self._pool.make_log_dir(self._task_options)
        return Map(self._pool, fn, iterables, options).results(self)

    def options(
        self,
        *,
        name: str | None = UNCHANGED,
        priority: int = UNCHANGED,
        retries: int = UNCHANGED,
        task_timeout: float | None = UNCHANGED,
        fresh: bool = UNCHANGED,
        log_dir: str | os.PathLike[str] | None = UNCHANGED,
        ranks: int | None = UNCHANGED,
    ) -> ExecutorView:
        """A view of the same pool, whose tasks carry these options. What is not given stays as it is here.

        Args:
            name: Stands for the task in errors, `stats`, timelines and output. A map's items add their index.
            priority: Higher starts first, and the default is 0. Nothing that is running is stopped for it.
            retries: In place of the pool's.
            task_timeout: In place of the pool's. None is no limit.
            fresh: Run each task in a new process, which runs the initializer first and ends after the task.
            log_dir: A folder in which each task gets a `.log` file, for all that it writes.
            ranks: Run each task as `torchrun` would, in so many new processes. Its result is a list by rank.
        """
        base = self._task_options or TaskOptions(retries=self._pool.retries, task_timeout=self._pool.task_timeout)
        options = base.updated(
            name=name,
            priority=priority,
            retries=retries,
            task_timeout=task_timeout,
            fresh=fresh,
            log_dir=log_dir,
            ranks=ranks,
        )
        if options.ranks is not None:
            self._pool.backend.check_ranks(options.ranks)
        return ExecutorView(self, options)


class ExecutorView(Submitter):
    """What `options` returns. It has `submit`, `map`, `map_unordered` and `options`, and keeps its pool open."""

    _task_options: TaskOptions

    def __init__(self, parent: Submitter, options: TaskOptions) -> None:
        # A pool closes when its executor is collected.
        self._executor: Submitter = parent._executor if isinstance(parent, ExecutorView) else parent
        self._pool = parent._pool
        self._task_options = options

    def __repr__(self) -> str:
        options = ", ".join(f"{name}={value!r}" for name, value in self._task_options._asdict().items())
        return f"{type(self._executor).__name__}.options({options})"

    def __reduce__(self) -> Any:
        raise TypeError(f"a view of a {type(self._executor).__name__} cannot be sent to another process")
