"""What Windows itself says of a process's handles and mappings."""

import contextlib
import ctypes
import msvcrt
import os
import struct
from ctypes import byref, c_size_t, c_void_p
from ctypes.wintypes import DWORD, HANDLE

kernel, native = ctypes.WinDLL("kernel32"), ctypes.WinDLL("ntdll")
kernel.OpenProcess.restype = HANDLE

_HERE = HANDLE(-1)
_ALL_HANDLES, _NAME, _TYPE = 64, 1, 2
_MAY_DUPLICATE, _SAME_ACCESS = 0x40, 2
_DISK, _FOLDER = 1, 0x10
_MAPPED, _READ_WRITE, _WRITE_COPY = 0x40000, 0x04, 0x08


class _Region(ctypes.Structure):
    _fields_ = (
        ("start", c_size_t),
        ("view", c_size_t),
        ("access", DWORD),
        ("size", c_size_t),
        ("state", DWORD),
        ("protection", DWORD),
        ("kind", DWORD),
    )


def _about(handle, question):
    buffer = ctypes.create_string_buffer(4096)
    if native.NtQueryObject(HANDLE(handle), question, buffer, len(buffer), None):
        return ""
    length, text = struct.unpack_from("HP", buffer)
    return ctypes.wstring_at(text, length // 2) if length else ""


def name_of(handle):
    return _about(handle, _NAME)


def _handles_of(pid):
    buffer = ctypes.create_string_buffer(1 << 18)
    while native.NtQuerySystemInformation(_ALL_HANDLES, buffer, len(buffer), None):
        buffer = ctypes.create_string_buffer(2 * len(buffer))
    (count,) = struct.unpack_from("Q", buffer)
    entries = struct.iter_unpack("8xQQ16x", buffer[16 : 16 + 40 * count])
    return [handle for owner, handle in entries if owner == pid]


def _is_folder(handle):
    facts = (DWORD * 13)()
    is_on_disk = kernel.GetFileType(HANDLE(handle)) == _DISK  # asked of a pipe, the next question may wait
    return is_on_disk and kernel.GetFileInformationByHandle(HANDLE(handle), facts) and facts[0] & _FOLDER


def handles():
    """The kind and number of each of this process's.

    Not the standard three and the working folder, which tests replace; nor those to itself, which Jupyter leaks.
    """
    standard = set(map(msvcrt.get_osfhandle, range(3)))
    ours = {handle for handle in _handles_of(os.getpid()) if handle not in standard and not _is_folder(handle)}
    return {(_about(handle, _TYPE), handle) for handle in ours if kernel.GetProcessId(HANDLE(handle)) != os.getpid()}


def sections_of(pid):
    """The names of the shared memory that a process has open."""
    names = set()
    with contextlib.ExitStack() as stack:
        stack.callback(kernel.CloseHandle, process := HANDLE(kernel.OpenProcess(_MAY_DUPLICATE, False, pid)))
        for handle in _handles_of(pid):
            if kernel.DuplicateHandle(process, HANDLE(handle), _HERE, byref(copy := HANDLE()), 0, False, _SAME_ACCESS):
                if _about(copy.value, _TYPE) == "Section":
                    names.add(name_of(copy.value))
                kernel.CloseHandle(copy)
    return names


def _region(address):
    region = _Region()
    return region if kernel.VirtualQuery(c_void_p(address), byref(region), c_size_t(ctypes.sizeof(region))) else None


def view_at(address):
    """Where the mapping that holds `address` begins. None for a process's own memory."""
    region = _region(address)
    return region.view if region.kind == _MAPPED else None


def file_at(address):
    name = ctypes.create_unicode_buffer(1024)
    return name.value if kernel.K32GetMappedFileNameW(_HERE, c_void_p(address), name, len(name)) else None


def views():
    """Where each writable mapping of the paging file begins."""
    found, address = set(), 0
    while region := _region(address):
        if region.kind == _MAPPED and region.access in (_READ_WRITE, _WRITE_COPY) and not file_at(region.view):
            found.add(region.view)
        address = region.start + region.size
    return found
