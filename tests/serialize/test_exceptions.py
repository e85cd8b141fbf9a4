"""A task's exception comes back as itself, with the worker's traceback and device."""

import json
import os
import subprocess
import traceback

import pytest

from gpupool import current_worker
from tests.support.tasks import throw

pytestmark = pytest.mark.contract


class TwoArguments(Exception):
    def __init__(self, path, line):
        super().__init__(f"{path}, line {line}")
        self.path, self.line = path, line


class KeywordOnly(Exception):
    def __init__(self, *, code):
        super().__init__("refused")
        self.code = code


class Prefixing(Exception):
    def __init__(self, message):
        super().__init__(f"prefix: {message}")


class Falsy(Exception):
    def __len__(self):
        return 0


ERRORS = {
    "builtin": (lambda: KeyError("key", 2), []),
    "two arguments": (lambda: TwoArguments("a.txt", 3), ["path", "line"]),
    "keyword only": (lambda: KeywordOnly(code=7), ["code"]),
    "rewrites its message": (lambda: Prefixing("once"), []),
    "falsy": (lambda: Falsy("empty"), []),
    "os": (lambda: FileNotFoundError(2, "No such file", "a.txt"), ["errno", "filename"]),
    "unicode": (lambda: UnicodeDecodeError("utf-8", b"\xff", 0, 1, "bad"), ["object", "reason"]),
    "json": (lambda: json.JSONDecodeError("bad", "{", 1), ["pos", "doc"]),
    "subprocess": (lambda: subprocess.CalledProcessError(returncode=2, cmd="ls"), ["returncode", "cmd"]),
    "not an Exception": (lambda: GeneratorExit("base"), []),
}


@pytest.mark.parametrize("how", ["submit", "map"])
@pytest.mark.parametrize(("make", "attributes"), ERRORS.values(), ids=ERRORS)
def test_an_exception_keeps_its_type_message_and_attributes(solo, make, attributes, how):
    expected = make()
    with pytest.raises(type(expected)) as caught:
        if how == "submit":
            solo.submit(lambda: throw(make())).result()
        else:
            list(solo.map(lambda _: throw(make()), [0]))
    assert (caught.type, str(caught.value)) == (type(expected), str(expected))
    assert [getattr(caught.value, name) for name in attributes] == [getattr(expected, n) for n in attributes]


def test_the_cause_tells_where_it_happened(solo):
    def outer_step():
        try:
            {}["first problem"]
        except KeyError as error:
            raise ValueError("second problem") from error

    pid, device = solo.submit(lambda: (os.getpid(), current_worker().device.type)).result()
    error = solo.submit(outer_step).exception()
    story = str(error.__cause__)
    for part in ("outer_step", 'raise ValueError("second problem")', "KeyError: 'first problem'", device):
        assert part in story
    assert "outer_step" in "".join(traceback.format_exception(error))
    assert solo.submit(os.getpid).result() == pid


def test_a_local_exception_class_can_be_caught(solo):
    class Local(Exception):
        pass

    with pytest.raises(Local, match="mine"):
        solo.submit(lambda: throw(Local("mine"))).result()


def test_an_exception_that_is_returned_is_a_result(solo):
    assert isinstance(solo.submit(KeyError, "value").result(), KeyError)
    assert [type(item) for item in solo.map(KeyError, "ab", chunksize=2)] == [KeyError, KeyError]


@pytest.mark.parametrize("call", [(42,), (abs, 1, 2)], ids=["not callable", "wrong arguments"])
def test_a_bad_call_fails_its_future(solo, call):
    assert isinstance(solo.submit(*call).exception(), TypeError)
