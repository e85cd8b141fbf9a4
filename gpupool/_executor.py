"""The public class. It checks arguments and hands the work to a pool."""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable, Generator, Iterable, Mapping
from concurrent.futures import Executor
from contextlib import AbstractContextManager
from types import TracebackType
from typing import TYPE_CHECKING, Any, TypeVar

from gpupool._launch.launcher import Launcher
from gpupool._options import Options, ToDevice, count, optional_count, seconds
from gpupool._submitter import Submitter
from gpupool._table import Table

if TYPE_CHECKING:
    import torch

    from gpupool._features.batched.predictor import Predictor
    from gpupool._features.stats.stats import Stats
    from gpupool._features.stream.caller import Stream
    from gpupool._launch.backend import Backend

    _Device = int | str | torch.device

_T = TypeVar("_T")


class GPUPoolExecutor(Submitter, Executor):
    """Runs functions in worker processes, each assigned to one GPU.

    Args:
        max_workers: Exactly this many workers, assigned round-robin to the devices. By default, one for each device.
        devices: `"cuda"`, `"free"`, `"cpu"`, or a list of GPU indices, `"cuda:1"`, `torch.device` and `"cpu"`.
            By default every visible GPU, or the CPU if there is none. A list within the list is one worker's GPUs.
            `"free"` takes those that nobody else is using, and with none, waits.
        gpus_per_worker: Give each worker this many of those GPUs, as `cuda:0` and up. Arguments land on the first.
        workers_per_device: The other way to say `max_workers`.
        initializer: Called with `initargs` in each worker before its first task.
        max_tasks_per_child: Replace a worker after this many tasks.
        retries: How often to run a task again after a crash, time-out, CUDA fault or out-of-memory.
        task_timeout: Seconds of running time after which a task is stopped.
        to_device: Whether tensors among the arguments arrive on the worker's device. With `"all"`, so does every
            tensor and module that the call reaches, such as a global model, except those in datasets.
        preload: Modules to import once, before workers are forked, so that every new worker has them at once.
        idle_timeout: End a worker that has had no work for this many seconds. The next task starts another.
    """

    def __init__(
        self,
        max_workers: int | None = None,
        *,
        devices: str | torch.device | Iterable[_Device | Iterable[_Device]] | None = None,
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
        options = Options(
            max_workers=max_workers,
            gpus_per_worker=gpus_per_worker,
            workers_per_device=workers_per_device,
            initializer=initializer,
            initargs=initargs,
            max_tasks_per_child=max_tasks_per_child,
            retries=retries,
            task_timeout=task_timeout,
            to_device=to_device,
            preload=preload,
            idle_timeout=idle_timeout,
        )
        launcher = Launcher(os.environ)
        launcher.preload(options.preload, launcher.environment)
        # Only now, so that this process and the fork server import torch side by side.
        from gpupool._launch.backend import LocalBackend

        self._open(options, lambda: LocalBackend(launcher, devices, options))

    def _open(self, options: Options, make_backend: Callable[[], Backend]) -> None:
        from gpupool._pool.pool import Pool

        self._pool = Pool(options, make_backend, self)
        weakref.finalize(self, self._pool.close).atexit = False

    def map_batches(
        self,
        fn: Callable[[Any], Any],
        items: Any,
        *,
        batch_size: int = 64,
        preprocess: Callable[[Any], Any] | None = None,
        postprocess: Callable[[Any, Any], Any] | None = None,
        pad: float | Mapping[Any, float] | None = None,
        sort_by: Callable[[Any], Any] | None = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        cpu_workers: int | None = None,
        return_exceptions: bool = False,
        max_errors: int | None = None,
        progress: bool = False,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> Generator[Any, None, None]:
        """One result for each item, in order, from a function that takes a batch on a GPU and returns its rows.

        Args:
            fn: Every tensor and model that it captures or holds is on the device.
            items: An iterable, a map-style dataset, a DataFrame or an Arrow table. It may be endless.
            preprocess: Makes an item's row, in a CPU worker.
            postprocess: Makes the result from an item and its row of `fn`'s output, in a CPU worker.
            pad: Pad rows' first dimension with this, or with a value for each field, and batch like lengths together.
            sort_by: Batch rows together for which this gives like values.
            collate_fn: Makes a batch from a list of rows, in place of stacking them.
            cpu_workers: How many in all. By default they fill the cores that the GPU workers leave.
            return_exceptions: Yield an item's error in its place, and go on.
            max_errors: With `return_exceptions`, more failures than this end the call.
            progress: Show a tqdm bar.
            checkpoint: A file that keeps each result, as for `map`.
        """
        from gpupool._features.map_batches.items import Items
        from gpupool._features.map_batches.iterator import BatchMap, BatchOptions
        from gpupool._features.map_batches.stages import CPUStages

        if not callable(fn):
            raise TypeError(f"map_batches needs a function of a batch, not {fn!r}")
        if max_errors is not None and not return_exceptions:
            raise ValueError("max_errors needs return_exceptions=True. Without it, the first error ends the call")
        options = BatchOptions(
            batch_size=count("batch_size", batch_size),
            cpu_workers=optional_count("cpu_workers", cpu_workers),
            return_exceptions=return_exceptions,
            max_errors=None if max_errors is None else count("max_errors", max_errors, least=0),
            progress=progress,
            checkpoint=checkpoint,
        )
        pool = self._pool
        source = Items(items)
        stages = CPUStages(
            preprocess, postprocess, pad, sort_by, collate_fn, source.dataset, pool.encoder.moves_arguments
        )
        stages.check()
        pool.check_open()
        return BatchMap(pool, fn, source, stages, options).start(self)

    def stream(self, generator_fn: Callable[..., Iterable[_T]], /, *args: Any, buffersize: int = 2) -> Stream[_T]:
        """Iterate over what `generator_fn(*args)` yields in a worker, which runs at most `buffersize` items ahead.

        While it is paused, its worker runs other tasks. `close()` runs the generator's `finally`.
        """
        from gpupool._features.stream.caller import Stream

        return Stream(self, self._pool, generator_fn, args, count("buffersize", buffersize))

    def run_all(self, fn: Callable[..., _T], /, *args: Any, process_group: bool = False) -> list[_T]:
        """Run `fn(*args)` once on every worker, and return the results by rank.

        With `process_group`, `torch.distributed` is set up for the call and taken down after it.
        """
        from gpupool._features.run_all.caller import run_all

        return run_all(self._pool, fn, args, process_group)

    def batched(self, fn: Callable[..., Any], *, max_batch_size: int = 64, batch_timeout: float = 0.0) -> Predictor:
        """Serve `fn`, which takes a batch and returns a batch, to callers that each have one row.

        The result is a callable that pickles, and works from any thread or process on this machine. A batch is
        whatever is waiting, or with `batch_timeout`, what arrives within that many seconds of its first call.
        """
        from gpupool._features.batched.caller import batched

        if not callable(fn):
            raise TypeError(f"batched needs a function of a batch, not {fn!r}")
        timeout = 0.0 if batch_timeout == 0 else seconds("batch_timeout", batch_timeout, "0 or more")
        return batched(self, self._pool, fn, count("max_batch_size", max_batch_size), timeout)

    def interrupt(self) -> None:
        """Cancel what is waiting and stop what is running. The workers, and what they loaded, stay."""
        self._pool.interrupt()

    def stats(self) -> Stats:
        """What each worker has done. Printed, it also says what limits the job and what to try."""
        from gpupool._features.stats.status import stats

        return stats(self._pool)

    def trace(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Write a timeline of the `with` block to `path`, for Perfetto."""
        from gpupool._features.stats.tracing import trace

        return trace(self._pool, path)

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        """Take no more work, and end the workers once they have finished."""
        self._pool.shutdown(wait, cancel_futures)

    def terminate_workers(self) -> None:
        """Shut down now, with SIGTERM. Waiting futures are cancelled, and running ones get `BrokenPoolError`."""
        self._pool.terminate(kill=False)

    def kill_workers(self) -> None:
        """As `terminate_workers`, with SIGKILL."""
        self._pool.terminate(kill=True)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        if isinstance(error, KeyboardInterrupt):
            self._pool.abort()
        elif isinstance(error, Exception):
            from gpupool._features.map.iterator import warn_of_unfinished

            warn_of_unfinished(self._pool, error)
        self.shutdown()

    def _table(self) -> Table:
        from gpupool._features.stats.status import worker_table

        return worker_table(type(self).__name__, self._pool)

    def __repr__(self) -> str:
        return self._table().as_text() if hasattr(self, "_pool") else super().__repr__()

    def _repr_html_(self) -> str:
        return self._table().as_html()

    def __reduce__(self) -> Any:
        raise TypeError(f"a {type(self).__name__} cannot be sent to another process")
