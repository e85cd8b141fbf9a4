"""Any nesting of tensors, of any dtype, shape and strides, comes back as it left."""

import math

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.support.tasks import identity
from tests.support.tensors import DTYPES, assert_identical, bits, layout, noise

pytestmark = pytest.mark.contract

# Hypothesis prints what it draws, and torch cannot print every dtype: so it draws plain recipes.
DIMENSIONS = st.tuples(st.integers(0, 5), st.sampled_from([0, 1, 2, 3, 7, 20, 9000]))
VIEWS = st.tuples(st.integers(0, 9), st.lists(DIMENSIONS, max_size=4))
TENSORS = st.tuples(st.sampled_from(DTYPES), st.integers(0, 99), VIEWS, st.sampled_from([1, 1, 1, 700]))


def span(dimensions):
    return 1 + sum(max(size - 1, 0) * stride for size, stride in dimensions)


def view_of(storage, offset, dimensions):
    return storage.as_strided([size for size, _ in dimensions], [step for _, step in dimensions], offset)


def build(recipe):
    if isinstance(recipe, dict):
        return {key: build(item) for key, item in recipe.items()}
    if not isinstance(recipe, list | tuple):
        return recipe
    if not recipe or not isinstance(recipe[0], torch.dtype):
        return type(recipe)(map(build, recipe))
    dtype, seed, (offset, dimensions), rows = recipe
    if rows > 1:
        dimensions = [(rows, min(span(dimensions), 100)), *dimensions]
    return view_of(noise(offset + span(dimensions), dtype, seed), offset, dimensions)


def assert_same(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, torch.Tensor):
        assert_identical(got, expected)
        spanned = span(zip(expected.shape, expected.stride(), strict=True))
        held = math.prod(size for size, stride in zip(expected.shape, expected.stride(), strict=True) if stride)
        if spanned <= 4 * held or spanned * expected.itemsize < 65_536:
            assert layout(got) == layout(expected)
    elif isinstance(expected, dict):
        assert_same(list(got.items()), list(expected.items()))
    elif isinstance(expected, list | tuple):
        for pair in zip(got, expected, strict=True):
            assert_same(*pair)
    else:
        assert got == expected


def containers(items):
    lists = st.lists(items, max_size=3)
    return lists | lists.map(tuple) | st.dictionaries(st.sampled_from("abc"), items)


@settings(max_examples=200, suppress_health_check=[HealthCheck.too_slow])
@given(st.recursive(TENSORS | st.sampled_from([None, 1, "text"]), containers, max_leaves=6), TENSORS)
def test_any_value_makes_the_round_trip(solo, nested, bare):
    value = build([nested, bare])
    assert_same(solo.submit(identity, value).result(), value)


@settings(max_examples=100, suppress_health_check=[HealthCheck.too_slow])
@given(st.sampled_from(DTYPES), st.lists(VIEWS, min_size=1, max_size=4))
def test_any_views_follow_a_write_to_the_whole(solo, dtype, recipes):
    def task(whole, views):
        bits(whole).bitwise_xor_(1)
        return views

    whole = noise(max(offset + span(dimensions) for offset, dimensions in recipes), dtype)
    views = [view_of(whole, *recipe) for recipe in recipes]
    got = solo.submit(task, whole, views).result()
    for pair in zip(got, task(whole, views), strict=True):
        assert_identical(*pair)
