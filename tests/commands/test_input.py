"""The file and the arguments of `gpupool run`."""

import subprocess
from pathlib import Path
from unittest import mock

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
@pytest.mark.parametrize("first", ["prepare &&", "cat list |", "for x in 1 2; do", 'echo "a', "(cd a"])
def test_no_part_of_a_command_that_spans_lines_is_run_alone(run, first):
    assert "line 2 of jobs.txt is not a whole command" in run(["echo 1 > ran", first, "echo 2 > ran"], status=2)
    assert not Path("ran").exists()


@not_on_windows("these are for bash")
def test_the_shell_is_asked_once_about_lines_that_differ_only_in_ordinary_words(monkeypatch):
    ask = mock.Mock(wraps=subprocess.run)
    monkeypatch.setattr(subprocess, "run", ask)
    Path("jobs").write_text("".join(f"train model{number} 0.{number}\n" for number in range(100)) + "while model 0.1")
    with pytest.raises(ValueError, match="line 101 of jobs is not a whole command"):
        read_lines("jobs")
    assert ask.call_count == 2


SETTINGS = ["set LR=1"] if WINDOWS else ["export LR=1", "LR='1 2' # two", "LR=1", ". venv/bin/activate"]


@pytest.mark.parametrize("setting", ["cd data", "conda activate env", *SETTINGS])
def test_a_line_that_is_meant_for_the_lines_below_it_is_refused(run, setting):
    assert "line 1 of jobs.txt changes only its own shell" in run([setting, "echo 1 > ran"], status=2)
    assert not Path("ran").exists()


@pytest.mark.parametrize("line", ["cd a && b", "export A=1; b", "A=1 b", 'A="1" b "2"', "source job.sh", "export.py 1"])
def test_a_setting_with_its_command_is_taken(line):
    Path("jobs").write_text(line)
    assert read_lines("jobs") == [(1, line)]


@not_on_windows("these are for bash")
def test_checking_a_line_runs_none_of_it():
    Path("jobs").write_text("set +n; echo $(echo 1 > ran) > ran")
    assert len(read_lines("jobs")) == 1
    assert not Path("ran").exists()


@not_on_windows("these are for bash")
@pytest.mark.parametrize(
    "line", ["a & b", "a 2>&1", r"echo \&", r"echo \\", "echo 'a &'", "echo 'a &#1'", "a & wait", "ls !(a)"]
)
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
