"""On any POSIX system, a worker is a new interpreter."""

import contextlib
import subprocess
import sys
import threading
from collections.abc import Mapping

from gpupool._internals import of_python
from gpupool._launch import interpreter
from gpupool._launch.posix import PosixProcess, output_fd
from gpupool._launch.process import Notify, posix_exit_status
from gpupool._os import processes
from gpupool._os.ipc import Wakeup
from gpupool._protocol.worker_fds import WorkerFds

if sys.platform == "win32":
    raise ImportError("this module is for POSIX systems")


class _SpawnedProcess(PosixProcess):
    """A worker that is the caller's own child. A thread waits for it to end, and then wakes `sentinel`."""

    def __init__(self, environment: Mapping[str, str], notify: Notify) -> None:
        self._environment = environment
        super().__init__(notify)

    def _start(self, fds: WorkerFds, theirs: contextlib.ExitStack) -> None:
        lifeline = self._new_lifeline(theirs)
        self.sentinel = wakeup = self._own(Wakeup())
        child = subprocess.Popen(
            [
                sys.executable,
                *of_python.interpreter_flags(),
                "-c",
                interpreter.program("portable", (tuple(fds), lifeline)),
            ],
            stdin=subprocess.DEVNULL,
            stdout=output_fd(1, theirs),
            stderr=output_fd(2, theirs),
            pass_fds=[*fds, lifeline],
            env=self._environment,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
        self.pid = child.pid
        processes.launched[child.pid] = child
        # The end of a pipe would not do: a fork of the worker may keep it open.
        threading.Thread(target=self._reap, args=(child, wakeup), name="gpupool-reaper", daemon=True).start()

    def _reap(self, child: "subprocess.Popen[bytes]", wakeup: Wakeup) -> None:
        self.exit_status = posix_exit_status(child.wait())
        processes.kill_all(lambda: processes.family(child.pid))  # before a retry can start beside them
        self._is_reaped = True
        wakeup.wake()

    def kill(self) -> None:
        if self.pid is not None and not self._is_reaped:
            # Once the worker is dead, nothing leads to those that have a session of their own.
            for process in processes.family(self.pid):
                processes.kill(process)
        super().kill()

    def has_ended(self) -> bool:
        return self._is_reaped


class Starter:
    """Starts each worker as a new interpreter, so it has nothing to prepare."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        pass

    def preload(self, modules: list[str], environment: Mapping[str, str]) -> None:
        pass

    def start(self, environment: Mapping[str, str], notify: Notify) -> PosixProcess:
        return _SpawnedProcess(environment, notify)
