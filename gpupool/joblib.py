"""A joblib backend, which importing this module registers.

    import gpupool.joblib

    with joblib.parallel_config(backend="gpupool"):
        scores = cross_val_score(estimator, X, y)

The other keywords of `parallel_config` are those of `GPUPoolBackend`.
"""

import contextvars
import functools
import inspect
import os
import queue
import threading
import weakref
from collections.abc import Callable, Iterable
from concurrent.futures import Future
from typing import Any

import joblib  # type: ignore[import-untyped]
import torch
from joblib.parallel import (  # type: ignore[import-untyped]
    AutoBatchingMixin,
    FallbackToBackend,
    ParallelBackendBase,
    SequentialBackend,
)

from gpupool._code import settings
from gpupool._code.caller import importable
from gpupool._code.settings.watcher import watch
from gpupool._executor import GPUPoolExecutor
from gpupool._launch import discovery
from gpupool._launch.devices import asks_for_free, place_workers
from gpupool._launch.launcher import Launcher
from gpupool._options import Options
from gpupool._pool.task import INTERRUPT_GRACE
from gpupool._worker_info import current_worker

__all__ = ["GPUPoolBackend"]

_OPTIONS = tuple(inspect.signature(GPUPoolExecutor).parameters)
_SIZES = "max_workers", "workers_per_device", "gpus_per_worker"
# Seconds. Not for ever, since a finalizer may abort a call on a thread that holds a lock which the supervisor needs.
_CANCEL_TIMEOUT = 1.0


class GPUPoolBackend(ParallelBackendBase):  # type: ignore[misc]
    """Runs joblib's tasks in a pool, which lasts until its `parallel_config` block and `Parallel` objects are gone.

    By default there is one worker for each GPU, and `n_jobs=n` gives n workers, assigned round-robin to the GPUs.
    Even `n_jobs=1` runs in a worker. Inside a worker, nested calls run in sequence, on that worker's GPU.

    Args:
        executor: A pool of your own to use, as it is. It stays open, and `n_jobs` does not matter.
        **options: Those of `GPUPoolExecutor`. `max_workers` and `workers_per_device` override `n_jobs`.
            `to_device` is False unless given, because code written for joblib, such as scikit-learn's
            scorers, expects its arguments as they were passed.
    """

    default_n_jobs = -1
    supports_retrieve_callback = True
    apply_async = None  # abstract before joblib 1.5, and never called: see `configure`

    def __init__(
        self, nesting_level: int | None = None, *, executor: GPUPoolExecutor | None = None, **options: Any
    ) -> None:
        super().__init__(nesting_level=nesting_level)
        if unknown := [name for name in options if name not in _OPTIONS]:
            raise TypeError(f"the gpupool backend has no option {unknown[0]!r}. It has executor, {', '.join(_OPTIONS)}")
        if executor is not None and not isinstance(executor, GPUPoolExecutor):
            raise TypeError(f"executor must be a GPUPoolExecutor, not {executor!r}")
        if executor is not None and options:
            raise ValueError(f"an executor has its options already: give {', '.join(options)} to it, not to joblib")
        self._given_executor = executor
        self._options = options
        self._own_executor: GPUPoolExecutor | None = None
        self._lock = threading.Lock()

    @functools.cached_property
    def _full_size(self) -> int:
        """How many workers `n_jobs=-1` means."""
        if self._given_executor is not None:
            return _size(self._given_executor)
        if asks_for_free(self._options.get("devices")):  # only taking them tells
            with self._lock:
                self._own_executor = self._own_executor or self._new_executor()
                return _size(self._own_executor)
        sizes = Options(**{name: self._options[name] for name in _SIZES if name in self._options})
        find_gpus = functools.cache(lambda: discovery.find_gpus(Launcher(os.environ)))
        return len(place_workers(self._options.get("devices"), sizes, find_gpus))

    @property
    def _has_fixed_size(self) -> bool:
        sizes = self._given_executor, self._options.get("max_workers"), self._options.get("workers_per_device")
        return any(size is not None for size in sizes)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        if n_jobs == 0:
            raise ValueError("n_jobs == 0 in Parallel has no meaning")
        if current_worker() is not None:
            return 1
        if n_jobs is None or self._has_fixed_size:
            return self._full_size
        return n_jobs if n_jobs > 0 else max(1, self._full_size + 1 + n_jobs)

    def configure(self, n_jobs: int | None = -1, parallel: Any = None, **keywords: Any) -> int:
        """All the `Parallel` objects of a block share this backend. Each gets one of its own, to abort alone."""
        if current_worker() is not None:
            raise FallbackToBackend(SequentialBackend(nesting_level=self.nesting_level))
        source = self
        if options := {name: keywords[name] for name in ("executor", *_OPTIONS) if name in keywords}:
            source = GPUPoolBackend(**{"executor": self._given_executor, **self._options, **options})
        raise FallbackToBackend(GPUPoolCalls(source._executor(n_jobs), self.nesting_level or 0))

    def _executor(self, n_jobs: int | None) -> GPUPoolExecutor:
        count = self.effective_n_jobs(n_jobs)
        if self._given_executor is not None:
            return self._given_executor
        with self._lock:
            # Only the latest is kept: an idle worker holds GPU memory.
            if self._own_executor is None or _size(self._own_executor) != count:
                size = {} if self._has_fixed_size else {"max_workers": count}
                self._own_executor = None  # first, since the next may be waiting for its GPUs
                self._own_executor = self._new_executor(**size)
            return self._own_executor

    def _new_executor(self, **size: Any) -> GPUPoolExecutor:
        options: dict[str, Any] = {"to_device": False, **self._options, **size}
        return GPUPoolExecutor(**options)


