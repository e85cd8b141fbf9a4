"""Feeding a GPU by hand from one process: page-locked buffers used again and again, and a stream for each direction."""

import collections
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from values import convert, leaves

DEPTH = 3  # one task is staged while one uploads and computes, and one downloads
ALIGNMENT = 256
WORTH_A_STREAM = 512 << 10  # bytes. Below this, switching streams costs more than overlapping gains


class View(NamedTuple):
    """A value laid out in a buffer."""

    memory: torch.Tensor
    leaves: list[torch.Tensor]
    value: Any

    @classmethod
    def of(cls, memory: torch.Tensor, offsets: list[int], like: Any) -> "View":
        tensors = []
        for offset, leaf in zip(offsets, leaves(like), strict=True):
            # A transposed tensor keeps its strides, so that copying it is a plain copy of bytes.
            strides = torch.empty_like(leaf, device="cpu").stride()
            tensors.append(memory[offset : offset + leaf.nbytes].view(leaf.dtype).as_strided(leaf.shape, strides))
        places = iter(tensors)
        return cls(memory, tensors, convert(like, lambda _: next(places)))


class Buffer:
    """Page-locked memory and its twin on the device. All the tensors of a value cross in one copy."""

    def __init__(self, device: str) -> None:
        self.device = device
        self.host = self.twin = torch.empty(0, dtype=torch.uint8)
        self.known: dict[Any, tuple[View, View]] = {}

    def views(self, value: Any, tensors: list[torch.Tensor]) -> tuple[View, View]:
        key = tuple([leaf.shape for leaf in tensors])
        if key not in self.known:
            *offsets, size = 0, *itertools.accumulate(leaf.nbytes + -leaf.nbytes % ALIGNMENT for leaf in tensors)
            if size > len(self.host):
                self._grow(max(size, 2 * len(self.host)))
            self.known[key] = View.of(self.host[:size], offsets, value), View.of(self.twin[:size], offsets, value)
        return self.known[key]

    def _grow(self, size: int) -> None:
        self.known.clear()
        self.host = torch.empty(size, dtype=torch.uint8, pin_memory=self.device == "cuda")
        self.twin = torch.empty(size, dtype=torch.uint8, device=self.device)
        # The allocator may hand out memory that queued kernels still use, which only their own stream respects.
        getattr(torch, self.device).synchronize()


class Slot:
    def __init__(self, device: str) -> None:
        self.argument, self.result = Buffer(device), Buffer(device)
        self.uploaded, self.computed, self.downloaded = (getattr(torch, device).Event() for _ in range(3))
        self.leaving: Any = None  # held until it has left, or the allocator would give its memory to the next task
        self.landed: Any = None

    def finish(self) -> Any:
        self.downloaded.synchronize()
        self.leaving = None
        return self.landed


class Pipeline:
    """For one task function. On the CPU, torch's streams and events do nothing and the same code runs."""

    def __init__(self, task: Callable[[Any], Any], device: str) -> None:
        self.task, self.backend = task, getattr(torch, device)
        self.slots = [Slot(device) for _ in range(DEPTH)]
        self.up, self.compute, self.down = self.backend.Stream(), self.backend.current_stream(), self.backend.Stream()

    def map(self, items: Iterable[Any]) -> Iterator[Any]:
        """Each result lies in a buffer that is written again once the next is asked for."""
        busy: collections.deque[Slot] = collections.deque()
        for item, slot in zip(items, itertools.cycle(self.slots)):
            if len(busy) == DEPTH:
                yield busy.popleft().finish()
            self._download(slot, self.task(self._upload(slot, item)))
            busy.append(slot)
        while busy:
            yield busy.popleft().finish()

    def _upload(self, slot: Slot, item: Any) -> Any:
        tensors = leaves(item)
        host, twin = slot.argument.views(item, tensors)
        torch._foreach_copy_(host.leaves, tensors)
        if host.memory.nbytes < WORTH_A_STREAM:
            twin.memory.copy_(host.memory, non_blocking=True)
        else:
            with self.backend.stream(self.up):
                twin.memory.copy_(host.memory, non_blocking=True)
            slot.uploaded.record(self.up)
            slot.uploaded.wait(self.compute)
        return twin.value

    def _download(self, slot: Slot, result: Any) -> None:
        tensors = leaves(result)
        host, twin = slot.result.views(result, tensors)
        target, source = host.leaves[0], tensors[0]
        if len(tensors) > 1:
            torch._foreach_copy_(twin.leaves, tensors)
            target, source = host.memory, twin.memory
        slot.leaving, slot.landed = result, host.value
        if host.memory.nbytes < WORTH_A_STREAM:
            target.copy_(source, non_blocking=True)
            slot.downloaded.record(self.compute)
        else:
            slot.computed.record(self.compute)
            slot.computed.wait(self.down)
            with self.backend.stream(self.down):
                target.copy_(source, non_blocking=True)
            slot.downloaded.record(self.down)
