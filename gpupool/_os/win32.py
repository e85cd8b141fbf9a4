"""The parts of Windows' API that gpupool uses for processes, pipes and shared memory, through ctypes."""

import ctypes
import math
import sys
import weakref
from collections.abc import Sequence
from ctypes import c_size_t, c_void_p
from ctypes.wintypes import BOOL, DWORD, HANDLE, LPCWSTR
from typing import Any

if sys.platform != "win32":
    raise ImportError("this module is for Windows")

INVALID_HANDLE = c_void_p(-1).value
THIS_PROCESS = -1
_INFINITE = 0xFFFFFFFF
_WAIT_TIMEOUT = 258
_WAIT_FAILED = 0xFFFFFFFF
_MAX_WAIT_OBJECTS = 64
_DUPLICATE_SAME_ACCESS = 2
_WT_EXECUTEINWAITTHREAD = 0x4
_WT_EXECUTEONLYONCE = 0x8

# By function: the type of its result, then those of its arguments.
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "AssignProcessToJobObject": (BOOL, HANDLE, HANDLE),
    "CancelIoEx": (BOOL, HANDLE, c_void_p),
    "CloseHandle": (BOOL, HANDLE),
    "ConnectNamedPipe": (BOOL, HANDLE, c_void_p),
    "CreateEventW": (HANDLE, c_void_p, BOOL, BOOL, LPCWSTR),
    "CreateFileMappingW": (HANDLE, HANDLE, c_void_p, DWORD, DWORD, DWORD, LPCWSTR),
    "CreateFileW": (HANDLE, LPCWSTR, DWORD, DWORD, c_void_p, DWORD, DWORD, HANDLE),
    "CreateJobObjectW": (HANDLE, c_void_p, LPCWSTR),
    "CreateNamedPipeW": (HANDLE, LPCWSTR, *[DWORD] * 6, c_void_p),
    "CreatePipe": (BOOL, c_void_p, c_void_p, c_void_p, DWORD),
    "DuplicateHandle": (BOOL, HANDLE, HANDLE, HANDLE, c_void_p, DWORD, BOOL, DWORD),
    "GetConsoleCP": (DWORD,),
    "GetNamedPipeClientProcessId": (BOOL, HANDLE, c_void_p),
    "GetNamedPipeServerProcessId": (BOOL, HANDLE, c_void_p),
    "GetOverlappedResult": (BOOL, HANDLE, c_void_p, c_void_p, BOOL),
    "GlobalMemoryStatusEx": (BOOL, c_void_p),
    "MapViewOfFile": (c_void_p, HANDLE, DWORD, DWORD, DWORD, c_size_t),
    "OpenEventW": (HANDLE, DWORD, BOOL, LPCWSTR),
    "OpenProcess": (HANDLE, DWORD, BOOL, DWORD),
    "PeekNamedPipe": (BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p, c_void_p),
    "QueryInformationJobObject": (BOOL, HANDLE, ctypes.c_int, c_void_p, DWORD, c_void_p),
    "ReadFile": (BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p),
    "RegisterWaitForSingleObject": (BOOL, c_void_p, HANDLE, c_void_p, c_void_p, DWORD, DWORD),
    "ResetEvent": (BOOL, HANDLE),
    "SetEvent": (BOOL, HANDLE),
    "SetInformationJobObject": (BOOL, HANDLE, ctypes.c_int, c_void_p, DWORD),
    "SetNamedPipeHandleState": (BOOL, HANDLE, c_void_p, c_void_p, c_void_p),
    "TerminateJobObject": (BOOL, HANDLE, DWORD),
    "UnmapViewOfFile": (BOOL, c_void_p),
    "UnregisterWaitEx": (BOOL, HANDLE, HANDLE),
    "WaitForMultipleObjects": (DWORD, DWORD, c_void_p, BOOL, DWORD),
    "WriteFile": (BOOL, HANDLE, c_void_p, DWORD, c_void_p, c_void_p),
}

# Our own instance, so that these signatures reach no other library.
kernel = ctypes.WinDLL("kernel32", use_last_error=True)
for _name, (_result, *_arguments) in _SIGNATURES.items():
    getattr(kernel, _name).restype = _result
    getattr(kernel, _name).argtypes = _arguments


def last_error() -> OSError:
    return ctypes.WinError(ctypes.get_last_error())


def check(result: int | None) -> int:
    """Return a call's result, or raise its error if that result means failure."""
    if not result or result == INVALID_HANDLE:
        raise last_error()
    return result


class Handle:
    """Owns a Windows handle, and closes it on `close` or with the last reference."""

    def __init__(self, value: int | None) -> None:
        self.value = check(value)
        self._close = weakref.finalize(self, kernel.CloseHandle, value)
        self._close.atexit = False

    @classmethod
    def event(cls, name: str | None = None) -> "Handle":
        """A new manual-reset event: it stays set until it is reset."""
        return cls(kernel.CreateEventW(None, True, False, name))

    @property
    def closed(self) -> bool:
        return not self._close.alive

    def fileno(self) -> int:
        return self.value

    def is_set(self) -> bool:
        return bool(wait([self.value], 0))

    def close(self) -> None:
        self._close()


def duplicate_into(handle: int, process: int) -> int:
    """Copy `handle` into `process`, and return its number there."""
    theirs = HANDLE()
    check(kernel.DuplicateHandle(THIS_PROCESS, handle, process, ctypes.byref(theirs), 0, False, _DUPLICATE_SAME_ACCESS))
    return theirs.value or 0


def _first(handles: Sequence[int], milliseconds: int) -> int | None:
    """Wait for at most 64 handles. Returns the index of the first that is set, or None if the time is up."""
    index: int = kernel.WaitForMultipleObjects(len(handles), (HANDLE * len(handles))(*handles), False, milliseconds)
    if index == _WAIT_FAILED:
        raise last_error()
    return None if index == _WAIT_TIMEOUT else index


def _sleep_on_many(handles: Sequence[int], milliseconds: int) -> None:
    """One wait takes 64 handles. The system's own threads wait for the rest, and set one event."""
    any_other = Handle.event()
    registrations = []
    flags = _WT_EXECUTEINWAITTHREAD | _WT_EXECUTEONLYONCE
    try:
        for handle in handles[_MAX_WAIT_OBJECTS - 1 :]:
            registration = HANDLE()
            check(
                kernel.RegisterWaitForSingleObject(
                    ctypes.byref(registration), handle, kernel.SetEvent, any_other.value, _INFINITE, flags
                )
            )
            registrations.append(registration)
        _first([*handles[: _MAX_WAIT_OBJECTS - 1], any_other.value], milliseconds)
    finally:
        for registration in registrations:
            kernel.UnregisterWaitEx(registration, INVALID_HANDLE)
        any_other.close()


def wait(handles: Sequence[int], timeout: float | None) -> list[int]:
    """The index of each handle that is set, once any is or the time is up."""
    milliseconds = _INFINITE if timeout is None else math.ceil(min(_INFINITE - 1, max(0.0, timeout) * 1000))
    if milliseconds and len(handles) > _MAX_WAIT_OBJECTS:
        if found := wait(handles, 0):
            return found
        _sleep_on_many(handles, milliseconds)
        milliseconds = 0
    found = []
    start = 0
    while start < len(handles):
        index = _first(handles[start : start + _MAX_WAIT_OBJECTS], milliseconds)
        if index is None:
            start += _MAX_WAIT_OBJECTS
        else:
            found.append(start + index)
            start += index + 1
        milliseconds = 0
    return found
