import collections
import functools

import numpy as np
import pytest
import torch

from gpupool._code.fingerprint import digest
from tests.support.scripts import run_script

SCRIPT = """
import dataclasses, enum, functools, re
from gpupool._code.fingerprint import digest

Colour = enum.Enum("Colour", "RED GREEN")
WORDS = {"one", "two", "three", "four", frozenset("abcdef"), Colour.RED}

@dataclasses.dataclass
class Options:
    name: str = "x"

    def known(self):
        return self.name in WORDS or self.name in {"a", "b", "c", "d"}

@functools.cache
def count(n):
    return n and count(n - 1)

for value in WORDS, Options(), count, functools.partial(max, 1), re.compile("a+"):
    print(digest(value).hex())
"""


def test_a_digest_depends_on_neither_the_process_nor_its_hash_seed_nor_the_place_in_the_file(tmp_path):
    first, second = (run_script(tmp_path, "\n" * seed + SCRIPT, PYTHONHASHSEED=str(seed)).stdout for seed in (1, 2))
    assert first == second
    assert len(set(first.split())) == 5


def defined(source, **names):
    namespace = {"__name__": "a_cell", **names}
    exec(source, namespace)
    return namespace["f"]


def loop(*items):
    items = list(items)
    items.append(items)
    return items


def linear(seed):
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return torch.nn.Linear(2, 2)


def distinct_values():
    zeros = torch.zeros(4)
    return [
        *(None, 0, 0.0, -0.0, False, "0", b"0", bytearray(b"0"), 10**5000, "\ud800"),
        *([], (), {}, set(), frozenset(), [[]], [[], []], [[[]]], ["ab", "c"], ["a", "bc"], loop(1), loop(2)),
        *({1: 2}, {2: 1}, {1: 2, 3: 4}, {3: 4, 1: 2}, collections.OrderedDict({1: 2}), collections.deque([1]), {1}),
        *(zeros, zeros.view(2, 2), zeros.int(), zeros.bfloat16(), zeros.half(), torch.nn.Parameter(zeros)),
        *(torch.eye(2).to_sparse(), (2 * torch.eye(2)).to_sparse(), linear(0), linear(1), linear(1).eval()),
        *(np.zeros(4, "f4"), np.zeros(4, "i4"), np.zeros(10**5), np.eye(1, 10**5, 54_321)[0], np.array([{1}])),
        *(functools.partial(max, 1), functools.partial(max, 2), functools.partial(min, 1)),
        *(defined(f"f = lambda {rest}") for rest in ("x: x + 1", "x: x + 2", "x: x - 1", "x=1: x", "x=2: x")),
        *(defined("f = lambda: g()", g=defined("f = lambda: n", n=n)) for n in (1, 2)),
        *(defined(f"f = (lambda n: lambda: n)({n})") for n in (1, 2)),
        *(defined(f"class f:\n def method(self): return {n}")() for n in (1, 2)),
    ]


def test_a_digest_differs_when_content_does_and_only_then():
    first, again = distinct_values(), distinct_values()
    digests = list(map(digest, first))
    assert [index for index, one in enumerate(digests) if digests.count(one) > 1] == []
    assert list(map(digest, again)) == digests


@pytest.mark.parametrize(
    ("one", "other"),
    [
        pytest.param([[1]] * 2, [[1], [1]], id="identity"),
        pytest.param(torch.arange(6).view(2, 3).T, torch.tensor([[0, 3], [1, 4], [2, 5]]), id="a tensor's strides"),
        pytest.param(np.arange(6)[::-2], np.array([5, 3, 1]), id="an array's strides"),
        pytest.param(defined("f = lambda: 1", n=1), defined("f = lambda: 1", n=2), id="an unused global"),
    ],
)
def test_what_is_no_content_does_not_count(one, other):
    assert digest(one) == digest(other)
