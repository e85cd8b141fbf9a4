"""Telling the caller that a result has landed."""

import contextlib
import queue
import threading

import torch

from gpupool._device.nvidia import driver
from gpupool._device.nvidia.pinning import PageLocks
from gpupool._errors import GPUPoolError
from gpupool._os.ipc import Connection, postage
from gpupool._protocol.status_page import LANDED_AT, StatusPage


class Courier:
    """Sends a byte when a CUDA stream gets to it. At most two may be on their way.

    Where the system allows, the driver does so itself, even while a task holds the GIL. Elsewhere a thread does,
    and the GPU also counts on the board, where the caller looks if the byte is late.
    """

    def __init__(self, landings: Connection, status_page: StatusPage) -> None:
        self._landings = landings
        self._letters = [letter for _ in range(2) if (letter := postage.letter_for(landings))]
        self._events: queue.SimpleQueue[torch.cuda.Event] = queue.SimpleQueue()
        self._count = self._counter = 0
        if len(self._letters) < 2:
            with contextlib.suppress(GPUPoolError):
                self._counter = PageLocks(0).map_to_device(status_page.segment) + LANDED_AT
            threading.Thread(target=self._wait_and_send, name="gpupool-courier", daemon=True).start()

    def send_after(self, stream: torch.cuda.Stream) -> None:
        if len(self._letters) < 2:
            self._count += 1
            if self._counter:
                driver.load().cuStreamWriteValue32_v2(stream.cuda_stream, self._counter, self._count, 0)
            event = torch.cuda.Event(blocking=True)  # type: ignore[no-untyped-call]
            event.record(stream)
            self._events.put(event)
            return
        self._letters.reverse()
        (letter := self._letters[0]).write()
        if driver.load().cuLaunchHostFunc(stream.cuda_stream, letter.function, letter.argument):
            stream.synchronize()
            letter.send()

    def _wait_and_send(self) -> None:
        # After a fault the result is not whole, and the worker is about to end.
        with contextlib.suppress(RuntimeError, OSError):
            while True:
                self._events.get().synchronize()
                self._landings.send(b"\0", wait=True)
