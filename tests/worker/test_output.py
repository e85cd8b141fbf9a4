"""What a task prints, warns and logs reaches the caller's own streams and handlers."""

import contextlib
import io
import logging
import sys
import threading
import warnings

import pytest

from tests.support.faults import die
from tests.support.gates import eventually
from tests.support.tasks import throw

pytestmark = pytest.mark.also_ray


@pytest.mark.smoke
@pytest.mark.parametrize("text", ["a line\n", "no newline", "naïve ✓\n\n", "long " * 100_000 + "\n"], ids=len)
def test_text_is_in_the_callers_stream_before_the_result(solo, capsys, text):
    solo.submit(lambda: (print(text, end=""), print(text.upper(), end="", file=sys.stderr))).result()
    out, err = capsys.readouterr()
    assert (out.rstrip("\n"), err.rstrip("\n")) == (text.rstrip("\n"), text.upper().rstrip("\n"))


def test_text_arrives_once(new_pool, capfd):
    with new_pool(initializer=print, initargs=["starting"]) as executor:
        executor.submit(print, "working").result()
    assert capfd.readouterr() == ("starting\nworking\n", "")


@pytest.mark.parametrize("end", [lambda: throw(KeyError()), die], ids=["exception", "crash"])
def test_last_words_come_before_the_error(new_pool, capsys, end):
    assert new_pool().submit(lambda: (print("last words"), end())).exception() is not None
    assert capsys.readouterr().out == "last words\n"


def test_a_line_arrives_while_its_task_still_runs(solo, gate):
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        future = solo.submit(lambda: (print("epoch 1"), gate.hold()))
        eventually(lambda: stream.getvalue() == "epoch 1\n", "the line", patience=10)
        gate.open()
        future.result()


def test_lines_of_two_workers_stay_whole_and_in_order(pool, capsys, gate):
    def chatter(name):
        print(name, end=" ")
        gate.meet(2)
        for i in range(200):
            print(i, name, sep="\n", end=" ")
        print(200)

    list(pool.map(chatter, "ab"))
    lines = capsys.readouterr().out.splitlines()
    for name in "ab":
        assert [line for line in lines if name in line] == [f"{name} {i}" for i in range(201)]


def test_a_tasks_stream_does_what_libraries_ask_of_one(solo, capsys):
    def task():
        thread = threading.Thread(target=sys.stdout.writelines, args=[["from a ", "thread\n"]])
        thread.start()
        thread.join()
        sys.stdout.buffer.write(b"bytes\n")
        sys.stdout.flush()
        return sys.stdout.isatty(), "x".encode(sys.stdout.encoding), sys.stdout.fileno()

    assert solo.submit(task).result() == (False, b"x", 1)
    assert capsys.readouterr().out.startswith("from a thread\n")


def test_a_closed_stream_in_the_caller_costs_no_result(solo):
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        stream.close()
        assert solo.submit(lambda: print("lost") or 1).result(timeout=10) == 1


@pytest.mark.parametrize("category", ["UserWarning", "DeprecationWarning", "Custom"])
def test_a_warning_keeps_its_category_and_its_line(solo, cell, category):
    cell(f"import warnings\nclass Custom(Warning): pass\nkind = {category}\ndef task(): warnings.warn('look', kind)")
    with pytest.warns(cell.kind, match="look") as caught:
        solo.submit(cell.task).result()
    assert [(one.filename, one.lineno) for one in caught] == [(cell.task.__code__.co_filename, 4)]


@pytest.mark.parametrize(("action", "count"), [("ignore", 0), ("default", 1)])
def test_the_callers_filters_decide_what_is_shown(pool, capfd, gate, action, count):
    def task(_):
        gate.meet(2)
        warnings.warn(f"under {action}", stacklevel=1)

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter(action)
        list(pool.map(task, range(6)))
    assert (len(caught), capfd.readouterr().err) == (count, "")


def test_a_warning_that_the_caller_makes_an_error_is_not_lost_and_breaks_nothing(solo, capsys):
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        error = solo.submit(lambda: warnings.warn("strictly", stacklevel=1)).exception(timeout=10)
    assert "strictly" in f"{error} {capsys.readouterr().err}"
    assert solo.submit(int).result() == 0


@pytest.mark.parametrize(("level", "count"), [("WARNING", 1), ("DEBUG", 3), ("ERROR", 0), ("INFO", 2)])
def test_log_records_obey_the_callers_levels(solo, caplog, capfd, level, count):
    def task():
        for number in (logging.WARNING, logging.INFO, logging.DEBUG):
            logging.getLogger("project.training").log(number, "level %d", number)

    caplog.set_level(level, "project")
    caplog.handler.setLevel(logging.NOTSET)
    solo.submit(task).result()
    assert caplog.record_tuples == [("project.training", number, f"level {number}") for number in (30, 20, 10)[:count]]
    assert capfd.readouterr().err == ""


