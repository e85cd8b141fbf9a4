"""One short job for each feature. Each checks all that it gets, and raises `WrongError` at the first difference."""

import contextlib
import io
import itertools
import logging
import os
import random
import tempfile
from collections import deque
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from gpupool import GPUPoolExecutor, current_worker, per_worker, share, split_on_oom

# Elements of four bytes: in the message, on either side of its limit, and up to 16 MiB in shared memory.
SIZES = (0, 1, 256, 16_000, 17_000, 262_144, 1_000_000, 4_194_304)
KEPT_RESULTS = 8
LOG = logging.getLogger("soak")


class WrongError(Exception):
    pass


class Item(NamedTuple):
    """It stands for the tensor of `size` whole numbers from `first`."""

    first: int
    size: int

    def tensor(self, device: torch.device | None = None) -> torch.Tensor:
        return torch.arange(self.first, self.first + self.size, dtype=torch.int32, device=device)

    def check_tripled(self, result: torch.Tensor) -> None:
        """With NumPy, which a fork can use too."""
        if not np.array_equal(result.numpy(), np.arange(self.first, self.first + self.size, dtype=np.int32) * 3):
            raise WrongError(f"{self} gave {result}")


class Heard(io.TextIOBase):
    """A stream that keeps each word until it is asked for."""

    def __init__(self) -> None:
        self.words: set[str] = set()

    def write(self, text: str) -> int:
        self.words.update(text.split())
        return len(text)


class Shared:
    """What all the threads have in common."""

    def __init__(self, executor: GPUPoolExecutor, workers: int) -> None:
        self.executor = executor
        self.workers = workers
        self.heard = Heard()
        self.kept: deque[tuple[Item, torch.Tensor]] = deque(maxlen=KEPT_RESULTS)
        # The process ids of workers that have lately answered.
        self.pids: deque[int] = deque(maxlen=16)

    def check_kept(self) -> None:
        for item, result in self.kept.copy():
            item.check_tripled(result)


def expect(got: object, wanted: object) -> None:
    if got != wanted:
        raise WrongError(f"got {got!r:.300}, and not {wanted!r:.300}")


def triple(x: torch.Tensor) -> torch.Tensor:
    return x * 3


def tripled(item: Item) -> torch.Tensor:
    return item.tensor(current_worker().device) * 3


def produce(items: list[Item]) -> Iterator[torch.Tensor]:
    yield from map(tripled, items)


@per_worker
def load(first: int) -> torch.Tensor:
    return tripled(Item(first, 100_000))


@split_on_oom
def triple_few(batch: torch.Tensor) -> torch.Tensor:
    if len(batch) > 5:
        raise torch.OutOfMemoryError
    return batch * 3


def speak(word: str) -> None:
    print(f"printed-{word}")
    LOG.warning("logged-%s", word)


# As a notebook's cell that is run again and again.
_CELL = """
class Box:
    factor = FACTOR

    def __init__(self, value):
        self.value = value

def fill():
    return Box(TABLE * Box.factor)
"""


