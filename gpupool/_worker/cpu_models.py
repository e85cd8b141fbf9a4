"""Noticing a GPU worker that computes for seconds with a model on the CPU, and leaves its GPU unused.

There are two signs. A thread looks at the running task now and then, which costs the task nothing, and may find it
inside such a model. And a worker that has never used its GPU may still hold one when a task has ended. Holding one in
the middle of a task is no sign: that is how every model is loaded.
"""

import gc
import sys
import threading
import time
import types
from collections.abc import Callable, Iterable

import torch

from gpupool._protocol.messages import ModelOnCPU
from gpupool._protocol.wire_format import Message

_SECONDS_BETWEEN_LOOKS = 0.5
_LOOKS_UNTIL_SURE = 4


def _size_on_cpu(module: torch.nn.Module) -> int:
    """The number of its weights, or 0 unless all are on the CPU."""
    try:
        weights = list(module.parameters())
    except (AttributeError, RuntimeError):  # it is being built, or changed
        return 0
    on_cpu = all(weight.is_cpu and not torch.nn.parameter.is_lazy(weight) for weight in weights)
    return sum(weight.numel() for weight in weights) if on_cpu else 0


def _largest_on_cpu(objects: Iterable[object]) -> str | None:
    """The class's name of the largest such model among them, or of the first if one is all of another."""
    # By `type`, since a lazy proxy would wake at `isinstance`.
    modules: list[torch.nn.Module] = [one for one in objects if issubclass(type(one), torch.nn.Module)]  # type: ignore[misc]
    largest = max(modules, key=_size_on_cpu, default=None)
    return type(largest).__name__ if largest is not None and _size_on_cpu(largest) else None


def _running_model(frame: types.FrameType | None) -> str | None:
    """The model on the CPU whose `forward` this stack is in, if any."""
    frames = []
    while frame is not None:
        frames.append(frame)
        frame = frame.f_back
    if not any(one.f_code.co_name in ("forward", "_call_impl") for one in frames):
        return None
    methods = [one for one in reversed(frames) if one.f_code.co_varnames[:1] == ("self",)]
    return _largest_on_cpu([one.f_locals.get("self") for one in methods])


class CPUModelWatch:
    """Tells the caller which model runs on the CPU, and tells it again once the GPU is in use."""

    def __init__(
        self, gpu_uses: Callable[[], int], is_busy: Callable[[], bool], send: Callable[[Message], None]
    ) -> None:
        """`gpu_uses` counts what tasks have done on the GPU. All three are called on the watch's own thread."""
        self._gpu_uses = gpu_uses
        self._is_busy = is_busy
        self._send = send
        self._uses_at_start = self._uses = gpu_uses()
        self._reported: str | None = None
        # Since the GPU was last used: the looks that found a task running, and those that found it in a model.
        self._busy_looks = 0
        self._looks_in_model = 0
        self._next_search = _LOOKS_UNTIL_SURE
        # Asks the worker's own thread to call `search` after its task. No other may walk the heap.
        self.wants_search = False
        self._is_awake = threading.Event()

    def set_awake(self, is_awake: bool) -> None:
        """A worker that has long been idle lets the watch sleep."""
        if is_awake:
            self._is_awake.set()
        else:
            self._is_awake.clear()

    def start(self) -> None:
        self.set_awake(True)
        if self._uses_at_start:  # otherwise there is no GPU, or its allocator keeps no count
            threading.Thread(target=self._watch, name="gpupool-watch", daemon=True).start()

    def _watch(self) -> None:
        main = threading.main_thread().ident or 0
        while self._is_awake.wait():
            time.sleep(_SECONDS_BETWEEN_LOOKS)
            if self._is_busy():
                self.look(lambda: sys._current_frames().get(main))

    def look(self, stack: Callable[[], types.FrameType | None]) -> None:
        """One look at a running task."""
        uses = self._gpu_uses()
        if uses > self._uses:
            self._uses = uses
            self._busy_looks = self._looks_in_model = 0
            self._report(None)
        elif self._reported is None:
            self._busy_looks += 1
            if self._uses == self._uses_at_start and self._busy_looks >= self._next_search:
                self._next_search *= 2
                self.wants_search = True
            if model := _running_model(stack()):
                self._looks_in_model += 1
                if self._looks_in_model >= _LOOKS_UNTIL_SURE:
                    self._report(model)

    def search(self) -> None:
        self.wants_search = False
        if self._reported is None and self._gpu_uses() <= self._uses_at_start:
            gc.collect()
            self._report(_largest_on_cpu(gc.get_objects()))

    def _report(self, model: str | None) -> None:
        if model != self._reported:
            self._reported = model
            self._send(ModelOnCPU(model))
