"""Telling when a fork, and every fork of that, has ended or has become another program.

A mark is a page of System V shared memory, which is attached just before the fork, and detached in the parent just
after it. Linux removes it with the last process that has it. So it lasts exactly as long as the other memory that the
fork has inherited, whatever descriptors that closes, and nothing is left to clean up.
"""

import ctypes
import errno
import mmap
from typing import NamedTuple

from gpupool._os import platform

_IPC_PRIVATE = _IPC_RMID = 0
_IPC_STAT = 2
_OWNER_ONLY = 0o600
_FAILED = ctypes.c_void_p(-1).value

_libc = platform.c_library()
if platform.HAS_FORK_MARKS:
    _libc.shmget.argtypes = [ctypes.c_int, ctypes.c_size_t, ctypes.c_int]
    _libc.shmat.restype = ctypes.c_void_p
    _libc.shmdt.argtypes = [ctypes.c_void_p]


class Mark(NamedTuple):
    """The mark of one fork, and where the parent has it until then."""

    id: int
    address: int

    def leave_to_fork(self) -> None:
        _libc.shmdt(self.address)

    def is_gone(self) -> bool:
        status = ctypes.create_string_buffer(256)  # more than any `shmid_ds`
        return _libc.shmctl(self.id, _IPC_STAT, status) != 0 and ctypes.get_errno() in (errno.EINVAL, errno.EIDRM)


def attach() -> Mark | None:
    """None where the system has no such memory, or hides it as soon as it is due to be removed."""
    if not platform.HAS_FORK_MARKS or (id := _libc.shmget(_IPC_PRIVATE, mmap.PAGESIZE, _OWNER_ONLY)) < 0:
        return None
    try:
        mark = Mark(id, _libc.shmat(id, None, 0))
    finally:
        _libc.shmctl(id, _IPC_RMID, None)
    if mark.address == _FAILED:
        return None
    if mark.is_gone():
        mark.leave_to_fork()
        return None
    return mark
