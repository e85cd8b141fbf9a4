"""`ex.options(...)`: its arguments, and what a view takes from its pool."""

import gc
import pickle

import pytest

from gpupool import ExecutorView, GPUPoolExecutor


def test_a_view_has_submit_and_both_maps(pool):
    view = pool.options(name="run", priority=3)
    assert isinstance(view, ExecutorView)
    assert view.submit(dict, name=1, priority=2).result() == {"name": 1, "priority": 2}
    assert list(view.map(abs, [-1, -2, -3], chunksize=2)) == [1, 2, 3]
    assert sorted(view.map_unordered(abs, iter([-1, -2]))) == [(0, 1), (1, 2)]


@pytest.mark.parametrize(
    ("option", "value", "error"),
    [
        ("name", 3, TypeError),
        ("name", " ", ValueError),
        ("priority", 0.5, TypeError),
        ("priority", True, TypeError),
        ("retries", -1, ValueError),
        ("retries", None, TypeError),
        ("task_timeout", 0, ValueError),
        ("task_timeout", "1", TypeError),
        ("fresh", "no", TypeError),
        ("log_dir", True, TypeError),
    ],
)
def test_a_bad_option_is_refused_at_once(pool, option, value, error):
    with pytest.raises(error, match=option):
        pool.options(**{option: value})


def test_fresh_items_cannot_share_a_chunk(pool):
    with pytest.raises(ValueError, match=r"chunksize=2.*fresh=True"):
        pool.options(fresh=True).map(abs, [1, 2], chunksize=2)


def test_a_view_inherits_what_is_not_given_and_keeps_its_pool_open():
    first = GPUPoolExecutor(1, devices="cpu", retries=2, task_timeout=90).options(name="a")
    second = first.options(task_timeout=None, priority=-1)
    assert "name='a', priority=0, retries=2, task_timeout=90.0" in repr(first)
    assert "name='a', priority=-1, retries=2, task_timeout=None" in repr(second)
    del first
    gc.collect()
    assert second.submit(abs, -1).result() == 1
    with pytest.raises(TypeError, match="cannot be sent"):
        pickle.dumps(second)
