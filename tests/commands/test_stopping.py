"""The signals that end `gpupool run`, and its streams. Most of these start it as a process of its own."""

import contextlib
import json
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.commands.programs import command, pids
from tests.support.forms import WINDOWS
from tests.support.gates import PATIENCE, eventually
from tests.support.leaks import is_alive
from tests.support.scripts import APART, environment
from tests.support.skips import not_on_windows


@contextlib.contextmanager
def started(*arguments, **streams):
    program = [sys.executable, "-m", "gpupool", "run", "--devices", "cpu", *arguments]
    streams = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, **streams}
    with subprocess.Popen(program, env=environment(), text=True, **streams, **APART) as runner:
        try:
            yield runner
        finally:
            runner.kill()
            Path("tree-open").touch()


def write_jobs():
    """The second line stays, until `tree-open` exists."""
    Path("jobs.txt").write_text("\n".join([command("count", "a"), command("tree", "tree"), command("count", "b")]))


def wait_for_tree():
    eventually(lambda: len(pids("tree")) == 3, "the command's processes")
    return pids("tree")


def assert_resumes(run):
    printed = run(None)
    assert "Skipping 1 line" in printed and "line 2 succeeded" in printed
    assert Path("a").read_text() == Path("b").read_text() == "x"


@pytest.mark.also_portable
@pytest.mark.also_windows
def test_ctrl_c_ends_every_process_and_a_stopped_command_is_not_done(run):
    write_jobs()
    with ThreadPoolExecutor(1) as keyboard:
        pressed = keyboard.submit(lambda: (wait_for_tree(), signal.raise_signal(signal.SIGINT)))
        printed = run(None, "--retries", "1", status=130)
    tree, _ = pressed.result()
    assert not any(map(is_alive, tree))
    assert "line 2 was stopped" in printed and printed.endswith("1 done, 0 failed, 2 not finished\n")
    assert Path("tree-saved").exists() or WINDOWS
    assert sorted(path.name for path in Path("logs").glob("line*")) == ["line-1.done", "line-1.log", "line-2.log"]


@not_on_windows("it has no signals")
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_runners_group_ends_it_cleanly_and_it_resumes(run, number):
    write_jobs()
    with started("jobs.txt", "--logs", "logs", "--retries", "1") as runner:
        tree = wait_for_tree()
        os.killpg(runner.pid, number)
        printed, errors = runner.communicate(timeout=PATIENCE)
        assert not any(map(is_alive, tree))
    assert (runner.returncode, errors) == (128 + number, "")
    assert "line 2 was stopped" in printed and printed.endswith("1 done, 0 failed, 2 not finished\n")
    assert Path("tree-saved").exists()
    assert_resumes(run)


@pytest.mark.also_windows
def test_when_the_runner_is_killed_its_commands_end_and_its_successes_stay(run):
    write_jobs()
    with started("jobs.txt", "--logs", "logs") as runner:
        tree = wait_for_tree()
        assert "another gpupool run is using" in run(None, status=2)
        runner.kill()
        runner.wait()
        eventually(lambda: not any(map(is_alive, tree)), "the command's processes to end")
    assert_resumes(run)


@not_on_windows("it has no signals")
@pytest.mark.slow
def test_a_success_that_the_runner_never_heard_of_is_kept(run):
    Path("jobs.txt").write_text(command("hold", "held"))
    with started("jobs.txt", "--logs", "logs") as runner:
        eventually(lambda: pids("held"))
        runner.send_signal(signal.SIGSTOP)
        Path("held-open").touch()
        eventually(lambda: [path for path in Path("logs").glob("*.done") if path.read_text()], "the record")
    assert "Nothing to run" in run(None)


@pytest.mark.slow
def test_commands_may_come_from_a_pipe_and_go_on_when_nobody_reads_the_display():
    with started("-", stdin=subprocess.PIPE) as runner:
        runner.stdout.close()
        runner.stdin.write(f"{command('count', 'a')}\r\n{command('count', 'b')}\r\n")
        runner.stdin.close()
        assert (runner.wait(PATIENCE), runner.stderr.read()) == (0, "")
    assert sorted(path.name for path in Path("gpupool-logs/stdin").glob("*.done")) == ["line-1.done", "line-2.done"]


@pytest.mark.slow
def test_a_command_does_not_read_the_runners_input():
    Path("my jobs.txt").write_text(command("look", "seen"))
    Path("input").write_text("for the next program")
    with open("input") as given, started("my jobs.txt", stdin=given) as runner:
        assert runner.wait(PATIENCE) == 0
        assert given.read() == "for the next program"
    assert json.loads(Path("seen").read_text())["input"] == ""
    assert Path("gpupool-logs/my jobs/line-1.done").exists()