def test_a_log_record_keeps_its_traceback_and_extras_even_with_arguments_that_do_not_pickle(solo, caplog):
    def task():
        try:
            throw(KeyError("missing"))
        except KeyError:
            logging.getLogger("project").exception("holding %s", threading.Lock(), extra={"step": 7})

    solo.submit(task).result()
    (record,) = caplog.records
    assert (record.funcName, record.step) == ("task", 7)
    assert "holding <unlocked" in caplog.text and "KeyError: 'missing'" in caplog.text


def test_a_handler_that_a_preloaded_module_made_writes_to_the_callers_stream(new_pool, new_module):
    name = new_module("import logging; logging.getLogger(__name__).addHandler(logging.StreamHandler())").name
    with contextlib.redirect_stderr(io.StringIO()) as stream:
        new_pool(preload=[name]).submit(lambda: logging.getLogger(name).warning("early")).result()
    assert stream.getvalue() == "early\n"


def test_a_task_cannot_silence_the_next(solo, capsys, caplog):
    def silence():
        sys.stdout = None
        logging.root.handlers.clear()
        warnings.simplefilter("ignore")

    def speak():
        print("printed")
        logging.getLogger("project").warning("logged")
        warnings.warn("warned", stacklevel=1)

    solo.submit(silence).result()
    with pytest.warns(UserWarning, match="warned"):
        solo.submit(speak).result()
    assert (capsys.readouterr().out, caplog.messages) == ("printed\n", ["logged"])


def log_to(file, text, **options):
    logging.basicConfig(filename=file, level=logging.INFO, format="%(message)s", **options)
    logging.info("%s", text)
    logging.warning("%s!", text)


@pytest.mark.parametrize("options", [{}, {"filemode": "w"}, {"force": True}], ids=str)
def test_basic_config_in_a_task_writes_its_file_until_the_task_ends(solo, tmp_path, caplog, capfd, options):
    one, other = tmp_path / "one", tmp_path / "other"
    list(solo.map(lambda file, text: log_to(file, text, **options), [one, other, one], "abc", chunksize=3))
    solo.submit(logging.warning, "later").result()
    assert (one.read_text().split(), other.read_text().split()) == (["a", "a!", "c", "c!"], ["b", "b!"])
    assert (caplog.messages, capfd.readouterr().err) == (["a!", "b!", "c!", "later"], "")
    assert solo.submit(lambda: logging.root.level).result() == logging.root.level


def test_basic_config_in_the_initializer_stays(new_pool, tmp_path, caplog):
    executor = new_pool(initializer=log_to, initargs=[tmp_path / "log", "start"])
    executor.submit(log_to, tmp_path / "other", "forced", force=True).result()
    executor.submit(logging.info, "task").result()
    assert (tmp_path / "log").read_text().split() == ["start", "start!", "task"]
    assert caplog.messages == ["start!", "forced!"]


def test_basic_config_in_a_stream_lasts_for_its_items_alone(solo, tmp_path):
    def produce():
        yield log_to(tmp_path / "log", "first", filemode="w")
        for _ in range(3):
            yield logging.info("next")

    for _ in solo.stream(produce, buffersize=1):
        solo.submit(logging.warning, "between").result()
    assert (tmp_path / "log").read_text().split() == ["first", "first!", "next", "next", "next"]


def test_the_callers_own_log_file_gets_each_record_once_and_is_not_erased(solo, tmp_path, monkeypatch):
    with contextlib.closing(logging.FileHandler(tmp_path / "main")) as handler:
        monkeypatch.setattr(logging.root, "handlers", [handler])
        logging.warning("caller")
        solo.submit(log_to, tmp_path / "main", "same", filemode="w").result()
        solo.submit(log_to, tmp_path / "other", "other").result()
    assert (tmp_path / "main").read_text().split() == ["caller", "same!", "other!"]


@pytest.mark.parametrize(("has_handler", "shown"), [(False, "a\na!\n"), (True, "a!\n")])
def test_basic_config_without_a_file_shows_each_record_once(solo, capsys, monkeypatch, has_handler, shown):
    monkeypatch.setattr(logging.root, "handlers", [logging.StreamHandler()] * has_handler)
    solo.submit(log_to, None, "a").result()
    assert capsys.readouterr().err == shown
