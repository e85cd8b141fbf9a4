"""The output of tasks that have a `name` or a `log_dir`."""

import ctypes
import logging
import ntpath
import os
import shutil
import subprocess
import sys
import threading
import warnings
from pathlib import PureWindowsPath

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from gpupool import GPUPoolError, TaskInterruptedError, TaskTimeoutError, WorkerCrashedError
from gpupool._worker.output.log_files import stem_for
from tests.support.faults import die, fail_at_first, segfault, stubborn, stuck_in_c
from tests.support.forms import WINDOWS
from tests.support.skips import needs_fork
from tests.support.tasks import throw


@pytest.fixture
def logs(tmp_path):
    return tmp_path / "sweep" / "logs"


def read(folder):
    return {path.name: path.read_text("utf-8") for path in folder.glob("*.log")}


def print_from_c(text):
    """Into C's own buffer."""
    ctypes.CDLL("ucrtbase" if WINDOWS else None).puts(text.encode())


@pytest.mark.contract
def test_a_name_stands_before_each_line_and_not_before_the_next_tasks(solo, capsys, caplog):
    def speak():
        print("one", end=" ")
        print("line\n\nthen\ragain\r\nunfinished", end="")
        print("\r1\r2", end="", file=sys.stderr)
        logging.getLogger("project").warning("%d%%\nmore", 100)

    solo.options(name="lr").submit(speak).result()
    solo.submit(print, "plain").result()
    out = "[lr] one line\n[lr] \n[lr] then\r[lr] again\r\n[lr] unfinished\nplain\n"
    assert (capsys.readouterr(), caplog.messages) == ((out, "[lr] 2\n"), ["[lr] 100%\n[lr] more"])


@pytest.mark.parametrize("chunksize", [1, 2])
def test_a_maps_items_add_their_index(solo, capsys, chunksize):
    list(solo.options(name="run").map(lambda text: print(text, end=""), "abc", chunksize=chunksize))
    assert capsys.readouterr().out == "[run-0] a\n[run-1] b\n[run-2] c\n"


def test_a_name_is_only_text(solo, capsys, caplog):
    solo.options(name="\\1 %s {0}\n\x1b[2Jé").submit(lambda: (print("a"), logging.warning("b"))).result()
    shown = "[\\1 %s {0}\\n\\x1b[2Jé]"
    assert (capsys.readouterr().out, caplog.messages) == (f"{shown} a\n", [f"{shown} b"])


@pytest.mark.contract
def test_all_that_a_task_writes_goes_to_its_log_and_the_next_task_is_heard_again(new_pool, logs, capfd, caplog):
    def write_everywhere():
        print("print ✓")
        print("stderr", file=sys.stderr)
        print("original", file=sys.__stdout__)
        os.write(2, b"descriptor\n")
        print_from_c("C")
        subprocess.run([sys.executable, "-S", "-c", "print('child')"], check=True)
        thread = threading.Thread(target=print, args=["thread"])
        thread.start()
        thread.join()
        logging.getLogger("project").warning("logged")
        warnings.warn_explicit("warned", UserWarning, "file", 1)
        print("unfinished", end="")

    with new_pool() as executor, warnings.catch_warnings(record=True) as caught:
        executor.submit(print_from_c, "earlier").result()
        executor.options(name="all", log_dir=logs).submit(write_everywhere).result()
        *printed, logged, warned, last = read(logs)["all.log"].splitlines()
        executor.submit(print, "later").result()
        executor.submit(os.write, 1, b"later from C\n").result()
    assert printed == ["print ✓", "stderr", "original", "descriptor", "C", "child", "thread"]
    assert logged.endswith(" WARNING project: logged") and (warned, last) == (
        "file:1: UserWarning: warned",
        "unfinished",
    )
    assert "later" not in read(logs)["all.log"] and os.listdir(logs) == ["all.log"]
    assert (caught, caplog.messages) == ([], [])
    out, err = capfd.readouterr()
    if type(executor).__name__ == "GPUPoolExecutor":  # a cluster keeps what goes to a descriptor
        assert (out.splitlines(), err) == (["earlier", "later", "later from C"], "")


