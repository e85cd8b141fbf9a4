"""`progress=True`."""

import sys

import pytest

from gpupool._pool.reporting.progress import ProgressBar
from tests.support.faults import die, fail_at_first
from tests.support.gates import eventually

pytestmark = pytest.mark.also_ray

pytest.importorskip("tqdm")


def screen(text):
    """The lines that a terminal would be left showing."""
    lines = []
    for line in text.split("\n"):
        shown = ""
        for piece in line.split("\r"):
            shown = piece + shown[len(piece) :]
        lines.append(shown.strip())
    return [line for line in lines if line]


@pytest.mark.parametrize("method", ["map", "map_unordered"])
@pytest.mark.parametrize("chunksize", [1, 3])
def test_the_bar_counts_items_on_stderr(pool, capsys, method, chunksize):
    assert len(list(getattr(pool, method)(abs, range(7), chunksize=chunksize, progress=True))) == 7
    out, err = capsys.readouterr()
    assert out == "" and "7/7" in screen(err)[-1]


def test_there_is_no_bar_unless_asked_for(pool, capsys):
    list(pool.map(abs, range(7)))
    assert capsys.readouterr() == ("", "")


def test_a_source_of_unknown_length(pool, capsys):
    assert list(pool.map(abs, iter(range(7)), buffersize=2, progress=True)) == list(range(7))
    last = screen(capsys.readouterr().err)[-1]
    assert last.startswith("7it") or " 7it" in last or "7/7" in last


def test_tasks_count_when_they_finish_not_when_they_are_read(pool, gate, capsys):
    def shown():
        text.append(capsys.readouterr().err)
        return "".join(text)

    text = []
    results = pool.map(lambda i: i or gate.hold(0), range(5), progress=True)
    eventually(lambda: "4/5" in shown(), "the bar to count four tasks", patience=20)
    gate.open()
    assert list(results) == list(range(5))


def test_failures_and_retries_are_shown(new_pool, gate, capsys):
    def task(i):
        return fail_at_first(gate, 1, die) if i == 0 else 1 / (i > 2)

    list(new_pool(retries=1).map(task, range(5), return_exceptions=True, progress=True))
    last = screen(capsys.readouterr().err)[-1]
    assert all(words in last for words in ("5/5", "failed=2", "retried=1"))


def test_a_resumed_map_counts_what_was_stored(pool, tmp_path, capsys):
    list(pool.map(abs, range(4), checkpoint=tmp_path / "run"))
    list(pool.map(abs, range(7), checkpoint=tmp_path / "run", progress=True))
    assert "7/7" in screen(capsys.readouterr().err)[-1]


def test_a_workers_prints_do_not_tear_the_bar(new_pool, capfd):
    with new_pool() as executor:
        list(executor.map(lambda i: print(f"line {i}", file=sys.stderr, flush=True), range(5), progress=True))
    lines = screen(capfd.readouterr().err)
    assert [line for line in lines if "line" in line] == [f"line {i}" for i in range(5)]
    assert len(lines) == 6


def test_a_total_of_nothing_replaces_the_guess(capsys):
    bar = ProgressBar("guessed", total=9)
    bar.note(total=0)
    bar.close()
    assert screen(capsys.readouterr().err)[-1].startswith("guessed: 0task")