def _size(executor: GPUPoolExecutor) -> int:
    return len(executor._pool.supervisor.scheduler.slots)


class _Batch:
    """Runs a batch of joblib's calls in a worker. It takes the user's function's name, for errors and timelines."""

    def __init__(self, name: str, nesting_level: int) -> None:
        self.__qualname__ = name
        self._nesting_level = nesting_level

    def __call__(self, calls: Iterable[Callable[[], Any]]) -> list[Any]:
        with joblib.parallel_config(backend=SequentialBackend(nesting_level=self._nesting_level)):
            return [call() for call in calls]


class _CallbackThread:
    """The thread on which one call's callbacks read the user's iterator and submit more tasks.

    On the pool's thread, an iterator that reads another `Parallel` would wait for a callback queued behind it.
    It takes over the settings that libraries keep for each thread, so that late tasks run as the first ones did.
    """

    def __init__(self) -> None:
        self._queue: queue.SimpleQueue[Callable[[], object] | None] = queue.SimpleQueue()
        self._inference = torch.is_inference_mode_enabled()
        self._settings = settings.of_thread()
        # A notebook finds the cell to print in through a context variable.
        run = contextvars.copy_context().run
        threading.Thread(target=run, args=(self._serve,), name="gpupool-joblib", daemon=True).start()

    def forward(self, callback: Callable[[Future[Any]], object], future: Future[Any]) -> None:
        if not future.cancelled():
            future.exception()  # joblib raises the first failure, and the rest need no warning at shutdown
        self._queue.put(functools.partial(callback, future))

    def close(self) -> None:
        self._queue.put(None)

    def _serve(self) -> None:
        with torch.inference_mode(self._inference):
            watch.write(self._settings)
            while callback := self._queue.get():
                callback()
                del callback  # or its results would live until the next one


class GPUPoolCalls(AutoBatchingMixin, ParallelBackendBase):  # type: ignore[misc]
    """The backend of one `Parallel` object. A verbose one prints this name."""

    supports_retrieve_callback = True

    def __init__(self, executor: GPUPoolExecutor, nesting_level: int) -> None:
        super().__init__(nesting_level=nesting_level)
        self._executor = executor
        self._futures: weakref.WeakSet[Future[Any]] = weakref.WeakSet()
        # Orders each submission before or after an abort.
        self._lock = threading.RLock()
        self._aborted = False

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """At least 2, because with 1 joblib would run the tasks in the caller."""
        return max(2, _size(self._executor))

    def configure(self, n_jobs: int | None = -1, parallel: Any = None, **keywords: Any) -> int:
        self.parallel = weakref.proxy(parallel)  # a cycle would keep the workers until the next collection
        return self.effective_n_jobs(n_jobs)

    def get_nested_backend(self) -> tuple[Any, None]:
        return SequentialBackend(nesting_level=self.nesting_level + 1), None

    def start_call(self) -> None:
        self._aborted = False
        self._callback_thread = _CallbackThread()
        # A finalizer, because joblib skips `stop_call` when it is given something that is no iterable.
        self._close_callback_thread = weakref.finalize(self, self._callback_thread.close)
        self._close_callback_thread.atexit = False

    def stop_call(self) -> None:
        self._close_callback_thread()
        self.reset_batch_stats()

    def submit(self, func: Any, callback: Callable[[Future[Any]], object]) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            # As partials in a list, where `to_device` finds the arguments and the module behind a method.
            calls = [functools.partial(function, *args, **kwargs) for function, args, kwargs in func.items]
            with self._lock:
                if not self._aborted:
                    batch = _Batch(importable.describe(calls[0]), self.nesting_level + 1)
                    future = self._executor.submit(batch, calls)
                    self._futures.add(future)
        except Exception as error:  # raised on the callback thread, it would leave the caller waiting for ever
            future.set_exception(error)
        future.add_done_callback(functools.partial(self._callback_thread.forward, callback))
        return future

    apply_async = submit  # its name before joblib 1.5

    def retrieve_result_callback(self, out: Future[Any]) -> Any:
        return out.result()

    def abort_everything(self, ensure_ready: bool = True) -> None:
        """Stop this object's tasks. The workers, and other work on them, go on."""
        with self._lock:
            self._aborted = True
            futures: set[object] = set(self._futures)
        self._executor._pool.cancel(futures.__contains__, INTERRUPT_GRACE, _CANCEL_TIMEOUT)


joblib.register_parallel_backend("gpupool", GPUPoolBackend)
