"""Taking containers apart and putting them together again."""

import collections
import dataclasses
from collections.abc import Mapping

import pytest
import torch

from gpupool._serialize import nested

ALL = nested.Walker(sequences=(tuple, list, collections.deque), mappings=Mapping, opens_dataclasses=True)
FEW = nested.Walker(sequences=(tuple,), mappings=dict, opens_dataclasses=False)

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Frozen:
    left: object
    right: object


MUTABLE = [
    lambda a, b: [a, b],
    lambda a, b: collections.deque([a, b], maxlen=2),
    lambda a, b: {"left": a, "right": b},
    lambda a, b: collections.defaultdict(list, left=a, right=b),
    lambda a, b: collections.UserDict(left=a, right=b),
    Frozen,
]
TUPLES = [lambda a, b: (a, b), Pair, lambda a, b: torch.return_types.max((a, b))]


@pytest.mark.parametrize("make", MUTABLE + TUPLES)
def test_a_copy_has_the_same_class_and_the_new_members(make):
    container = make(1, 2)
    items = ALL.items(container)
    assert list(ALL.members(container)) == list(items.values()) == [1, 2]
    result = ALL.copy_with(container, {key: -member for key, member in items.items()})
    assert (type(result), result, container) == (type(container), make(-1, -2), make(1, 2))


@pytest.mark.parametrize("make", MUTABLE)
def test_a_member_is_replaced_in_place(make):
    container = make(1, 2)
    _, last = ALL.items(container)
    ALL.set_item(container, last, 3)
    assert container == make(1, 3)


@pytest.mark.parametrize("leaf", ["text", b"bytes", {1}, None, torch.ones(2), Frozen], ids=repr)
def test_other_values_are_leaves(leaf):
    assert ALL.members(leaf) is None and ALL.items(leaf) is None


@pytest.mark.parametrize("value", [[1], collections.deque([1]), collections.UserDict(a=1), Frozen(1, 2)], ids=repr)
def test_a_container_that_is_not_counted_is_a_leaf(value):
    assert FEW.members(value) is None and FEW.items(value) is None


def test_an_empty_container_is_no_leaf():
    assert (ALL.members([]), ALL.items([])) == ([], {})


def test_a_field_that_was_never_set_is_left_out():
    @dataclasses.dataclass
    class Lazy:
        given: int
        later: int = dataclasses.field(init=False)

    assert ALL.items(Lazy(1)) == {"given": 1}


@pytest.mark.parametrize("make", TUPLES)
def test_a_tuple_is_restored_as_its_own_class(make):
    original = make(1, 2)
    restored = nested.restore_tuple(type(original), [1, 2])
    assert (type(restored), restored) == (type(original), original)


def test_restoring_a_tuple_does_not_run_its_constructor_again():
    class Doubled(Pair):
        def __new__(cls, left, right):
            return super().__new__(cls, 2 * left, 2 * right)

    assert nested.restore_tuple(Doubled, Doubled(1, 2)) == (2, 4)
