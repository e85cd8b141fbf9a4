"""What a command meets, how it may end, and what a second run makes of the first."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from gpupool._commands.logs import Logs
from gpupool._launch import backend, discovery
from tests.commands.programs import command, pids
from tests.support.forms import SLOWNESS
from tests.support.leaks import is_alive
from tests.support.scripts import ROOT, write_script
from tests.support.skips import needs_fork_server, not_on_windows


def runs(*names):
    return [len(Path(name).read_text()) for name in names]


def logs():
    return {path.name: path.read_text() for path in Path("logs").glob("*.log")}


def said(printed):
    """Its lines, without the time that each command took."""
    return re.sub(r" after \d+:\d\d:\d\d", "", printed).splitlines()


@pytest.mark.also_windows
@pytest.mark.also_portable
def test_a_failure_is_shown_and_only_it_runs_again(run):
    bad, good = command("count", "bad", 1), command("count", "good")
    assert said(run(["# a sweep", bad, good], status=1)) == [
        "Running 2 lines on cpu, 1 at a time, with logs in logs.",
        f"[1 waiting, 1 running, 0 done, 0 failed] line 2 started on cpu: {bad}",
        "[1 waiting, 0 running, 0 done, 1 failed] line 2 exited with code 3",
        f"[0 waiting, 1 running, 0 done, 1 failed] line 3 started on cpu: {good}",
        "[0 waiting, 0 running, 1 done, 1 failed] line 3 succeeded",
        "",
        f"Line 2 exited with code 3: {bad}",
        f"The end of {Path('logs/line-2.log')}:",
        "    run 1 of bad",
        "    on stderr",
        "",
        "1 done, 1 failed",
    ]
    again = said(run(None))
    assert again[0].startswith("Skipping 1 line that succeeded before") and again[-1] == "2 done, 0 failed"
    assert logs() == {
        "line-2.log": f"$ {bad}\nrun 1 of bad\non stderr\n",
        "line-2.2.log": f"$ {bad}\nrun 2 of bad\non stderr\n",
        "line-3.log": f"$ {good}\nrun 1 of good\non stderr\n",
    }
    assert said(run(None))[-1] == "Nothing to run."
    assert runs("bad", "good") == [2, 1]


def test_a_success_is_known_by_its_text_and_counts_for_one_line(run):
    a, b, c = (command("count", name) for name in "abc")
    run([a, b, a])
    assert "Skipping 3 lines" in run([c, "", a, f"  {b}", a, a])
    assert runs("a", "b", "c") == [3, 1, 1]


def test_deleting_a_record_runs_its_line_again_and_deleting_logs_does_not(run):
    a, b, c = (command("count", name) for name in "abc")
    run([a, b])
    for name in ("line-1.log", "line-2.log", "line-2.done"):
        Path("logs", name).unlink()
    run([c, b, a])
    run(None)
    assert runs("a", "b", "c") == [1, 2, 1]


@not_on_windows("the stored commands are for bash")
def test_the_stored_format_is_still_read_and_written(run):
    stored = ROOT / "tests/fixtures/logs-format-1"
    shutil.copytree(stored, "logs")
    # The record of "echo a >> ran2" was cut short, and what is left of it spells the last line.
    run(["echo é >> ran", "echo twice >> ran", "echo twice >> ran", "echo failed >> ran", "echo a >> ran"])
    assert Path("ran").read_text() == "failed\na\n"
    run(["echo é >> ran"], "--logs", "new")
    assert Path("new/line-1.done").read_bytes() == (stored / "line-1.done").read_bytes()


@not_on_windows("it has no signals")
def test_an_exit_code_or_a_signal_costs_a_retry_which_waits_its_turn(run):
    lines = [command("count", "heals", 2), command("count", "never", 9), "kill -SEGV $$", "kill -KILL $PPID; sleep 99"]
    printed = run(lines, "--retries", "2", status=1)
    assert runs("heals", "never") == [3, 3]
    assert re.findall(r"line (\d) started", printed) == list("1234" * 3)
    assert "line 1 exited with code 3, and will run again" in "\n".join(said(printed))
    assert re.findall(r"^Line (\d \w+ \w+ \w+)", printed, re.MULTILINE)[:2] == ["2 exited with code", "3 was killed by"]
    assert "SIGSEGV" in printed and "Line 4 met WorkerCrashedError" in printed
    assert "    run 3 of never" in printed and printed.endswith("1 done, 3 failed\n")
    assert len(logs()) == 12


@pytest.mark.also_windows
def test_a_time_out_ends_the_whole_tree_and_is_no_success(run):
    seconds = 1.5 * SLOWNESS**2
    printed = run([command("tree", "tree")], "--timeout", str(seconds), status=1)
    assert f"Line 1 ran past its {seconds:g} s" in printed
    assert pids("tree") and not any(map(is_alive, pids("tree")))
    assert not list(Path("logs").glob("*.done"))


@needs_fork_server
def test_what_a_command_leaves_running_is_named_and_has_ended_before_the_next_starts(run):
    printed = run([command("daemon", "left"), "for file in left.*; do ! kill -0 ${file#left.}; done"])
    assert len(pids("left")) == 1
    assert re.findall(r"line (\d) succeeded.* which is killed: .*programs.py (.*)", printed) == [("1", "deaf left")]


@pytest.mark.also_windows
def test_what_python_has_printed_is_in_the_log_though_it_never_flushed(run, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    assert "    42\n" in run([f'"{sys.executable}" -S -c "import os; print(6 * 7); os._exit(1)"'], status=1)


@not_on_windows("it is for bash")
def test_a_line_means_what_it_does_in_bash(run):
    assert "Line 1 exited with code 3" in run([f"{command('count', 'a', 1)} &> both"], status=1)
    assert Path("both").read_text() == "run 1 of a\non stderr\n"


@not_on_windows("it compares with bash")
def test_a_command_has_its_own_gpu_and_otherwise_the_users_environment(run, monkeypatch):
    """The GPUs are made up. A worker that opened its own would fail to start."""
    monkeypatch.setattr(backend.discovery, "find_gpus", lambda launcher: discovery.GPUs(["GPU-a", "GPU-b", "GPU-c"]))
    monkeypatch.setenv("GREETING", "a b")
    monkeypatch.setenv("PYTHONUNBUFFERED", "")
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    subprocess.run(["bash", "-c", f"true && {command('look', 'alone')}"], input=b"", env=dict(os.environ), check=True)
    printed = run([f"{command('meet', 'both', 2)} && {command('look', name)}" for name in "12"], "--devices", "2,0")
    alone = json.loads(Path("alone").read_text())
    devices = dict(re.findall(r"line (\d) started on (cuda:\d)", printed))
    assert sorted(devices.values()) == ["cuda:0", "cuda:2"]
    for line, device in devices.items():
        own = {"CUDA_VISIBLE_DEVICES": {"cuda:0": "GPU-a", "cuda:2": "GPU-c"}[device]}
        assert json.loads(Path(line).read_text()) == {**alone, "environment": alone["environment"] | own}


@pytest.mark.parametrize("option", ["--max-workers", "--workers-per-device"])
def test_as_many_run_at_once_as_there_are_workers(run, option):
    printed = run([command("meet", "two", 2)] * 3, option, "2")
    assert "Running 3 lines on cpu, 2 at a time" in printed and "3 running" not in printed


@pytest.mark.also_windows
def test_a_folder_that_another_run_is_using_is_refused(run):
    with contextlib.closing(Logs(Path("logs"))):
        assert "another gpupool run is using logs" in run([command("count", "a")], status=2)
    assert not Path("a").exists()


@not_on_windows("it is for bash")
def test_a_command_that_deletes_the_logs_fails_with_the_reason(run):
    assert re.search("Line 1 met FileNotFoundError.*line-1.done", run(["rm -r logs"], status=1))


@pytest.mark.gpu
@needs_fork_server
def test_a_command_sees_one_gpu_which_its_worker_has_not_opened(run):
    program = """
        import os, sys, torch

        def holds_gpu(pid):
            return "/dev/nvidia-uvm" in open(f"/proc/{pid}/maps").read()

        total = int(torch.ones(3, device="cuda").sum())
        print("result", torch.cuda.device_count(), total, holds_gpu(os.getpid()), holds_gpu(sys.argv[1]))
    """
    printed = run([f'"{sys.executable}" "{write_script(Path.cwd(), program)}" $PPID'], "--devices", "0")
    assert "line 1 started on cuda:0" in printed
    assert "result 1 3 True False\n" in logs()["line-1.log"]
