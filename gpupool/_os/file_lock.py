"""A lock on a file that lasts until it is released or its process dies, and that forks do not keep.

POSIX drops a process's ordinary locks on a file, SQLite's too, when it closes any descriptor of that file, as
`shutil.copy` does. These belong to one descriptor instead.
"""

import contextlib
import errno
import os
import struct
import sys

from gpupool._os import forks, platform

if sys.platform == "win32":
    # A lock there belongs to its handle, and an open file cannot be replaced. So SQLite's own locks are enough.
    SQLITE_VFS: str | None = None

    class FileLock:
        """Does nothing."""

        def __init__(self, path: str, create: bool) -> None:
            pass

        def release(self) -> None:
            pass

else:
    import fcntl

    # For a file that is locked here, SQLite must take no locks, which would conflict with ours.
    SQLITE_VFS: str | None = "unix-none"

    class FileLock:
        """Holds a file's lock. Raises `BlockingIOError` if another has it, in this process or any other."""

        def __init__(self, path: str, create: bool) -> None:
            with forks.lock:
                descriptor = os.open(path, os.O_RDWR | (os.O_CREAT if create else 0), 0o644)
                self._file = forks.close_in_forks(open(descriptor, "r+b", buffering=0))  # noqa: SIM115
            try:
                self._set(is_locked=True)
            except BaseException:
                self._file.close()
                raise

        def release(self) -> None:
            if not self._file.closed:
                with self._file, contextlib.suppress(OSError):
                    self._set(is_locked=False)  # a child that has only just been forked may still have the descriptor

        def _set(self, is_locked: bool) -> None:
            if sys.platform == "linux" and not platform.PORTABLE:
                # Unlike `flock` on Linux, this kind also keeps out every other user of SQLite.
                whole_file = struct.pack("hhqqi4x", fcntl.F_WRLCK if is_locked else fcntl.F_UNLCK, os.SEEK_SET, 0, 0, 0)
                try:
                    fcntl.fcntl(self._file, getattr(fcntl, "F_OFD_SETLK", 37), whole_file)
                    return
                except OSError as error:
                    if error.errno != errno.EINVAL:  # a kernel or a sandbox without it
                        raise
            fcntl.flock(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB if is_locked else fcntl.LOCK_UN)