class Jobs:
    """One thread's jobs. Every method whose name is in `NAMES` is one."""

    NAMES = (
        "submit",
        "map",
        "map_unordered",
        "checkpoint",
        "stream",
        "run_all",
        "batched",
        "share",
        "per_worker",
        "split_on_oom",
        "map_batches",
        "output",
        "new_code",
    )

    def __init__(self, shared: Shared, seed: str) -> None:
        self._shared = shared
        self._executor = shared.executor
        self.random = random.Random(seed)

    def _items(self, count: int, sizes: tuple[int, ...] = SIZES) -> list[Item]:
        return [Item(self.random.randrange(10**6), self.random.choice(sizes)) for _ in range(count)]

    def _check(self, items: list[Item], results: Any) -> None:
        for item, result in itertools.zip_longest(items, results):
            if item is None or result is None:
                raise WrongError(f"{len(items)} items gave too many results, or too few")
            item.check_tripled(result)
            if self.random.random() < 0.02:
                self._shared.kept.append((item, result))

    def submit(self) -> None:
        items = self._items(6)
        futures = [self._executor.submit(triple, item.tensor()) for item in items]
        try:
            self._check(items, (future.result() for future in futures))
        finally:
            for future in futures:
                future.cancel() or future.exception()

    def map(self) -> None:
        items = self._items(12)
        kind: Callable[[Any], Any] = self.random.choice([list, iter])
        options = {"chunksize": self.random.choice([1, 3]), "buffersize": self.random.choice([None, 4])}
        self._check(items, self._executor.map(triple, kind(item.tensor() for item in items), **options))

    def map_unordered(self) -> None:
        items = self._items(40, SIZES[:5])
        pairs = sorted(self._executor.map_unordered(tripled, items), key=lambda pair: pair[0])
        expect([index for index, _ in pairs], list(range(len(items))))
        self._check(items, (result for _, result in pairs))

    def checkpoint(self) -> None:
        items = self._items(10, SIZES[:6])
        with tempfile.TemporaryDirectory() as folder:
            for some in (items[:6], items):
                with contextlib.closing(self._executor.map(tripled, some, checkpoint=Path(folder, "file"))) as results:
                    self._check(some, results)

    def stream(self) -> None:
        items = self._items(8)
        count = self.random.choice([3, len(items)])
        with self._executor.stream(produce, items) as results:
            self._check(items[:count], itertools.islice(results, count))

    def run_all(self) -> None:
        [item] = self._items(1)
        answers = self._executor.run_all(lambda x: (current_worker().rank, os.getpid(), x * 3), item.tensor())
        ranks, pids, results = zip(*answers, strict=True)
        expect(ranks, tuple(range(self._shared.workers)))
        self._check([item] * len(ranks), results)
        self._shared.pids.extend(pids)

    def batched(self) -> None:
        items = self._items(6, (self.random.choice(SIZES[1:6]),))
        with contextlib.closing(self._executor.batched(triple)) as predict:
            self._check(items, (predict(item.tensor()) for item in items))

    def share(self) -> None:
        [item] = self._items(1, SIZES[2:])
        half = item.size // 2
        data = share(item.tensor())
        self._check([item, Item(item.first + half, half)], self._executor.map(triple, [data, data[half:]]))

    def per_worker(self) -> None:
        firsts = [self.random.randrange(3) for _ in range(4)]
        self._check([Item(first, 100_000) for first in firsts], self._executor.map(load, firsts))
        if self.random.random() < 0.1:
            load.clear()

    def split_on_oom(self) -> None:
        [item] = self._items(1, (16_000,))
        self._check([item], [self._executor.submit(triple_few, item.tensor().view(32, -1)).result().flatten()])

    def map_batches(self) -> None:
        items = self._items(50, (self.random.choice(SIZES[1:5]),))
        stages = {"preprocess": Item.tensor, "postprocess": lambda item, row: (os.getpid(), item, row)}
        answers = self._executor.map_batches(triple, items, batch_size=4, cpu_workers=self._shared.workers, **stages)
        pids, same, results = zip(*answers, strict=True)
        expect(list(same), items)
        self._check(items, results)
        self._shared.pids.append(pids[-1])

    def output(self) -> None:
        word = self.random.randbytes(8).hex()
        wanted = {f"printed-{word}", f"logged-{word}"}
        words = self._shared.heard.words
        try:
            self._executor.submit(speak, word).result()
            expect(wanted & words, wanted)
        finally:
            words -= wanted

    def new_code(self) -> None:
        [item] = self._items(1, SIZES[:7])
        cell: dict[str, Any] = {"__name__": "__main__", "FACTOR": 3, "TABLE": item.tensor()}
        exec(_CELL, cell)
        box = self._executor.submit(cell["fill"]).result()
        expect(type(box), cell["Box"])
        self._check([item], [box.value])
