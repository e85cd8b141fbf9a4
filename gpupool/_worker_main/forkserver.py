"""The fork server: an interpreter that has imported torch, and forks a worker on each request.

It runs no user code, never touches CUDA and computes nothing, so that its forks can do all three.
"""

import contextlib
import ctypes
import fcntl
import multiprocessing
import os
import select
import signal
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from gpupool._protocol.worker_fds import STATUS, ForkFds, WorkerFds
from gpupool._worker_main import startup

if sys.platform != "linux":
    raise ImportError("this module is for Linux")

_PR_SET_CHILD_SUBREAPER = 36


def _adopt_orphans() -> None:
    """Have this process, not init, inherit any descendant whose parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _children() -> set[int]:
    found = set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            if int(Path("/proc", name, "stat").read_bytes().rpartition(b")")[2].split()[1]) == os.getpid():
                found.add(int(name))
    return found


def _hold_lifeline(fd: int) -> None:
    """Needs neither this server nor the GIL, and reaches the worker's own children."""
    fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        os.read(fd, 1)
        os._exit(1)  # it was cut before we took hold


def _prepare() -> None:
    time.tzset()
    # Python 3.14 would start a task's `DataLoader` workers afresh, where no class from a script or cell exists.
    multiprocessing.context._default_context._default_context = multiprocessing.get_context("fork")  # type: ignore[attr-defined,unused-ignore]


class _Server:
    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._status: dict[int, int] = {}  # by process id
        self._signals, self._signals_in = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poller = select.poll()
        self._poller.register(control, select.POLLIN)
        self._poller.register(self._signals, select.POLLIN)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._signals_in, warn_on_full_buffer=False)
        _adopt_orphans()

    def serve(self) -> None:
        """Until the caller has no more requests, and the last worker has ended."""
        while self._control.fileno() >= 0 or self._status:
            ready = {fd for fd, _ in self._poller.poll()}
            for pid, status in self._status.items():
                if status in ready:  # the caller no longer listens
                    self._poller.unregister(status)
                    os.kill(pid, signal.SIGKILL)
            if self._signals in ready:
                os.read(self._signals, 4096)
                self._reap()
            if self._control.fileno() in ready:
                self._accept()

    def _accept(self) -> None:
        request, fds, _, _ = socket.recv_fds(self._control, 1, len(WorkerFds._fields + ForkFds._fields))
        if not request:
            self._poller.unregister(self._control)
            self._control.close()
            return
        ends, extras = WorkerFds(*fds[: len(WorkerFds._fields)]), ForkFds(*fds[len(WorkerFds._fields) :])
        pid = os.fork()
        if pid == 0:
            self._become_worker(ends, extras)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # as the worker does, since either may run first
            os.write(extras.status, STATUS.pack(pid))
        self._status[pid] = extras.status
        self._poller.register(extras.status, 0)
        for fd in set(fds) - {extras.status}:
            os.close(fd)

    def _become_worker(self, ends: WorkerFds, extras: ForkFds) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._control.close()
            os.dup2(extras.stdout, 1)
            os.dup2(extras.stderr, 2)
            for fd in (*ends, *extras):
                os.set_inheritable(fd, False)
            unused = extras.status, extras.stdout, extras.stderr
            for fd in (*unused, self._signals, self._signals_in, *self._status.values()):
                os.close(fd)
            _hold_lifeline(extras.lifeline)
            _adopt_orphans()  # so that whatever the server inherits belongs to a dead worker
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        startup.run_and_exit(ends, prepare=_prepare)

    def _reap(self) -> None:
        ended = []
        for pid in list(self._status):
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                ended.append((self._status.pop(pid), os.waitstatus_to_exitcode(status)))
        while ended and (orphans := _children() - self._status.keys()):
            for pid in orphans:
                with contextlib.suppress(PermissionError):
                    os.kill(pid, signal.SIGKILL)
                os.waitpid(pid, 0)
        for fd, code in ended:
            with contextlib.suppress(KeyError):
                self._poller.unregister(fd)
            with contextlib.suppress(BrokenPipeError):
                os.write(fd, STATUS.pack(code))
            os.close(fd)


def main(control: int) -> NoReturn:
    os.chdir("/")  # so that no folder of the caller's stays busy
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the thread that started us may block some, as Ray's do
    startup.preload()
    _Server(socket.socket(fileno=control)).serve()
    sys.stderr.flush()
    os._exit(0)
