"""A lock that every user of the machine knows by its name. It has no file, so there is none to own or to leave behind.

It lasts until it is closed or its process dies, and forks do not keep it. A container has names of its own, unless it
shares the machine's network.
"""

import ctypes
import errno
import socket
import sys

from gpupool._os import forks

if sys.platform == "win32":
    from gpupool._os import win32

    _ACCESS_DENIED = 5
    _ALREADY_EXISTS = 183

    def try_lock(name: str) -> forks.Closable | None:
        """None if another has it, in this process or any other. The lock is an event, which nobody sets."""
        ctypes.set_last_error(0)
        value = win32.kernel.CreateEventW(None, True, False, f"Global\\{name}")
        error = ctypes.get_last_error()
        if error == _ACCESS_DENIED:  # it is another user's
            return None
        event = win32.Handle(value)
        if error == _ALREADY_EXISTS:
            event.close()
            return None
        return event

else:

    def try_lock(name: str) -> forks.Closable | None:
        """None if another has it, in this process or any other. The lock is a socket, which never listens."""
        with forks.lock:
            lock = forks.close_in_forks(socket.socket(socket.AF_UNIX))
        try:
            lock.bind(f"\0{name}")
        except OSError as error:
            lock.close()
            if error.errno != errno.EADDRINUSE:
                raise
            return None
        return lock
