"""The file and the arguments of `gpupool run`."""

from pathlib import Path

import pytest

from gpupool._commands.lines import read_lines
from tests.support.forms import WINDOWS
from tests.support.skips import not_on_windows

pytestmark = pytest.mark.also_windows

TEXT = "#!/bin/sh\necho 'é # x'\n\n   # indented\n\t echo 2\u2028two  \n \t\necho 'é # x'"


@pytest.mark.parametrize("mark", ["", "\ufeff"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("end", ["", "\n\n"])
def test_a_file_gives_the_same_commands_however_it_was_saved(mark, newline, end):
    Path("jobs").write_bytes((mark + TEXT + end).replace("\n", newline).encode())
    assert read_lines("jobs") == [(2, "echo 'é # x'"), (5, "echo 2\u2028two"), (7, "echo 'é # x'")]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "cannot read jobs.txt: No such file"),
        ("echo é".encode("latin-1"), "jobs.txt is not UTF-8"),
        ("echo 1".encode("utf-16"), "jobs.txt is not UTF-8"),
        ("echo 1".encode("utf-16-le"), "line 1 of jobs.txt has a NUL"),
        (["echo 1", "echo 2 ^" if WINDOWS else "echo 2 \\", "more"], "line 2 of jobs.txt ends with"),
        pytest.param(["echo 1", "train &"], "line 2 of jobs.txt ends with &", marks=not_on_windows("cmd waits")),
        pytest.param(["train& # first"], "line 1 of jobs.txt ends with &", marks=not_on_windows("cmd waits")),
    ],
)
def test_a_bad_file_is_refused_before_anything_starts(run, content, words):
    assert words in run(content, status=2)
    assert not Path("logs").exists()


@not_on_windows("these are for bash")
@pytest.mark.parametrize("line", ["a & b", "a 2>&1", r"echo \&", r"echo \\", "echo 'a &'", "echo 'a &#1'", "a & wait"])
def test_lines_that_only_look_unfinished_are_taken(line):
    Path("jobs").write_text(line)
    assert read_lines("jobs") == [(1, line)]


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--retries -1", "--retries must be 0 or more"),
        ("--retries two", "--retries: invalid int"),
        ("--timeout 0", "--timeout must be greater than 0"),
        ("--timeout nan", "--timeout must be greater than 0"),
        ("--max-workers 0", "--max-workers must be greater than 0"),
        ("--workers-per-device 0", "--workers-per-device must be greater than 0"),
        ("--max-workers 1 --workers-per-device 1", "not allowed with"),
        ("--devices gpu0", "unknown device 'gpu0'"),
        ("--devices cpu,", "unknown device ''"),
        ("--devices 99", "there is no GPU"),
        ("--logs jobs.txt", "cannot keep logs in jobs.txt"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_starts(run, options, words):
    assert words in run(["echo 1 > ran"], *options.split(), status=2)
    assert not Path("ran").exists()


def test_a_file_without_commands_is_no_error(run):
    assert run(["# later", ""]) == "Nothing to run.\n"
