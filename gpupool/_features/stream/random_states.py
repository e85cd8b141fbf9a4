"""Giving a stream its own copy of the global random generators, so that other tasks do not take its numbers."""

import hashlib
import pickle
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import torch


class _Source(NamedTuple):
    """A global generator. Its state is bytes, so that two can be compared."""

    get_state: Callable[[], bytes]
    set_state: Callable[[bytes], object]
    seed: Callable[[int], object]


def _pickled(get: Callable[[], Any], put: Callable[[Any], object], seed: Callable[[int], object]) -> _Source:
    return _Source(lambda: pickle.dumps(get()), lambda state: put(pickle.loads(state)), seed)


def _of_torch(generator: torch.Generator) -> _Source:
    return _Source(
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
        generator.manual_seed,
    )


class RandomStates:
    """One stream's. It shares each generator with the worker's tasks until it first seeds it or draws from it."""

    def __init__(self) -> None:
        self._sources = [
            _pickled(random.getstate, random.setstate, random.seed),
            _pickled(lambda: np.random.get_state(legacy=False), np.random.set_state, np.random.seed),
            *map(_of_torch, [torch.default_generator, *torch.cuda.default_generators]),
        ]
        self._own: dict[_Source, bytes] = {}
        # The worker's, while the stream's are in place.
        self._outside: dict[_Source, bytes] = {}

    def put_in_place(self) -> None:
        self._outside = {source: source.get_state() for source in self._sources}
        for source, state in self._own.items():
            source.set_state(state)

    def set_aside(self) -> None:
        for source, outside in self._outside.items():
            state = source.get_state()
            if source in self._own:
                self._own[source] = state
                source.set_state(outside)
            elif state != outside:
                self._own[source] = state
                # Going back would repeat the stream's numbers. This seed keeps a seeded worker repeatable.
                source.seed(int.from_bytes(hashlib.sha256(outside).digest()[:4], "little"))

    def end(self) -> None:
        """Where no task came in between, the stream's seeds outlive it, as a task's do."""
        for source in self._own:
            source.set_state(self._outside[source])
