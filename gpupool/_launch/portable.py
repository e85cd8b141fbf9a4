"""On any POSIX system, a worker is a new interpreter."""

import contextlib
import subprocess
import sys
import threading
from collections.abc import Mapping

from gpupool._launch import interpreter
from gpupool._launch.posix import PosixProcess, output
from gpupool._launch.process import Notify, posix_exit_status
from gpupool._os.ipc import Wakeup
from gpupool._protocol.worker_fds import WorkerFds

if sys.platform == "win32":
    raise ImportError("this module is for POSIX systems")


class _Spawn(PosixProcess):
    def __init__(self, environment: Mapping[str, str], notify: Notify) -> None:
        self._environment = environment
        super().__init__(notify)

    def _start(self, ends: WorkerFds, theirs: contextlib.ExitStack) -> None:
        lifeline = self._new_lifeline(theirs)
        self.sentinel = wakeup = self._own(Wakeup())
        child = subprocess.Popen(
            [sys.executable, *interpreter.flags(), "-c", interpreter.program("portable", (tuple(ends), lifeline))],
            stdin=subprocess.DEVNULL,
            stdout=output(1, theirs),
            stderr=output(2, theirs),
            pass_fds=[*ends, lifeline],
            env=self._environment,
            start_new_session=True,  # out of reach of the terminal's Ctrl-C
        )
        self.pid = child.pid
        # The end of a pipe would not do: a fork of the worker may keep it open.
        threading.Thread(target=self._reap, args=(child, wakeup), name="gpupool-reaper", daemon=True).start()

    def _reap(self, child: "subprocess.Popen[bytes]", wakeup: Wakeup) -> None:
        self.exit_status, self._is_reaped = posix_exit_status(child.wait()), True
        wakeup.wake()

    def has_ended(self) -> bool:
        return self._is_reaped


class Starter:
    def __init__(self, environment: Mapping[str, str]) -> None:
        pass

    def start(self, environment: Mapping[str, str], notify: Notify) -> PosixProcess:
        return _Spawn(environment, notify)
