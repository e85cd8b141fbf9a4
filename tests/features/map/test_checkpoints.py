"""`checkpoint=path`: what is reused, what is computed again, and what is refused."""

import contextlib
import functools
import itertools
import re
import sqlite3
import subprocess
import sys

import numpy as np
import pytest
import torch

from gpupool import CheckpointError, GPUPoolError, TransferError
from tests.features.map.tasks import awkward_items, stamp, stamp_unless_blocked
from tests.support.scripts import environment, run_script, write_script
from tests.support.skips import not_on_windows
from tests.support.tasks import LARGE
from tests.support.tensors import assert_identical, noise

pytestmark = [pytest.mark.also_ray, pytest.mark.also_windows]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "run.checkpoint"


@pytest.fixture
def run(pool, path):
    return lambda function, *iterables, **options: list(pool.map(function, *iterables, checkpoint=path, **options))


def refused(path):
    return pytest.raises(GPUPoolError, match=re.escape(str(path)))


@pytest.mark.smoke
@pytest.mark.parametrize("options", [{}, {"chunksize": 3}, {"buffersize": 2}, {"chunksize": 2, "buffersize": 1}])
@pytest.mark.parametrize("kind", [list, iter])
def test_only_new_items_are_computed_wherever_the_old_ones_stand(run, notices, kind, options):
    first = dict(zip("abcde", run(stamp, "abcde"), strict=True))
    second = run(stamp, kind("exdcyab"), **options)
    assert [first.get(item) for item in "exdcyab"] == [None if one not in first.values() else one for one in second]
    assert len(set(second)) == 7 and run(stamp, "exdcyab") == second
    assert notices() == []


def test_equal_items_each_keep_their_own_result(run):
    first, second = run(stamp, [0] * 3), run(stamp, [0] * 5)
    assert second[:3] == first and len(set(second)) == 5


def test_map_unordered_shares_a_checkpoint_with_map(pool, run, path):
    first = run(stamp, range(3))
    second = dict(pool.map_unordered(stamp, range(6), checkpoint=str(path)))
    assert [second[i] for i in range(3)] == first
    assert run(stamp, range(6)) == [second[i] for i in range(6)]


