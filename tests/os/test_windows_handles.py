"""Waiting on handles, the pipes under a channel, and exit codes."""

import contextlib
import ctypes
import os
import threading

import pytest

from tests.support.forms import WINDOWS
from tests.support.gates import PATIENCE
from tests.support.skips import windows_only

if WINDOWS:
    from gpupool._launch.windows import exit_status_of
    from gpupool._os import win32
    from gpupool._os.ipc import READ, Connection, Selector, pair, windows

pytestmark = [windows_only, pytest.mark.also_windows, pytest.mark.smoke]


@pytest.fixture
def streams():
    """Makes both ends of a pipe."""
    with contextlib.ExitStack() as stack:

        def make():
            near, far = pair()
            with contextlib.closing(far):
                far = Connection.adopt(win32.duplicate_into(far.value, win32.THIS_PROCESS), os.getpid())
            return [stack.enter_context(contextlib.closing(end)) for end in (near, far)]

        yield make


@pytest.fixture
def once_asleep(monkeypatch):
    """Has another thread act when the next wait is about to sleep."""

    def arrange(action):
        def first(handles, milliseconds):
            if milliseconds:
                monkeypatch.setattr(win32, "_first", real)
                threading.Timer(0, action).start()
            return real(handles, milliseconds)

        monkeypatch.setattr(win32, "_first", first)

    real = win32._first
    return arrange


def read(stream, count):
    buffer, data = memoryview(bytearray(1 << 20)), bytearray()
    while len(data) < count:
        assert stream.wait(PATIENCE / 10)
        if (size := stream.receive_into(buffer, wait=False)) == 0:
            break
        data += buffer[: size or 0]
    return data


@pytest.mark.parametrize("count", [1, 64, 65, 200])
def test_a_wait_finds_every_handle_that_is_set(count):
    events = [win32.Handle.event() for _ in range(count)]
    handles = [event.value for event in events]
    assert win32.wait(handles, 0) == win32.wait(handles, 0.01) == []
    chosen = [index for index in (0, 62, 63, 64, 127, 128, 199) if index < count]
    for index in chosen:
        win32.kernel.SetEvent(handles[index])
    assert win32.wait(handles, None) == chosen


@pytest.mark.parametrize("index", [0, 62, 63, 64, 199])
def test_any_of_many_handles_ends_a_sleep(once_asleep, index):
    events = [win32.Handle.event() for _ in range(200)]
    once_asleep(lambda: win32.kernel.SetEvent(events[index].value))
    assert win32.wait([event.value for event in events], None) == [index]


def test_a_selector_hears_each_of_a_hundred_streams(streams, once_asleep):
    pairs, selector = [streams() for _ in range(100)], Selector()
    for number, (near, _) in enumerate(pairs):
        selector.watch(near, number)
    for number, (near, far) in enumerate(pairs):
        once_asleep(lambda far=far: far.send(b"x", wait=False))
        assert selector.select(None) == [(number, READ)]
        assert near.receive_into(memoryview(bytearray(2)), wait=False) == 1


def test_what_was_written_before_a_close_is_read_after_it(streams):
    near, far = streams()
    far.send(data := os.urandom(500_000), wait=True)
    far.close()
    assert read(near, len(data) + 1) == data
    with pytest.raises(BrokenPipeError):
        near.send(b"x", wait=True)


def test_a_write_outlasts_the_thread_that_began_it(streams):
    (near, far), data = streams(), os.urandom(4 << 20)
    thread = threading.Thread(target=near.send, args=(data,))
    thread.start()
    thread.join(0.5)
    assert read(far, len(data)) == data
    thread.join()


@pytest.mark.parametrize("call_is_made", [False, True])
def test_ctrl_c_around_a_call_that_fails_leaves_nothing_to_wait_for(streams, monkeypatch, call_is_made):
    def interrupted(*arguments):
        if call_is_made:
            win32.kernel.ResetEvent(near._writing.done.value)
            ctypes.set_last_error(232)
        raise KeyboardInterrupt

    near, _ = streams()
    monkeypatch.setattr(windows.kernel, "WriteFile", interrupted)
    with pytest.raises(KeyboardInterrupt):
        near.send(b"x")
    could_close = near._writing.done.is_set()
    win32.kernel.SetEvent(near._writing.done.value)
    assert could_close
    with pytest.raises(BrokenPipeError):
        near.send(b"a message after a lost one")


@pytest.mark.parametrize(
    ("code", "words"),
    [
        (37, "exited with code 37"),
        (3, "abort()"),
        (0xC0000005, "access violation (0xC0000005)"),
        (0xC00000FD, "stack overflow"),
        (0xC0000135, "missing DLL"),
        (0xC0001234, "exited with code 0xC0001234"),
    ],
)
def test_an_exit_code_is_put_into_words(code, words):
    exit_status = exit_status_of(code)
    assert exit_status.exitcode == code and words in exit_status.description
