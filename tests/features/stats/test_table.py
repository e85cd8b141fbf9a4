"""How a pool shows itself."""

import html
import os
import re

import pytest

from gpupool import current_worker
from tests.support.faults import die
from tests.support.gates import eventually
from tests.support.tasks import on_every_worker


def text_rows(executor):
    return [line.split() for line in repr(executor).splitlines()]


def html_rows(executor):
    rows = re.findall(r"<tr.*?</tr>", executor._repr_html_(), re.DOTALL)
    return [html.unescape(re.sub(r"<[^>]*>", " ", row)).split() for row in rows]


@pytest.fixture(params=[text_rows, html_rows], ids=["text", "html"])
def row(request):
    """The words on the row of the worker with this process id."""
    return lambda executor, pid: next((words for words in request.param(executor) if str(pid) in words), [])


def test_each_worker_has_a_row_with_its_rank_and_device(pool, gate, row):
    for pid, worker in on_every_worker(pool, 2, gate, lambda: (os.getpid(), current_worker())):
        device = "cpu" if worker.gpu_index is None else f"cuda:{worker.gpu_index}"
        assert {str(worker.rank), device} <= set(row(pool, pid))


def test_a_row_follows_its_workers_state(new_pool, gate, row):
    executor = new_pool()
    pid = executor.submit(os.getpid).result()
    idle = row(executor, pid)
    executor.submit(gate.hold)
    gate.wait_for()
    assert "hold" in " ".join(row(executor, pid)) and "getpid" not in " ".join(idle)
    gate.open()
    eventually(lambda: row(executor, pid) == idle, "the row of an idle worker", patience=10)
    executor.submit(die).exception()
    replacement = executor.submit(os.getpid).result()
    assert row(executor, replacement) and not row(executor, pid)
    alive = row(executor, replacement)
    executor.shutdown()
    assert row(executor, replacement) != alive


def test_a_pool_shows_itself_without_waiting_for_workers_to_start(new_pool, gate):
    executor = new_pool(2, initializer=gate.hold)
    for rows in (text_rows, html_rows):
        assert sum("cpu" in words for words in rows(executor)) >= 2


def test_names_are_escaped(solo, gate):
    def task():
        gate.hold()

    task.__name__ = task.__qualname__ = "<b>&\x1b[2J\nx"
    solo.submit(task)
    gate.wait_for()
    assert "&lt;b&gt;&amp;" in solo._repr_html_() and "<b>&" not in solo._repr_html_()
    assert "<b>&" in repr(solo) and "\x1b" not in repr(solo) and "\nx" not in repr(solo)