def test_items_that_only_look_alike_are_told_apart(run):
    zeros, grid, changed = torch.zeros(4), torch.arange(4).view(2, 2), torch.zeros(LARGE)
    changed[LARGE // 2 + 1] = 1
    items = [1, 1.0, True, "1", b"1", [1], (1,), {1}, ["a", "bc"], ["ab", "c"], {"a": 1}, {"a": 2}, grid, grid.T]
    items += [zeros, zeros.int(), zeros.view(2, 2), zeros.numpy(), torch.zeros(LARGE), changed]
    # One at a time: within a map, equal items would get results of their own anyway.
    assert len({run(stamp, [item])[0] for item in items}) == len(items)


def test_an_item_is_known_by_its_content_not_its_storage(run):
    word = "ab" * 20
    first = run(stamp, [torch.arange(10)[2:5], [word, word]])
    assert run(stamp, [torch.tensor([2, 3, 4]), [word, "".join(["ab"] * 20)]]) == first


@pytest.mark.parametrize("how", ["partial", "repeat"])
def test_a_changed_constant_argument_is_computed_again(run, how):
    def with_weight(weight):
        model = torch.nn.Linear(2, 2, bias=False)
        torch.nn.init.constant_(model.weight, weight)
        if how == "partial":
            return run(functools.partial(stamp, model), range(3))
        return run(stamp, itertools.repeat(model), range(3))

    first = with_weight(1)
    assert with_weight(1) == first
    assert set(with_weight(2)).isdisjoint(first)


def test_results_come_back_whole_and_writable(run):
    def task(size):
        return stamp(), noise(size, torch.bfloat16), np.arange(size), None

    sizes = [0, 5, 10 * LARGE]
    for size, old, new in zip(sizes, run(task, sizes), run(task, sizes), strict=True):
        assert (new[0], new[3]) == (old[0], None)
        assert_identical(new[1], noise(size, torch.bfloat16))
        assert np.array_equal(new[2], np.arange(size)) and new[2].flags.writeable


def test_what_the_reader_does_to_a_result_is_not_stored(pool, run, path):
    for result in pool.map(torch.ones, [4, LARGE], checkpoint=path):
        result.zero_()
    assert [result.sum() for result in run(torch.ones, [4, LARGE])] == [4, LARGE]


@pytest.mark.parametrize("chunksize", [1, 4])
def test_a_failure_is_not_stored_but_its_neighbours_are(run, tmp_path, chunksize):
    task = functools.partial(stamp_unless_blocked, str(tmp_path))
    (tmp_path / "fail-1").touch()
    first = run(task, range(4), chunksize=chunksize, return_exceptions=True)
    (tmp_path / "fail-1").unlink()
    second = run(task, range(4))
    assert isinstance(first.pop(1), ValueError) and isinstance(second.pop(1), str)
    assert second == first


def test_a_map_that_raises_keeps_its_work_and_lets_go_of_the_file(solo, run, path, tmp_path):
    task = functools.partial(stamp_unless_blocked, str(tmp_path))
    (tmp_path / "fail-2").touch()
    results = solo.map(task, range(4), checkpoint=path)
    first = [next(results), next(results)]
    with pytest.raises(ValueError):
        next(results)
    assert run(task, range(2)) == first


@pytest.mark.parametrize("change", ["SCALE = 3", "def task(i): return i * SCALE + 1"])
def test_changed_code_or_a_changed_capture_warns_and_resumes(run, cell, notices, change):
    for _ in range(2):
        cell("SCALE = 2\ndef task(i): return i * SCALE")
        assert run(cell.task, [1]) == [2] and notices() == []
    cell(change)
    assert run(cell.task, [1, 2]) == [2, cell.task(2)]
    assert len(notices("task")) == 1


def test_another_function_is_refused(run, path):
    first = run(stamp, range(3))
    with refused(path):
        run(abs, range(3))
    assert run(stamp, range(3)) == first


@pytest.mark.parametrize("kind", ["text", "database"])
def test_a_file_that_is_no_checkpoint_is_refused_and_left_alone(run, path, kind):
    if kind == "text":
        path.write_text("a year's notes\n")
    else:
        with contextlib.closing(sqlite3.connect(path)) as database:
            database.executescript("CREATE TABLE results (x); INSERT INTO results VALUES (1)")
    before = path.read_bytes()
    with refused(path):
        run(stamp, range(3))
    assert path.read_bytes() == before


@pytest.mark.smoke
def test_a_second_map_on_an_open_checkpoint_is_refused(solo, run, path, gate):
    def task(i):
        return gate.hold(i)

    first = solo.map(task, range(2), checkpoint=path)
    with refused(path):
        run(task, range(2))
    gate.open()
    assert list(first) == [0, 1]


def test_a_run_that_is_killed_resumes_in_another_process(pool, run, path, tmp_path):
    source = """
        import functools, sys
        from gpupool import GPUPoolExecutor
        from tests.features.map.tasks import awkward_items, stamp, stamp_unless_blocked

        ex = GPUPoolExecutor(1, devices="cpu")
        print(*ex.map(stamp, awkward_items(), checkpoint="awkward"), flush=True)
        for result in ex.map(functools.partial(stamp_unless_blocked, sys.argv[1]), range(6), checkpoint=sys.argv[2]):
            print(result, flush=True)
    """
    task = functools.partial(stamp_unless_blocked, str(tmp_path))
    (tmp_path / "wait-3").touch()
    command = [sys.executable, write_script(tmp_path, source), tmp_path, path]
    env = environment(PYTHONHASHSEED="12345")
    with subprocess.Popen(command, cwd=tmp_path, env=env, stdout=subprocess.PIPE, text=True) as process:
        try:
            awkward, *first = (process.stdout.readline().strip() for _ in range(4))
            with refused(path):
                run(task, range(3))
        finally:
            process.kill()
    (tmp_path / "wait-3").unlink()
    second = run(task, range(6))
    assert second[:3] == first and len(set(second)) == 6
    assert list(pool.map(stamp, awkward_items(), checkpoint=tmp_path / "awkward")) == awkward.split()


@not_on_windows("it fills the disk by a limit on file size, which Windows lacks")
def test_a_full_disk_is_an_error_and_what_was_stored_stays(tmp_path):
    source = """
        import os, resource
        from gpupool import GPUPoolError, GPUPoolExecutor

        def task(i):
            return i, os.urandom(10_000)

        path = os.path.abspath("run")
        with GPUPoolExecutor(devices="cpu") as ex:
            first = list(ex.map(task, range(5), checkpoint=path))
            limits = resource.getrlimit(resource.RLIMIT_FSIZE)
            resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, limits[1]))
            try:
                list(ex.map(task, range(300), checkpoint=path))
            except GPUPoolError as error:
                print(error)
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
            second = list(ex.map(task, range(300), checkpoint=path))
        assert second[:5] == first and [i for i, _ in second] == list(range(300))
    """
    assert str(tmp_path / "run") in run_script(tmp_path, source).stdout


def test_another_lambda_is_another_function(solo, tmp_path):
    assert list(solo.map(lambda x: x + 1, [1], checkpoint=tmp_path / "file")) == [2]
    with pytest.raises(GPUPoolError, match="another function"):
        solo.map(lambda x: x * 10, [1], checkpoint=tmp_path / "file")


def test_a_map_that_nobody_read_frees_its_file_and_can_still_be_read(new_pool, tmp_path):
    assert list(new_pool().map(abs, [-1], checkpoint=tmp_path / "file")) == [1]
    with new_pool() as executor:
        unread = executor.map(abs, [-1, -2], checkpoint=tmp_path / "file")
    assert list(new_pool().map(abs, [-2], checkpoint=tmp_path / "file")) == [2]
    assert list(unread) == [1, 2]


@pytest.mark.parametrize("method", ["map", "map_batches"])
def test_a_map_that_is_part_read_keeps_its_file_until_it_is_closed_as_the_error_says(solo, tmp_path, method):
    def start():
        return getattr(solo, method)(abs, range(-5, 0), checkpoint=tmp_path / "file")

    left = start()
    assert next(left) == 5
    with pytest.raises(CheckpointError, match=r"call close\(\) on its iterator"):
        start()
    left.close()
    assert list(start()) == [5, 4, 3, 2, 1]


def test_whatever_travels_is_an_item(run, notices):
    def items(last):
        table = {"a": 1, last: 2}
        return [table.keys(), table.values(), table.items(), memoryview(last.encode())]

    first = run(stamp, items("b"))
    assert run(stamp, items("b")) == first
    assert [result in first for result in run(stamp, items("c"))] == [False, True, False, False]
    assert notices() == []


def test_an_item_that_cannot_travel_fails_as_without_a_checkpoint(run, notices):
    results = run(stamp, [1, (n for n in ())], return_exceptions=True)
    assert isinstance(results[1], TransferError) and notices() == []


def test_other_initargs_warn(new_pool, path, notices):
    for model, warnings in ("small", 0), ("small", 0), ("large", 1):
        assert list(new_pool(initializer=len, initargs=[model]).map(abs, [-1], checkpoint=path)) == [1]
        assert len(notices("initializer")) == warnings
