"""The fork server: an interpreter that has imported torch, and forks a worker on each request.

It runs no user code, never touches CUDA and computes nothing, so that its forks can do all three. A fork of it
may import more modules, and be another such server.
"""

import contextlib
import ctypes
import fcntl
import gc
import importlib
import os
import pickle
import select
import signal
import socket
import sys
import time
import traceback
from typing import NoReturn

from gpupool._internals import of_python
from gpupool._launch import forkserver
from gpupool._os import processes
from gpupool._protocol.worker_fds import NEW_SERVER, STATUS, ForkFds, WorkerFds
from gpupool._worker_main import preload, startup

if sys.platform != "linux":
    raise ImportError("this module is for Linux")

_PR_SET_CHILD_SUBREAPER = 36
_LARGEST_MESSAGE = 1 << 20


def _adopt_orphans() -> None:
    """Have this process, not init, inherit any descendant whose parent dies."""
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)


def _children() -> set[int]:
    """The ids of this process's children, adopted ones included."""
    return {process.pid for process in processes.system.list_all() if process.parent == os.getpid()}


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


def _prepare(server: int) -> None:
    """Runs in a new worker, once it has the caller's environment."""
    time.tzset()
    forkserver.inherit(server)
    # Python 3.14 would start a task's `DataLoader` workers afresh, where no class from a script or cell exists.
    of_python.fork_by_default()


class _Server:
    """Forks a worker for each request on `control`, and reports its process id and later its exit code."""

    def __init__(self, control: socket.socket, own_fds: tuple[int, ...] = ()) -> None:
        self._control = control
        self._own_fds = own_fds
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
        own = received[: -len(ForkFds._fields)]
        fork_fds = ForkFds(*received[len(own) :])
        pid = os.fork()
        if pid == 0:
            self._leave_server(own, fork_fds)
            if request == NEW_SERVER:
                _become_server(own[0], fork_fds)
            startup.run_and_exit(WorkerFds(*own), prepare=lambda: _prepare(fork_fds.server))
        with contextlib.suppress(OSError):
            os.setpgid(pid, pid)  # as the worker does, since either may run first
            os.write(fork_fds.status, STATUS.pack(pid))
        self._status_pipes[pid] = fork_fds.status
        self._poller.register(fork_fds.status, 0)
        for fd in set(received) - {fork_fds.status}:
            os.close(fd)

    def _leave_server(self, fds: list[int], fork_fds: ForkFds) -> None:
        """In a new fork."""
        try:
            os.setpgid(0, 0)
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            self._control.close()
            os.dup2(fork_fds.stdout, 1)
            os.dup2(fork_fds.stderr, 2)
            for fd in (*fds, *fork_fds):
                os.set_inheritable(fd, False)
            unused = fork_fds.status, fork_fds.stdout, fork_fds.stderr, *self._own_fds
            for fd in (*unused, self._signal_reader, self._signal_writer, *self._status_pipes.values()):
                os.close(fd)
            _arm_lifeline(fork_fds.lifeline)
            _adopt_orphans()  # so that whatever the server inherits belongs to a dead worker
        except BaseException:
            traceback.print_exc()
            os._exit(1)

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


def _become_server(fd: int, fork_fds: ForkFds) -> NoReturn:
    try:
        os.close(fork_fds.server)
        control = socket.socket(fileno=fd)
        control.setblocking(True)
        modules, environment, sys.path[:] = pickle.loads(control.recv(_LARGEST_MESSAGE))
        os.environ.clear()
        os.environ.update(environment)
        importlib.invalidate_caches()
        gc.disable()
        for name in modules:
            with contextlib.suppress(BaseException):  # a worker that needs it will say what is wrong
                preload.import_one(name)
        startup.warm_up()
        _Server(control, own_fds=(fork_fds.lifeline,)).serve()
    except BaseException:
        traceback.print_exc()
    os._exit(0)


def main(control: int) -> NoReturn:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())  # the thread that started us may block some, as Ray's do
    startup.warm_up()
    _Server(socket.socket(fileno=control)).serve()
    sys.stderr.flush()
    os._exit(0)
