"""What `gpupool run` shows of a log, and on a terminal."""

import io
import re
from pathlib import Path

import pytest

from gpupool._commands.display import Display
from gpupool._commands.lines import Line
from gpupool._commands.logs import Attempt


class Terminal(io.TextIOWrapper):
    def isatty(self):
        return True


def screen(stream):
    """What a terminal would show, with the times taken out."""
    lines = []
    for text in stream.buffer.getvalue().decode(stream.encoding).split("\n"):
        line = ""
        for part in text.split("\r"):
            line = part + line[len(part) :]
        lines.append(re.sub(r"\d:\d\d:\d\d", "TIME", line.rstrip()))
    return lines


def attempt(number, command="train", wrote=b""):
    made = Attempt(Line(number, command), Path(f"{number}.log"))
    with made.new_log() as log:
        log.write(wrote)
    return made


@pytest.mark.parametrize(
    ("wrote", "shown"),
    [
        (b"", ["(it wrote nothing)"]),
        (b"a\r\n\r\n\tb", ["a", "        b"]),
        (b"\r 10%\r 50%\r100%\r\nError\n", ["100%", "Error"]),
        (b"".join(b"\r%d%%" % n for n in range(50_000)), ["49999%"]),
        (b"\x1b[31mred\x1b[0m\x1b[2J\x1b]0;title\x07\n", ["red"]),
        (b"\x1bc\x00\x07\x08 \xc2\x9b2J \xe2\x80\xae", [r"\x1bc\x00\x07\x08 \x9b2J \u202e"]),
        (b"\xff caf\xc3\xa9 {x} %s", ["\ufffd café {x} %s"]),
        (b"".join(b"%d\n" % n for n in range(100)), [str(n) for n in range(90, 100)]),
        (b"x" * 1_000_000, ["x" * 500 + "..."]),
    ],
    ids=["empty", "spaces", "bar", "long bar", "colours", "controls", "not text", "many lines", "long line"],
)
def test_the_tail_of_a_log_is_plain_text(wrote, shown):
    stream = io.TextIOWrapper(io.BytesIO(), "utf-8", newline="")
    display = Display(stream, total=1, done=0)
    display.failed(attempt(1, wrote=wrote), "failed")
    display.finish()
    assert screen(stream)[3:-3] == ["The end of 1.log:", *(f"    {line}" for line in shown)]


def test_a_command_is_shown_as_text_in_any_encoding():
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", newline="")
    Display(stream, total=1, done=0).started(attempt(1, "echo é \x1b[2J"), "cpu")
    assert screen(stream)[0].endswith(r"started on cpu: echo \xe9 \x1b[2J")


def test_on_a_terminal_one_status_line_stays_below_the_events(monkeypatch):
    monkeypatch.setenv("COLUMNS", "100")
    stream = Terminal(io.BytesIO(), "utf-8", newline="")
    display = Display(stream, total=5, done=1)
    first, second = attempt(1), attempt(2)
    display.started(first, "cuda:0")
    display.started(second, "cuda:1")
    assert screen(stream)[-1] == "2 waiting, 2 running, 1 done, 0 failed | line 1 cuda:0 TIME | line 2 cuda:1 TIME"
    display.succeeded(first, [])
    monkeypatch.setenv("COLUMNS", "30")
    display.redraw()
    assert screen(stream)[-1] == "2 waiting, 1 running, 2 done,"
    display.stopped(second)
    display.finish()
    assert screen(stream) == [
        "line 1 started on cuda:0: train",
        "line 2 started on cuda:1: train",
        "line 1 succeeded after TIME",
        "line 2 was stopped after TIME",
        "",
        "2 done, 0 failed, 3 not finished",
        "",
    ]
