"""A task's `name`, wherever the user reads of that task."""

import json
import logging
import os
import traceback

import pytest

from gpupool import WorkerCrashedError


def test_an_items_own_exception_names_it_also_in_a_chunk(pool):
    results = list(pool.options(name="run").map(int, ["0", "1", "2", "x"], chunksize=2, return_exceptions=True))
    assert results[3].__notes__ == ["It was raised in the task run-3"]
    assert "in the task run-3" in "".join(traceback.format_exception(results[3]))
    assert not hasattr(pool.submit(int, "x").exception(), "__notes__")


def test_the_pools_errors_and_history_name_it(new_pool, caplog, notices):
    pool = new_pool()
    with pytest.raises(WorkerCrashedError, match="while running crash-0") as caught:
        list(pool.options(name="crash").map(os._exit, [1]))
    assert caught.value.function == "crash-0"
    with caplog.at_level(logging.DEBUG, "gpupool"):
        pool.stats()
    assert any("Died(" in line and " in crash-0" in line for line in caplog.text.splitlines())
    pool.options(name="unread").submit(int, "x")
    pool.shutdown()
    assert notices("unread raised ValueError")


def test_stats_and_timelines_name_it(solo, gate, tmp_path):
    with solo.trace(tmp_path / "trace.json"):
        future = solo.options(name="lr=0.1").submit(gate.hold)
        gate.wait_for()
        assert solo.stats()[0].running == "lr=0.1"
        assert "running lr=0.1" in repr(solo.stats()) and "lr=0.1" in repr(solo)
        gate.open()
        future.result()
    assert solo.stats()[0].running is None
    assert "lr=0.1" in [event["name"] for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]]
