"""A read-only `numpy.memmap` travels as its file."""

import numpy as np
import pytest

from gpupool import GPUPoolError
from tests.support.forms import PORTABLE
from tests.support.memory import backing
from tests.support.skips import not_on_windows
from tests.support.tasks import LARGE, identity

pytestmark = [pytest.mark.also_portable, pytest.mark.also_windows]

VALUES = np.arange(float(LARGE)).reshape(600, -1)

VIEWS = {
    "whole": identity,
    "rows": lambda array: array[100:500],
    "a view of a view": lambda array: array[100:][50:, 3:].T,
    "reversed": lambda array: array[::-1, ::2],
    "a plain array": lambda array: np.asarray(array)[1:].view(np.int32),
}

by_file = pytest.mark.skipif(PORTABLE, reason="the portable form sends a memmap's values")


@pytest.fixture
def path(tmp_path):
    np.save(tmp_path / "values.npy", VALUES)
    return tmp_path / "values.npy"


@pytest.mark.parametrize("name", VIEWS)
@by_file
def test_the_worker_reads_the_same_file(solo, path, name):
    view = VIEWS[name](np.load(path, mmap_mode="r"))
    where, values = solo.submit(lambda array: (backing(array), array), view).result()
    assert where == backing(view) is not None
    assert np.array_equal(values, VIEWS[name](VALUES))


@by_file
def test_an_offset_a_relative_path_and_a_map(pool, path, monkeypatch):
    monkeypatch.chdir(path.parent)
    offset = path.stat().st_size - VALUES[-90:].nbytes
    array = np.memmap(path.name, np.float64, "r", offset=offset, shape=(3, VALUES[-30:].size))
    monkeypatch.chdir(path.parent.parent)
    assert list(pool.map(backing, array)) == [backing(row) for row in array]
    assert list(pool.map(np.sum, array)) == list(VALUES[-90:].reshape(3, -1).sum(axis=1))


def test_a_copy_and_unsaved_changes_travel_as_values(solo, path):
    copied, private = np.load(path, mmap_mode="r").copy(), np.load(path, mmap_mode="c")
    for array in (copied, private):
        array[0, 0] = -1
        assert solo.submit(np.min, array).result() == -1


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_tasks_write_reaches_neither_the_file_nor_the_next_task(solo, path, mode):
    array = np.load(path, mmap_mode=mode)
    solo.submit(lambda array: array.fill(0), array).exception()
    assert np.array_equal(np.load(path), VALUES)
    assert solo.submit(np.max, array).result() == LARGE - 1


@pytest.mark.parametrize("replaced", [False, True], ids=["deleted", "replaced"])
@not_on_windows("Windows lets nobody delete a file that is mapped")
def test_a_file_that_is_gone_never_gives_other_values(solo, path, replaced):
    array = np.load(path, mmap_mode="r")
    path.unlink()
    if replaced:
        np.save(path, -VALUES)
    future = solo.submit(np.max, array)
    if (error := future.exception()) is None:
        assert future.result() == LARGE - 1
    else:
        assert isinstance(error, GPUPoolError) and path.name in str(error)