@needs_fork
def test_a_fork_writes_to_the_log_too(on_cpu, logs):
    def fork():
        if pid := os.fork():
            os.waitpid(pid, 0)
        else:
            print("printed")
            logging.warning("logged")

    on_cpu.options(name="fork", log_dir=logs).submit(fork).result()
    log = read(logs)["fork.log"]
    assert "printed\n" in log and "WARNING root: logged\n" in log


def test_a_task_that_sets_up_logging_has_each_record_once_in_its_own_format(solo, logs):
    def train():
        logging.basicConfig(level=logging.INFO, format="own %(message)s")
        logging.info("step")

    solo.options(name="train", log_dir=logs).submit(train).result()
    assert read(logs) == {"train.log": "own step\n"}


def test_a_log_has_one_line_for_each_bar(solo, logs, capsys):
    tqdm = pytest.importorskip("tqdm").tqdm

    def train():
        list(tqdm(range(50), desc="closed", mininterval=0))
        sys.kept = tqdm(total=5, desc="left")

    solo.options(name="bars", log_dir=logs).submit(train).result()
    solo.submit(lambda: delattr(sys, "kept")).result()
    assert [line.partition("|")[0] for line in read(logs)["bars.log"].split("\n")] == ["closed: 100%", "left:   0%", ""]
    assert capsys.readouterr() == ("", "")


@pytest.mark.also_ray
def test_each_item_has_a_log_and_none_is_overwritten(pool, solo, logs):
    list(pool.options(log_dir=logs).map(lambda text: print(text), "abc", chunksize=2))
    list(solo.options(log_dir=logs).map(lambda text: print(text), "d"))
    stem = "test_each_item_has_a_log_and_none_is_overwritten.locals.lambda"
    endings = {"-0.log": "a\n", "-1.log": "b\n", "-2.log": "c\n", "-0.2.log": "d\n"}
    assert read(logs) == {stem + ending: text for ending, text in endings.items()}


def test_tasks_of_one_name_in_two_pools_have_a_log_each(pool, solo, logs):
    views = [executor.options(name="same", log_dir=logs) for executor in (pool, solo)]
    for future in [views[number % 2].submit(print, number) for number in range(40)]:
        future.result()
    assert sorted(map(int, read(logs).values())) == list(range(40))
    assert set(read(logs)) == {"same.log", *(f"same.{number}.log" for number in range(2, 41))}


@pytest.mark.contract
@pytest.mark.parametrize(
    ("task", "words"),
    [(lambda: throw(KeyError("missing")), "KeyError: 'missing'"), (threading.Lock, "TransferError")],
    ids=["exception", "result"],
)
def test_an_error_is_in_the_log_and_names_it(solo, logs, task, words):
    error = solo.options(name="bad", log_dir=logs).submit(task).exception()
    assert words in read(logs)["bad.log"]
    assert error.__notes__ == ["It was raised in the task bad", f"Its log is {logs / 'bad.log'}"]
    assert not hasattr(solo.submit(task).exception(), "__notes__")


def last_words(end, *arguments):
    print_from_c("from C")
    print("from Python", end="")
    end(*arguments)


def check_ending(error, kind, log):
    assert type(error) is kind and str(error).endswith(f"\nIts log is {log}")
    text = log.read_text()
    assert text.startswith("from C\nfrom Python\n")
    assert f"{kind.__name__}: {str(error).splitlines()[0]}" in text
    return text


@pytest.mark.contract
def test_a_crash_loses_nothing_and_its_stack_is_in_the_log(new_pool, logs):
    error = new_pool().options(name="run", log_dir=logs).submit(last_words, segfault).exception()
    assert "in segfault" in check_ending(error, WorkerCrashedError, logs / "run.log")


