"""The fork server: an interpreter that has imported torch, and forks a worker on each request.

It runs no user code, never touches CUDA and computes nothing, so that its forks can do all three.
"""

import contextlib
import ctypes
import fcntl
import os
import select
import signal
import socket
import sys
import time
import traceback
from pathlib import Path
from typing import NoReturn

from gpupool._internals import of_python
from gpupool._protocol.worker_fds import STATUS, ForkFds, WorkerFds
from gpupool._worker_main import startup

if sys.platform != "linux":
    raise ImportError("this module is for Linux")

_PR_SET_CHILD_SUBREAPER = 36


def _adopt_orphans() -> None:
    """Have this process, not init, inherit any descendant whose parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _children() -> set[int]:
    """The ids of this process's children, adopted ones included."""
    found = set()
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError):
            # After the command, which is in brackets and may hold anything, come the state and the parent's id.
            _, _, after_command = Path("/proc", name, "stat").read_bytes().rpartition(b")")
            parent = int(after_command.split()[1])
            if parent == os.getpid():
                found.add(int(name))
    return found


def _arm_lifeline(fd: int) -> None:
    """Have the kernel kill this process group when the caller's end of the pipe closes.

    That needs neither this server nor the GIL, and reaches the worker's own children.
    """
    fcntl.fcntl(fd, fcntl.F_SETOWN, -os.getpid())
    fcntl.fcntl(fd, fcntl.F_SETSIG, signal.SIGKILL)
    fcntl.fcntl(fd, fcntl.F_SETFL, os.O_ASYNC | os.O_NONBLOCK)
    with contextlib.suppress(BlockingIOError):
        os.read(fd, 1)
        os._exit(1)  # the caller's end had already closed


def _prepare() -> None:
    """Runs in a new worker, once it has the caller's environment."""
    time.tzset()
    # Python 3.14 would start a task's `DataLoader` workers afresh, where no class from a script or cell exists.
    of_python.fork_by_default()


class _Server:
    """Forks a worker for each request on `control`, and reports its process id and later its exit code."""

    def __init__(self, control: socket.socket) -> None:
        self._control = control
        self._status_pipes: dict[int, int] = {}  # `ForkFds.status`, by the worker's process id
        self._signal_reader, self._signal_writer = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self._poller = select.poll()
        self._poller.register(control, select.POLLIN)
        self._poller.register(self._signal_reader, select.POLLIN)
        signal.signal(signal.SIGCHLD, lambda *_: None)
        signal.set_wakeup_fd(self._signal_writer, warn_on_full_buffer=False)
        _adopt_orphans()

    def serve(self) -> None:
        """Until the caller has no more requests, and the last worker has ended."""
        while self._control.fileno() >= 0 or self._status_pipes:
            ready = {fd for fd, _ in self._poller.poll()}
            for pid, pipe in self._status_pipes.items():
                if pipe in ready:  # the caller has closed its end
                    self._poller.unregister(pipe)
                    os.kill(pid, signal.SIGKILL)
            if self._signal_reader in ready:
                os.read(self._signal_reader, 4096)
                self._reap()
            if self._control.fileno() in ready:
                self._accept()

    def _accept(self) -> None:
        request, received, _, _ = socket.recv_fds(self._control, 1, len(WorkerFds._fields + ForkFds._fields))
        if not request:
            self._poller.unregister(self._control)
            self._control.close()
            return
        fds = WorkerFds(*received[: len(WorkerFds._fields)])
        fork_fds = ForkFds(*received[len(WorkerFds._fields) :])
        pid = os.fork()
        if pid == 0:
            self._become_worker(fds, fork_fds)
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # as the worker does, since either may run first
            os.write(fork_fds.status, STATUS.pack(pid))
        self._status_pipes[pid] = fork_fds.status
        self._poller.register(fork_fds.status, 0)
        for fd in set(received) - {fork_fds.status}:
            os.close(fd)

    def _become_worker(self, fds: WorkerFds, fork_fds: ForkFds) -> NoReturn:
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._control.close()
            os.dup2(fork_fds.stdout, 1)
            os.dup2(fork_fds.stderr, 2)
            for fd in (*fds, *fork_fds):
                os.set_inheritable(fd, False)
            unused = fork_fds.status, fork_fds.stdout, fork_fds.stderr
            for fd in (*unused, self._signal_reader, self._signal_writer, *self._status_pipes.values()):
                os.close(fd)
            _arm_lifeline(fork_fds.lifeline)
            _adopt_orphans()  # so that whatever the server inherits belongs to a dead worker
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        startup.run_and_exit(fds, prepare=_prepare)

    def _reap(self) -> None:
        """Collect the workers that have ended, kill the processes that they left, and only then tell the caller."""
        ended = []
        for pid in list(self._status_pipes):
            done, status = os.waitpid(pid, os.WNOHANG)
            if done:
                ended.append((self._status_pipes.pop(pid), os.waitstatus_to_exitcode(status)))
        while ended and (orphans := _children() - self._status_pipes.keys()):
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
