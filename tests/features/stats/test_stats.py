"""`stats` and `trace`: seeing where the time goes."""

import itertools
import json
import os
import time

import pytest
import torch

from tests.support.faults import die
from tests.support.tasks import LARGE

pytestmark = pytest.mark.also_ray

# Time is what is measured here, so tasks sleep. A busy machine can only make that longer.
NAP = 0.05


def nap(value=None):
    time.sleep(NAP)
    return value


def test_each_worker_has_a_frozen_record(new_pool, gate):
    executor = new_pool(2)
    pids = executor.run_all(os.getpid)
    stats = executor.stats()
    assert [(one.rank, one.device, one.pid, one.gpu_memory) for one in stats] == [
        (rank, "cpu", pid, None) for rank, pid in enumerate(pids)
    ]
    with pytest.raises(AttributeError):
        stats[0].tasks = 0
    executor.submit(gate.hold)
    (busy,) = gate.wait_for()
    assert {one.pid == busy: one.state for one in executor.stats()} == {True: "running", False: "idle"}


def test_counts_outlast_a_worker_and_the_pool(new_pool):
    with new_pool() as executor:
        list(executor.map(abs, range(5)))
        before = executor.stats()
        assert executor.submit(int, "x").exception() and executor.submit(die).exception()
        executor.submit(int).result()
    (after,) = executor.stats()
    assert (before[0].tasks, before[0].failures, before[0].restarts) == (5, 0, 0)
    assert (after.tasks, after.failures, after.restarts) == (8, 2, 1)


def test_time_is_put_down_to_computing_copying_or_starving(new_pool):
    began = time.monotonic()
    executor = new_pool()
    list(executor.map(nap, [torch.ones(LARGE)] * 4))
    (busy,) = executor.stats()
    assert busy.computing >= 4 * NAP and busy.copying > 0
    list(executor.map(abs, (nap(i) for i in range(5))))
    (fed_slowly,) = executor.stats()
    assert fed_slowly.starved - busy.starved >= NAP
    assert fed_slowly.computing + fed_slowly.copying + fed_slowly.starved <= time.monotonic() - began


def test_the_verdict_follows_what_limits_the_job(new_pool):
    unused, busy, starved = new_pool(), new_pool(), new_pool()
    list(busy.map(nap, range(10)))
    verdicts = [unused.stats().verdict, busy.stats().verdict]
    list(starved.map(abs, (nap(i) for i in range(10))))
    stats = starved.stats()
    assert len({"".join(filter(str.isalpha, verdict)) for verdict in (*verdicts, stats.verdict)}) == 3
    assert all(words in str(stats) for words in ("cpu", "computing", "copying", "starved", stats.verdict))


def lanes(path):
    """The complete events of a trace, by the name of their lane and then by its process."""
    events = json.loads(path.read_text())["traceEvents"]
    names = {(one["pid"], one["tid"]): one["args"]["name"] for one in events if one["name"] == "thread_name"}
    found = {}
    for (pid, _), name in names.items():
        found.setdefault(name, {})[pid] = []
    for event in events:
        if event["ph"] == "X":
            assert event["dur"] >= 0
            found[names[event["pid"], event["tid"]]][event["pid"]].append(event)
    return found


def everywhere(lane):
    return [event for events in lane.values() for event in events]


def test_a_trace_has_lanes_for_the_caller_and_for_each_worker(pool, gate, tmp_path):
    def task(x):
        return gate.meet(2) and nap(x + 1)

    pool.run_all(int)
    began = time.monotonic()
    with pool.trace(tmp_path / "run.json"):
        list(pool.map(task, [torch.ones(LARGE)] * 6))
    microseconds = 1e6 * (time.monotonic() - began)
    found = lanes(tmp_path / "run.json")
    assert all(everywhere(found[name]) for name in ("caller", "upload", "compute", "download"))
    assert len(found["compute"]) == 2 and found["upload"].keys() == found["compute"].keys() == found["download"].keys()
    assert sum("task" in event["name"] for event in everywhere(found["compute"])) == 6
    for events in found["compute"].values():
        spans = sorted((event["ts"], event["ts"] + event["dur"]) for event in events)
        assert all(end - start >= 1e6 * NAP for start, end in spans)
        assert all(end <= start + 1 for (_, end), (start, _) in itertools.pairwise(spans))
    starts = [event["ts"] for lane in found.values() for event in everywhere(lane)]
    assert max(starts) - min(starts) < microseconds, "the lanes do not share a clock"


def test_a_trace_holds_only_its_own_block_and_is_written_when_that_raises(solo, tmp_path):
    with solo.trace(str(tmp_path / "first.json")):
        solo.submit(abs, 1).result()
    solo.submit(float).result()
    with pytest.raises(ValueError, match="oops"), solo.trace(tmp_path / "second.json"):
        solo.submit(int, "oops").result()
    for file, function in [("first.json", "abs"), ("second.json", "int")]:
        (event,) = everywhere(lanes(tmp_path / file)["compute"])
        assert function in event["name"]


def test_a_trace_survives_a_crash(new_pool, tmp_path):
    executor = new_pool()
    with executor.trace(tmp_path / "run.json"):
        executor.submit(nap).result()
        assert executor.submit(die).exception()
        executor.submit(nap).result()
    assert sum("nap" in event["name"] for event in everywhere(lanes(tmp_path / "run.json")["compute"])) == 2
