"""Values and code whose digests are pinned. Their names, and this module's, are part of those."""

import collections
import contextlib
import dataclasses
import datetime
import decimal
import enum
import fractions
import functools
import math
import pathlib
import re
import types
import uuid

import numpy as np
import torch


class Base:
    rate = 0.5
    sizes = (1, 2)


@dataclasses.dataclass
class Config(Base):
    name: str = "small"
    layers = [4, 8]  # noqa: RUF012

    def describe(self):
        return self.name


class Colour(enum.Enum):
    RED = 1


class Pair(collections.namedtuple("Pair", "left right")):
    pass


def cycle():
    items = [1]
    items.append(items)
    return items


def of_python():
    return {
        "str": "text \ud800",
        "int": -(10**30),
        "path": pathlib.PurePosixPath("a/b"),
        "one argument": ("text",),
        "scalars": (None, True, -0.0, 1j, b"x", bytearray(b"y"), ...),
        "containers": [{"a": {1, "two", frozenset("abc")}}, cycle(), range(3), slice(1, 2)],
        "collections": [collections.OrderedDict(a=1), collections.deque([1]), collections.Counter("aab")],
        "library objects": [datetime.date(2000, 1, 2), decimal.Decimal("1.5"), uuid.UUID(int=7), re.compile("a+")],
        "library functions": [math.sqrt, functools.partial(max, 1), types.SimpleNamespace(a=1), dict, math],
        "differ between Pythons": [fractions.Fraction(1, 3), datetime.timezone.utc, re.I | re.M, list[int]],
        "user's classes": [Config(), Colour.RED, Pair(1, 2), Base],
    }


def of_numpy_and_torch():
    grid = torch.arange(6.0).view(2, 3)
    trained = torch.nn.Parameter(grid.clone())
    trained.grad = grid + 1
    records = np.zeros(2, np.dtype([("a", "u1"), ("b", "<f8")], align=True))
    return {
        "arrays": [np.arange(6, dtype="<i4").reshape(2, 3).T, np.float32(2), np.zeros((0, 2)), np.dtype("<f2")],
        "odd arrays": [records, np.array(["ab"]), np.array([{1}]), np.array(["2000-01-02"], "M8[D]")],
        "tensors": [grid.T, grid.bfloat16()[:, 1], torch.tensor(True), torch.empty(0, 3), grid[0].expand(2, 3)],
        "odd tensors": [trained, torch.tensor([1 + 2j]).conj(), grid.to_sparse(), grid.untyped_storage(), torch.half],
    }


RATE = 2


@contextlib.contextmanager
def scaled(x, offset=1):
    yield x * RATE + offset + Model().size


class Model(Base):
    @property
    def size(self):
        return math.prod(self.sizes)


class TornError(Exception):
    def __init__(self, path, reason):
        super().__init__(f"{path}: {reason}")
