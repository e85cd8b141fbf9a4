"""Ending the processes that a task has started, when that task is stopped.

Nothing watches them start. They are known by their birth: a task's are the worker's children and orphans that are
younger than the task, with all that descend from them. A worker that is killed takes every process with it instead.
"""

import contextlib
import multiprocessing
import time
import weakref
from collections.abc import Iterator

from gpupool._internals import of_libraries, of_python, of_torch
from gpupool._os import forks, processes
from gpupool._os.processes import Listed, Moment, system
from gpupool._worker.timing import TaskTimer

# Seconds. A quicker task has had no time to start a process.
TOO_SHORT_TO_START_ONE = 0.0001


class Subprocesses:
    """Tells the running task's processes from all others of its worker."""

    def __init__(self, timer: TaskTimer) -> None:
        self._timer = timer
        self._pid = forks.pid
        system.keep_track()
        # When user code last ended.
        self._last_end = Moment.now()
        # The beginning and end of each load and import since then.
        self._set_ups: list[tuple[Moment, Moment]] = []
        # The ids and births of those that have been asked to end. As orphans, some could not be found again.
        self._asked: set[tuple[int, float]] = set()
        # When each `ProcessPoolExecutor` was made.
        self._pools: weakref.WeakKeyDictionary[object, float] = weakref.WeakKeyDictionary()
        of_python.on_new_process_pool(lambda pool: self._pools.setdefault(pool, time.perf_counter()))
        of_python.around_imports(lambda module: self.lasting())

    @contextlib.contextmanager
    def lasting(self) -> Iterator[None]:
        """Around code that will not run again. Unless it fails, the processes that it starts are no task's."""
        began = Moment.now()
        yield
        self._set_ups.append((began, Moment.now()))

    def end_task(self) -> None:
        """Whatever runs now is an earlier task's from here on."""
        self._last_end = Moment.now()
        self._set_ups.clear()

    def terminate(self) -> None:
        """As the task is interrupted, since its own clean-up may wait for them."""
        if forks.pid == self._pid:
            found = self._find()
            self._asked = {(process.pid, process.birth) for process in found}
            processes.terminate(found)

    def kill(self) -> None:
        """Once the task has stopped."""
        with processes.deaths_unheard():
            if dead := processes.kill_all(self._find):
                multiprocessing.active_children()  # first, or it would never learn that its own have ended
                processes.collect(dead)
        self._asked = set()

    def _find(self) -> list[Listed]:
        if not system.may_have_descendants():
            return []
        # The fork server of `multiprocessing` serves every task, so its children count as the worker's own.
        server = of_python.fork_server_id()
        family = [process for process in processes.family(self._pid) if process.pid != server]
        members = {process.pid for process in family}
        roots = [process for process in family if process.parent not in members]
        spared = self._workers_of_older_pools()
        new = [process for process in roots if self._is_new(process) and process.pid not in spared]
        older = {process.pid for process in processes.with_descendants(set(roots) - set(new), family)}
        own = [process for process in new if process.session not in older]
        if self._asked:
            family = system.list_all()
            own += [process for process in family if (process.pid, process.birth) in self._asked]
        return processes.with_descendants(_without_helpers(own), family)

    def _workers_of_older_pools(self) -> set[int]:
        """A `ProcessPoolExecutor` starts its workers at their first use, and is broken for good if one is killed."""
        return {
            pid
            for pool, made in list(self._pools.items())
            if made < self._timer.began or any(start.time <= made <= end.time for start, end in self._set_ups)
            for pid in of_python.process_pool_workers(pool)
        }

    def _is_new(self, process: Listed) -> bool:
        began = self._timer.began
        is_recent = began - self._last_end.time <= 2 * system.PRECISION
        if not Moment(began, self._last_end.earlier_ids if is_recent else ()).is_before(process):
            return False
        return not any(start.is_before(process) and not end.is_before(process) for start, end in self._set_ups)


def _without_helpers(found: list[Listed]) -> list[Listed]:
    """A library starts some processes at their first use, and counts on them in later tasks."""
    loaders = of_torch.persistent_loader_workers() if found and multiprocessing.active_children() else set()
    return [
        process
        for process in found
        if process.pid not in loaders
        and process.pid not in processes.launched
        and not of_libraries.HELPER_COMMAND.search(system.command(process.pid))
    ]
