"""What will not pickle or unpickle, in either direction, fails its own task and is named."""

import os
import pickle
import threading

import pytest
import torch

from gpupool import GPUPoolError
from tests.support.faults import OnPickle, OnUnpickle
from tests.support.tasks import LARGE, identity, throw

# How to make the value, and what the error must name.
POISONS = {
    "lock": (lambda: threading.Lock(), "lock"),
    "generator": (lambda: (i for i in range(3)), "generator"),
    "exits on pickling": (lambda: OnPickle(lambda: throw(SystemExit(1))), "OnPickle"),
    "raises on unpickling": (lambda: OnUnpickle(lambda: throw(ImportError("no package"))), "no package"),
    "exits on unpickling": (lambda: OnUnpickle(lambda: throw(SystemExit("no way"))), "no way"),
}


def calls(make):
    value = [torch.ones(LARGE), {"deep": make()}]
    return {
        "argument": (identity, value),
        "function": (lambda: value,),
        "result": (lambda: [torch.ones(LARGE), {"deep": make()}],),
    }


@pytest.mark.parametrize("place", ["argument", "function", "result"])
@pytest.mark.parametrize(("make", "named"), POISONS.values(), ids=POISONS)
def test_a_bad_value_fails_one_task(solo, make, named, place):
    before, bad, after = solo.submit(os.getpid), solo.submit(*calls(make)[place]), solo.submit(os.getpid)
    error = bad.exception()
    assert isinstance(error, GPUPoolError) and isinstance(error, pickle.PicklingError)
    assert named in str(error)
    assert before.result() == after.result()


def test_an_object_that_will_not_unpickle_is_named_by_its_type(solo):
    class Fragile:
        def __getstate__(self):
            return "state"

        def __setstate__(self, state):
            raise ValueError("cannot be restored")

    for future in (solo.submit(id, Fragile()), solo.submit(Fragile)):
        with pytest.raises(pickle.PicklingError, match="Fragile"):
            future.result()


@pytest.mark.parametrize("make", [make for make, _ in POISONS.values()], ids=POISONS)
def test_an_exception_that_cannot_travel_still_tells_its_story(solo, make):
    def failing_task():
        error = LookupError("the real problem")
        error.culprit = make()
        raise error

    pid = solo.submit(os.getpid).result()
    error = solo.submit(failing_task).exception()
    assert isinstance(error, LookupError | pickle.PicklingError)
    story = f"{error} {error.__cause__}"
    assert all(part in story for part in ("LookupError", "the real problem", "failing_task"))
    assert solo.submit(os.getpid).result() == pid


def test_an_exception_that_cannot_be_printed_still_arrives(solo):
    class Unprintable(Exception):
        def __str__(self):
            raise RuntimeError("no words")

    assert type(solo.submit(lambda: throw(Unprintable())).exception()) is Unprintable


@pytest.mark.parametrize("chunksize", [1, 3])
@pytest.mark.parametrize("place", ["list", "iterator", "result"])
@pytest.mark.parametrize("poison", ["lock", "raises on unpickling"])
def test_a_map_yields_the_error_in_place_and_goes_on(solo, poison, place, chunksize):
    make, _ = POISONS[poison]

    def item(i):
        return make() if i == 1 else i

    call = {
        "list": (identity, list(map(item, range(5)))),
        "iterator": (identity, map(item, range(5))),
        "result": (item, range(5)),
    }[place]
    first, error, *rest = solo.map(*call, chunksize=chunksize, return_exceptions=True)
    assert isinstance(error, pickle.PicklingError)
    assert [first, *rest] == [0, 2, 3, 4]


@pytest.mark.parametrize("poison", ["lock", "raises on unpickling"])
def test_a_map_whose_function_cannot_travel_says_so(solo, poison):
    make, named = POISONS[poison]
    value = make()
    with pytest.raises(pickle.PicklingError, match=named):
        list(solo.map(lambda _: value, range(3)))
    assert list(solo.map(abs, [-1])) == [1]
