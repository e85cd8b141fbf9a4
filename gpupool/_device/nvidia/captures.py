"""Undoing a CUDA graph capture that failed, or was never ended.

Torch then goes on believing that it is capturing: its generators refuse to draw, its allocator to give back memory,
and the capture's stream stays the current one. It cannot be asked about that, so captures are followed as they begin.
"""

import ctypes
import functools
import warnings
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from gpupool._device.nvidia import driver
from gpupool._internals import of_torch


class _Capture(NamedTuple):
    graph: Any
    stream: int
    pool: Any


class Captures:
    """Making one wraps `CUDAGraph`'s two methods, for the life of this worker."""

    def __init__(self, clear_error: Callable[[], object]) -> None:
        self._clear_error = clear_error
        # A graph writes to its outputs, whether or not a tensor still refers to them.
        self.have_begun = False
        # By the `id` of the graph.
        self.unfinished: dict[int, _Capture] = {}
        # Torch's allocators may still point at them.
        self._abandoned: list[_Capture] = []
        kind: Any = torch.cuda.CUDAGraph
        begin, end = kind.capture_begin, kind.capture_end

        @functools.wraps(begin)
        def capture_begin(graph: Any, pool: Any = None, *args: Any, **kwargs: Any) -> None:
            self.have_begun = True
            pool = pool or torch.cuda.graph_pool_handle()  # only one that we name can be closed later
            capture = _Capture(graph, of_torch.current_stream(), pool)
            begin(graph, pool, *args, **kwargs)
            self.unfinished[id(graph)] = capture

        @functools.wraps(end)
        def capture_end(graph: Any) -> None:
            end(graph)
            self.unfinished.pop(id(graph), None)

        kind.capture_begin = capture_begin
        kind.capture_end = capture_end

    def abandon(self) -> None:
        """Raises if the device is beyond use."""
        while self.unfinished:
            _, capture = self.unfinished.popitem()
            self._abandoned.append(capture)
            # It fails harmlessly where the capture is over.
            driver.load().cuStreamEndCapture(capture.stream, ctypes.byref(ctypes.c_void_p()))
            of_torch.close_graph_pool(capture.pool)
        self._clear_error()
        torch.cuda.set_stream(torch.cuda.default_stream())
        # Only a capture that ends well resets the generator.
        with warnings.catch_warnings(), torch.cuda.graph(torch.cuda.CUDAGraph()):
            warnings.simplefilter("ignore")  # that the graph is empty
