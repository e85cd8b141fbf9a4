"""On Windows, a worker is a new interpreter, in a job object that ends it and its children with the caller."""

import contextlib
import ctypes
import msvcrt
import os
import subprocess
import sys
from collections.abc import Mapping

from gpupool._internals import of_python
from gpupool._launch import interpreter
from gpupool._launch.process import FAULT_ADVICE, MEMORY_ADVICE, ExitStatus, LocalProcess, Notify
from gpupool._os import processes, win32
from gpupool._os.ipc.windows import HandleSource
from gpupool._os.win32 import Handle, kernel
from gpupool._protocol.worker_fds import WorkerFds

if sys.platform != "win32":
    raise ImportError("this module is for Windows")

# The program comes through stdin, since it holds handles that can only be made once the process exists.
_READ_PROGRAM = "import sys; exec(sys.stdin.buffer.read())"
# JOBOBJECT_EXTENDED_LIMIT_INFORMATION: its class, its size in 32-bit words, and which of them is LimitFlags.
_EXTENDED_LIMITS = 9
_LIMITS_WORDS = 36
_LIMIT_FLAGS_INDEX = 4
_KILL_ON_JOB_CLOSE = 0x2000
_DIE_ON_UNHANDLED_EXCEPTION = 0x400  # with no dialog
# As in `multiprocessing`, which reports it as -15.
_ENDED_BY_US = 0x10000
_MISSING_DLL = "Reinstall torch, and the Visual C++ runtime that it needs."
# By NTSTATUS code: the cause of death, and advice.
_STATUSES = {
    0xC0000005: ("an access violation", FAULT_ADVICE),
    0xC0000006: ("an error in reading a mapped page", MEMORY_ADVICE),
    0xC0000017: ("a lack of memory", "Use less, or enlarge the paging file."),
    0xC000001D: ("an illegal instruction", "A library may have been built for a newer processor."),
    0xC0000094: ("an integer division by zero", FAULT_ADVICE),
    0xC00000FD: ("a stack overflow", "Look for a recursion that does not end."),
    0xC000012D: ("a full paging file", "Use less memory, or enlarge that file."),
    0xC0000135: ("a missing DLL", _MISSING_DLL),
    0xC0000139: ("a DLL of the wrong version", _MISSING_DLL),
    0xC000013A: ("Ctrl-Break, or the closing of its console", "Start the job again."),
    0xC0000142: ("a DLL that failed to start", _MISSING_DLL),
    0xC0000374: ("a corrupted heap", FAULT_ADVICE),
    0xC0000409: ("a call of abort(), or a buffer overrun", FAULT_ADVICE),
    0xE06D7363: ("an uncaught C++ exception", FAULT_ADVICE),
}


def exit_status_of(code: int) -> ExitStatus:
    if code == _ENDED_BY_US:
        return ExitStatus(-15, "was ended by its pool")
    if code in _STATUSES:
        cause, advice = _STATUSES[code]
        return ExitStatus(code, f"died of {cause} (0x{code:08X})", advice)
    if code == 3:
        return ExitStatus(code, "exited with code 3, which is what abort() and a fatal signal give")
    return ExitStatus(code, f"exited with code 0x{code:08X}" if code >> 31 else f"exited with code {code}")


def _new_job() -> Handle:
    job = Handle(kernel.CreateJobObjectW(None, None))
    limits = (ctypes.c_uint32 * _LIMITS_WORDS)()
    limits[_LIMIT_FLAGS_INDEX] = _KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION
    win32.check(kernel.SetInformationJobObject(job.value, _EXTENDED_LIMITS, limits, ctypes.sizeof(limits)))
    return job


def _python(environment: dict[str, str]) -> str:
    """The interpreter to start. It may add to `environment`.

    A virtual environment's python.exe only starts the real one, whose process is the one that we need.
    """
    real: str = getattr(sys, "_base_executable", sys.executable)
    if os.path.normcase(real) != os.path.normcase(sys.executable):
        environment["__PYVENV_LAUNCHER__"] = sys.executable
    return real


def _output_fd(fd: int, stack: contextlib.ExitStack) -> int:
    """A copy of `fd`, for a worker to inherit as stdout or stderr, or the null device in a program without a console.

    If another thread redirected `fd` itself during the launch, its old handle's number might by then be anything's.
    """
    try:
        os.fstat(fd)
        copy = os.dup(fd)
        stack.callback(os.close, copy)
        return copy if msvcrt.get_osfhandle(copy) > 0 else subprocess.DEVNULL
    except OSError:
        return subprocess.DEVNULL


class _SpawnedProcess(LocalProcess):
    """A worker in a job object of its own. An event stands in for the signal that would interrupt it."""

    def __init__(self, environment: Mapping[str, str], notify: Notify) -> None:
        self._environment = dict(environment)
        super().__init__(notify)

    def _start(self, fds: WorkerFds, theirs: contextlib.ExitStack) -> None:
        self._job = self._own(_new_job())
        self._interrupt_event = self._own(Handle.event())
        flags = subprocess.CREATE_NEW_PROCESS_GROUP  # out of reach of Ctrl-C
        if not kernel.GetConsoleCP():
            flags |= subprocess.CREATE_NO_WINDOW
        self._child = child = subprocess.Popen(
            [_python(self._environment), *of_python.interpreter_flags(), "-c", _READ_PROGRAM],
            stdin=subprocess.PIPE,
            stdout=_output_fd(1, theirs),
            stderr=_output_fd(2, theirs),
            env=self._environment,
            creationflags=flags,
        )
        self._ours.callback(self._reap)
        self.pid = child.pid
        processes.launched[child.pid] = child
        process = int(child._handle)  # type: ignore[attr-defined,unused-ignore]
        assert child.stdin is not None
        theirs.enter_context(child.stdin)
        win32.check(kernel.AssignProcessToJobObject(self._job.value, process))
        self.sentinel = self._own(HandleSource(Handle(win32.duplicate_into(process, win32.THIS_PROCESS))))
        self._connection.set_peer(child.pid)
        fds = fds._replace(dumps=msvcrt.get_osfhandle(fds.dumps), reports=msvcrt.get_osfhandle(fds.reports))
        handles = tuple(win32.duplicate_into(handle, process) for handle in fds)
        interrupt_event = win32.duplicate_into(self._interrupt_event.value, process)
        child.stdin.write(interpreter.program("windows", (handles, interrupt_event, os.getpid())).encode())

    def _reap(self) -> None:
        self._child.kill()
        self._child.wait()
        self._child._handle.Close()  # type: ignore[attr-defined,unused-ignore]

    def has_ended(self) -> bool:
        if (code := self._child.poll()) is not None:
            self.exit_status = exit_status_of(code)
        return code is not None

    def interrupt(self) -> None:
        kernel.SetEvent(self._interrupt_event.value)

    def kill(self) -> None:
        kernel.TerminateJobObject(self._job.value, _ENDED_BY_US)

    terminate = kill


class Starter:
    """Starts each worker as a new interpreter, so it has nothing to prepare."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        pass

    def preload(self, modules: list[str], environment: Mapping[str, str]) -> None:
        pass

    def start(self, environment: Mapping[str, str], notify: Notify) -> LocalProcess:
        return _SpawnedProcess(environment, notify)
