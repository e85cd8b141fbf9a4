"""Tasks' progress bars, in a terminal and in a file. `test_ipython` has those in a cell."""

import contextlib
import gc
import io
import re
import sys

import pytest

from gpupool._pool.reporting import task_bars
from tests.support.faults import die
from tests.support.gates import eventually
from tests.support.skips import not_on_windows
from tests.support.tasks import throw

pytestmark = pytest.mark.also_ray

tqdm = pytest.importorskip("tqdm").tqdm


class Terminal(io.StringIO):
    """A stream that says it is a terminal, and works out what one would show."""

    encoding = "utf-8"

    def isatty(self):
        return True

    def screen(self):
        """Its lines that are not blank."""
        lines, row, column = {}, 0, 0
        for piece in re.split(r"(\r|\n|\x1b\[A)", self.getvalue()):
            if piece == "\r":
                column = 0
            elif piece == "\n":
                row, column = row + 1, 0
            elif piece == "\x1b[A":
                row -= 1
            else:
                line = lines.get(row, "").ljust(column)
                lines[row] = line[:column] + piece + line[column + len(piece) :]
                column += len(piece)
        return [line.rstrip() for _, line in sorted(lines.items()) if line.strip()]


@contextlib.contextmanager
def on_a_terminal():
    terminal = Terminal()
    with contextlib.redirect_stdout(terminal), contextlib.redirect_stderr(terminal):
        yield terminal


def counts(lines):
    """Each bar as its name and count, and any other line as it is."""
    return [re.sub(r": +\d+%\|[^|]*\| (\d+/\d+) \[[^]]*\]$", r" \1", line) for line in lines]


@not_on_windows("tqdm moves the cursor only with colorama")
def test_each_bar_has_a_row_in_a_terminal_and_prints_go_above_them(pool, gate):
    def train(name):
        for _ in tqdm(range(1), desc=f"{name} epochs"):
            for step in tqdm(range(2), desc=f"{name} steps", leave=False, mininterval=0, file=sys.stdout):
                if step:
                    print(name, "prints")
                    tqdm.write(f"{name} writes")
                    gate.hold()

    lines = ["a prints", "a writes", "b prints", "b writes"]
    rows = ["a epochs 0/1", "a steps 1/2", "b epochs 0/1", "b steps 1/2"]
    with on_a_terminal() as terminal:

        def is_drawn():
            screen = counts(terminal.screen())
            return sorted(screen[:4]) == lines and "0/2" in screen[4:5][0] and sorted(screen[5:]) == rows

        results = pool.map(train, "ab", progress=True)
        gate.wait_for(2)
        eventually(lambda: len(terminal.screen()) == 9 and is_drawn(), "a row for each bar")
        gate.open()
        list(results)
    *finished, own = counts(terminal.screen())
    assert sorted(finished) == sorted([*lines, "a epochs 1/1", "b epochs 1/1"])
    assert own.endswith("train 2/2")


@not_on_windows("tqdm moves the cursor only with colorama")
@pytest.mark.parametrize("form", ["\r{}", "{}\r"], ids=["before", "after"])
def test_a_line_that_a_task_writes_over_is_a_bar_too(pool, gate, form):
    def count(name):
        for number in (100, 2):
            print(form.format(f"{name} {number}"), end="")
        gate.hold()

    with on_a_terminal() as terminal:
        results = pool.options(name="n").map(count, "ab")
        eventually(lambda: sorted(terminal.screen()) == ["[n-0] a 2", "[n-1] b 2"], "both counters")
        gate.open()
        list(results)
        print("after")
    assert sorted(terminal.screen()) == ["[n-0] a 2", "[n-1] b 2", "after"]


@pytest.mark.parametrize("form", ["\r{}", "{}\r"], ids=["before", "after"])
def test_tasks_without_names_write_over_one_line_as_in_a_plain_loop(solo, form):
    with on_a_terminal() as terminal:
        list(solo.map(lambda number: print(form.format(number), end=""), range(20)))
    assert terminal.screen() == ["19"]


def test_a_bar_that_all_of_a_workers_tasks_share_is_not_printed_by_each(new_pool, capsys):
    def start():
        sys.kept = tqdm(total=20, desc="shared", mininterval=0)

    with new_pool(initializer=start) as executor:
        list(executor.map(lambda _: sys.kept.update(), range(20)))
    assert counts(capsys.readouterr().err.splitlines()) == ["shared 0/20", "shared 20/20"]


def test_a_bar_that_only_the_cycle_collector_closes_gives_up_its_row(solo):
    def lose():
        bar = tqdm(total=5, desc="lost")
        bar.itself = bar
        del bar
        gc.collect()

    with on_a_terminal() as terminal:
        solo.submit(lose).result()
    assert counts(terminal.screen()) == ["lost 0/5"]


def test_a_redirected_stream_gets_one_line_for_each_finished_bar(solo, capsys):
    def train():
        for _ in tqdm(range(3), desc="epochs", mininterval=0):
            list(tqdm(range(50), leave=False, mininterval=0))
        for number in range(50):
            print(f"\r{number}", end="")
        print(" done")
        print("comma,separated", end="\r")
        print()

    solo.submit(train).result()
    out, err = capsys.readouterr()
    assert (out, counts(err.split("\n"))) == ("49 done\ncomma,separated\r\n", ["epochs 3/3", ""])


def test_a_redirected_stream_hears_of_a_bar_that_lasts(solo, capsys, monkeypatch):
    monkeypatch.setattr(task_bars, "SECONDS_BETWEEN_BAR_LINES", 0)
    solo.submit(lambda: list(tqdm(range(2), desc="slow", mininterval=0, leave=False))).result()
    assert counts(capsys.readouterr().err.splitlines()) == ["slow 0/2", "slow 1/2", "slow 2/2"]


@pytest.mark.parametrize("end", [int, lambda: throw(KeyError()), die], ids=["return", "exception", "crash"])
def test_a_bar_that_is_never_closed_ends_with_its_task(new_pool, end):
    def abandon():
        sys.kept = tqdm(total=5, desc="left", mininterval=0)
        sys.kept.update(2)
        end()

    executor = new_pool()
    with on_a_terminal() as terminal:
        executor.submit(abandon).exception()
        print("next")
        executor.submit(lambda: tqdm.write("written")).result()
        executor.submit(lambda: vars(sys).pop("kept", None) and None).result()
    assert counts(terminal.screen()) == ["left 2/5", "next", "written"]


def test_a_streams_bar_lasts_from_one_item_to_the_next(solo, capsys):
    def produce():
        yield from tqdm(range(4), desc="items", mininterval=0)

    for _ in solo.stream(produce, buffersize=1):
        solo.submit(int).result()
    assert counts(capsys.readouterr().err.splitlines()) == ["items 4/4"]


def test_a_bar_with_a_file_of_its_own_is_left_alone(solo, capsys):
    def draw():
        file = io.StringIO()
        list(tqdm(range(2), file=file, mininterval=0))
        return file.getvalue()

    assert solo.submit(draw).result().count("\r") == 4
    assert capsys.readouterr() == ("", "")
