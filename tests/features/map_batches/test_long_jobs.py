"""Reading ahead, CPU workers' lives, checkpoints, progress, stats and timelines."""

import itertools
import json
import os
import time

import numpy as np
import pytest
import torch

from gpupool import CheckpointError
from tests.support import leaks
from tests.support.gates import eventually
from tests.support.scripts import run_script
from tests.support.tasks import identity


@pytest.mark.parametrize(("nbytes", "batch_size", "most"), [(8, 4, 100), (64 << 20, 1, 18)], ids=["items", "bytes"])
def test_it_reads_a_bounded_way_ahead(new_pool, nbytes, batch_size, most):
    counter, item = itertools.count(), bytes(nbytes)
    endless = (item for _ in counter)
    results = new_pool().map_batches(identity, endless, batch_size=batch_size, preprocess=len, cpu_workers=7)
    assert [int(next(results)) for _ in range(3)] == [nbytes] * 3
    assert next(counter) <= most + 3
    results.close()


@pytest.mark.parametrize("end", [lambda results: results.pop().close(), list.clear], ids=["closed", "dropped"])
def test_ending_it_stops_the_work(new_pool, gate, end):
    executor = new_pool()
    results = [executor.map_batches(identity, itertools.count(), preprocess=gate.hold, cpu_workers=1)]
    gate.wait_for()
    end(results)
    assert list(executor.map_batches(torch.Tensor.tolist, [1], preprocess=int, cpu_workers=1)) == [1]


def test_cpu_workers_start_only_for_work_and_stay_for_the_next_call(new_pool):
    def pids(**options):
        return set(executor.map_batches(torch.Tensor.tolist, range(8), batch_size=1, **options))

    executor = new_pool()
    executor.run_all(int)
    before = leaks.workers()
    pids()
    assert leaks.workers() == before
    first = pids(preprocess=lambda _: os.getpid(), cpu_workers=1)
    assert pids(preprocess=lambda _: os.getpid(), cpu_workers=1) == first
    assert pids(preprocess=lambda _: os.getpid(), cpu_workers=3).isdisjoint(first)
    assert [stage.workers for stage in executor.stats().stages] == [3, 1]


def test_what_a_cpu_worker_prints_and_warns_reaches_the_caller(solo, capsys):
    def noisy(n):
        import warnings

        print("item", n)
        warnings.warn("odd item", UserWarning, stacklevel=1)
        return n

    with pytest.warns(UserWarning, match="odd item"):
        list(solo.map_batches(identity, [7], preprocess=noisy))
    assert capsys.readouterr().out == "item 7\n"


class Journal:
    """A function that notes each item that it gets."""

    def __init__(self, folder):
        self.path = folder / "journal"

    def __call__(self, item):
        with self.path.open("a") as file:
            print(item, file=file)
        return float(item)

    def take(self):
        seen = self.path.read_text().split() if self.path.exists() else []
        self.path.unlink(missing_ok=True)
        return seen


@pytest.mark.contract
def test_a_resumed_call_preprocesses_only_what_is_not_stored(solo, tmp_path, notices):
    def run(items):
        options = {"preprocess": journal, "checkpoint": tmp_path / "job.db", "return_exceptions": True}
        results = solo.map_batches(torch.neg, items, batch_size=2, **options)
        return [None if isinstance(result, ValueError) else result.item() for result in results]

    journal = Journal(tmp_path)
    assert run(["1", "x", "2", "1"]) == [-1, None, -2, -1]
    journal.take()
    assert run(["3", "2", "1", "x", "1"]) == [-3, -2, -1, None, -1]
    assert sorted(journal.take()) == ["3", "x"]
    assert notices() == []
    with pytest.raises(CheckpointError, match="another function"):
        solo.map_batches(torch.neg, ["1"], preprocess=float, checkpoint=tmp_path / "job.db")


class Numbers(torch.utils.data.Dataset):
    def __init__(self, values, journal):
        self.values, self.journal = values, journal

    def __len__(self):
        return len(self.values)

    def __getitem__(self, index):
        return self.journal(self.values[index])


def test_a_datasets_items_are_known_by_index_with_a_warning_if_it_has_changed(solo, tmp_path, notices):
    def run(values):
        return list(solo.map_batches(torch.Tensor.tolist, Numbers(values, journal), checkpoint=tmp_path / "job.db"))

    journal = Journal(tmp_path)
    assert run([1, 2]) == run([1, 2]) == [1, 2]
    assert (journal.take(), notices()) == (["1", "2"], [])
    assert run([5, 6, 7]) == [1, 2, 7]
    assert len(notices("the dataset has changed")) == 1


def test_a_killed_caller_has_stored_all_that_it_yielded(tmp_path):
    program = """
        import os, sys
        from gpupool import GPUPoolExecutor

        def load(n):
            assert n > 30 or not os.path.exists("killed")
            return n

        with GPUPoolExecutor(1, devices="cpu") as ex:
            options = {"batch_size": 4, "preprocess": load, "checkpoint": "job.db"}
            results = ex.map_batches(lambda x: (x * 2).tolist(), range(99), **options)
            for n, result in enumerate(results):
                assert result == 2 * n
                if n == 30 and not os.path.exists("killed"):
                    open("killed", "w")
                    os._exit(9)
        print(n)
    """
    run_script(tmp_path, program, status=9)
    assert run_script(tmp_path, program).stdout == "98\n"


def test_progress_counts_items_and_failures(solo, capsys):
    list(solo.map_batches(identity, ["1", "x", "3"], preprocess=int, progress=True, return_exceptions=True))
    last = capsys.readouterr().err.split("\r")[-1]
    assert "3/3" in last and "failed=1" in last


@pytest.mark.parametrize("slow", ["preprocess", "fn", "postprocess", "The caller"])
def test_stats_show_each_stage_and_name_the_one_that_limits(solo, slow):
    def step(name, value):
        time.sleep(0.03 * (name == slow))
        return value

    results = solo.map_batches(
        lambda x: step("fn", x),
        range(24),
        batch_size=1,
        preprocess=lambda n: step("preprocess", n),
        postprocess=lambda n, row: step("postprocess", n),
        cpu_workers=1,
    )
    assert [step("The caller", n) for n in results] == list(range(24))
    stats = solo.stats()
    assert [(stage.name, stage.items) for stage in stats.stages] == [
        (name, 24) for name in ("preprocess", "fn", "postprocess")
    ]
    assert stats.verdict.startswith(f"{slow} limits the job")
    assert "postprocess" in repr(stats)
    solo.submit(int).result()
    eventually(lambda: not solo.stats().stages)


@pytest.mark.contract
def test_a_timeline_shows_each_stage(solo, tmp_path):
    with solo.trace(tmp_path / "trace.json"):
        list(solo.map_batches(torch.neg, [2] * 3, batch_size=1, preprocess=np.ones, postprocess=lambda n, row: n))
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    names = [event["args"]["name"] if event["ph"] == "M" else event["name"] for event in events]
    assert [names.count(name) for name in ("preprocess", "postprocess")] == [3, 3]
    assert any(name.startswith("CPU worker") for name in names) and any("neg" in name for name in names)


def test_a_job_of_one_batch_gets_no_verdict_that_is_meant_for_map(pool):
    assert list(pool.map_batches(torch.Tensor.tolist, [1], preprocess=int)) == [1]
    assert "too short to judge" in pool.stats().verdict
