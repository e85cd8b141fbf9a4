"""What connections and wakeups have in common on POSIX and on Windows."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

from gpupool._os import forks

# What a selector waits for. They are poll's own numbers.
READ = 1
WRITE = 4


class BaseConnection(Protocol):
    """One end of a two-way flow of bytes between two processes, which can also pass descriptors."""

    def send(self, data: bytes | memoryview, fd: int | None = None, wait: bool = False) -> int:
        """Returns how many bytes it took. With them goes `fd`, which must have been through `export_fd`.

        Raises `ConnectionError` if the peer is gone.
        """

    def receive_into(self, buffer: memoryview, wait: bool) -> int | None:
        """Returns how many bytes came: None for none yet, and 0 once the peer has closed."""

    def export_fd(self, fd: int) -> int:
        """Prepare to pass `fd`. Returns the number to tell the peer, for its `import_fd`."""

    def import_fd(self, number: int) -> int:
        """This process's own copy of the descriptor that the peer exported, or -1 if it could not be passed."""

    def wait(self, timeout: float | None) -> bool:
        """Whether there is something to read within `timeout` seconds."""

    def close(self) -> None: ...


class _Switch(dict[str, Any]):
    """Holds a wakeup's argument until it is closed. A dict, so that reading and closing it run no Python code.

    It compares by identity, as `forks.close_in_forks` needs.
    """

    close = dict.clear
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


class BaseWakeup:
    """Wakes a selector from another thread by calling `notify(argument)`. Once closed, or in a fork, it is inert."""

    def __init__(self, notify: Callable[[Any], object], argument: object) -> None:
        self._switch = forks.close_in_forks(_Switch(argument=argument))
        arguments_until_closed = iter(functools.partial(self._switch.get, "argument"), None)
        # A callback for weak references. It is made of built-ins, so it runs no Python code. Its own argument
        # becomes the default of `next`, and so is ignored.
        self.wake_from_c = functools.partial(next, map(notify, arguments_until_closed))
        # Guards the descriptor against being closed, and its number reused, during a `wake`.
        self._lock = threading.RLock()

    def wake(self) -> None:
        if self._switch:
            with self._lock:
                self.wake_from_c(None)

    def close(self) -> None:
        with self._lock:
            self._switch.close()
