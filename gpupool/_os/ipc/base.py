"""What the channel's forms have in common."""

import functools
import threading
from collections.abc import Callable
from typing import Any, Protocol

from gpupool._os import forks

# What a selector waits for. They are poll's own numbers.
READ, WRITE = 1, 4


class BaseConnection(Protocol):
    def send(self, data: bytes | memoryview, fd: int | None = None, wait: bool = False) -> int:
        """How many bytes it took. With them goes `fd`, if it was offered. `ConnectionError` if the peer is gone."""

    def receive_into(self, buffer: memoryview, wait: bool) -> int | None:
        """How many bytes came: None for none yet, and 0 at the end."""

    def export_fd(self, fd: int) -> int:
        """The number for which the peer's `import_fd` gives its own copy of `fd`."""

    def import_fd(self, number: int) -> int:
        """-1 if the descriptor could not be passed."""

    def wait(self, timeout: float | None) -> bool:
        """Whether there is something to read within `timeout` seconds."""

    def close(self) -> None: ...


class _Muffler(dict[str, Any]):
    close = dict.clear
    __hash__ = object.__hash__  # type: ignore[assignment]
    __eq__ = object.__eq__


class BaseWakeup:
    """Wakes a selector from another thread. It is silent once closed, and in a fork."""

    def __init__(self, strike: Callable[[Any], object], sound: object) -> None:
        self._muffler = forks.close_in_forks(_Muffler(sound=sound))
        # For weak references: it ignores its argument, and runs no Python code.
        self.wake_from_c = functools.partial(
            next, map(strike, iter(functools.partial(self._muffler.get, "sound"), None))
        )
        # Guards the descriptor against being closed, and its number reused, during a ring.
        self._lock = threading.RLock()

    def wake(self) -> None:
        if self._muffler:
            with self._lock:
                self.wake_from_c(None)

    def close(self) -> None:
        with self._lock:
            self._muffler.close()