def test_a_task_that_is_killed_for_its_time_says_so(new_pool, logs, gate):
    error = (
        new_pool(task_timeout=0.3).options(name="run", log_dir=logs).submit(last_words, stuck_in_c, gate).exception()
    )
    assert "in stuck_in_c" in check_ending(error, TaskTimeoutError, logs / "run.log")


def test_an_interrupted_task_says_where_it_was(solo, logs, gate, capsys):
    future = solo.options(name="run", log_dir=logs).submit(last_words, gate.hold)
    gate.wait_for()
    solo.interrupt()
    error = future.exception()
    solo.submit(print, "next").result()
    assert "in hold" in check_ending(error, TaskInterruptedError, logs / "run.log")
    assert capsys.readouterr().out == "next\n"


def test_a_fresh_task_that_outlasts_its_grace_has_its_log_ended(on_cpu, logs, gate):
    future = on_cpu.options(name="run", log_dir=logs, fresh=True).submit(last_words, stubborn, gate)
    gate.wait_for()
    future.interrupt(grace=0)
    check_ending(future.exception(), TaskInterruptedError, logs / "run.log")


def test_a_retry_has_a_log_of_its_own(new_pool, logs, gate):
    with new_pool() as executor:
        executor.options(name="run", log_dir=logs, retries=1).submit(lambda: print(fail_at_first(gate, 1, die)))
    written = read(logs)
    assert "WorkerCrashedError" in written.pop("run.log") and written == {"run.2.log": "2\n"}


@pytest.mark.contract
def test_no_name_leads_out_of_the_folder(solo, logs, tmp_path):
    names = ["../up", str(tmp_path / "absolute"), "..", "a\\b", "NUL", "x:y", "nul\0", "é" * 300, "\udcff", "lr=0.1 ✓"]
    for name in names:
        solo.options(name=name, log_dir=logs).submit(print, "here").result()
    assert list(read(logs).values()) == ["here\n"] * len(names) and "lr=0.1 ✓.log" in read(logs)
    assert {path.parent for path in tmp_path.rglob("*.log")} == {logs}


@given(st.text('aé✓ .-<>:"/\\|?*\0\n\x7f\u202e'))
@example("con .txt")
@example("LPT¹")
@example(" . ")
@example("✓" * 200)
def test_any_name_gives_a_file_name_that_every_system_takes(name):
    stem = stem_for(name)
    assert stem.isprintable() and not set(stem) & set('<>:"/\\|?*') and stem[0] not in ". "
    assert len(stem.encode()) <= 120
    is_reserved = getattr(ntpath, "isreserved", lambda file: PureWindowsPath(file).is_reserved())
    assert not is_reserved(f"{stem}.log")


def test_a_long_name_keeps_its_index():
    assert stem_for("long" * 100 + "-17").endswith("long-17")


def test_a_relative_folder_is_the_callers_at_the_call(solo, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    view = solo.options(name="run", log_dir="logs")
    monkeypatch.undo()
    view.submit(print, "here").result()
    assert read(tmp_path / "logs") == {"run.log": "here\n"}


@pytest.mark.parametrize(
    "call", [lambda view: view.submit(int), lambda view: view.map(abs, [1])], ids=["submit", "map"]
)
def test_a_folder_that_cannot_be_made_is_an_error_at_the_call(solo, tmp_path, call):
    (tmp_path / "file").touch()
    with pytest.raises(OSError, match=r"log_dir cannot be made.*file"):
        call(solo.options(log_dir=tmp_path / "file" / "logs"))


def test_a_task_whose_log_cannot_be_made_does_not_run(solo, logs, gates):
    held, reached = gates(), gates()
    solo.submit(held.hold)
    future = solo.options(log_dir=logs).submit(reached.arrive)
    shutil.rmtree(logs)
    logs.touch()
    held.open()
    with pytest.raises(GPUPoolError, match="did not run, since its log cannot be made"):
        future.result()
    assert reached.arrivals() == []
