"""The user's thread allocates and frees shared memory, and Ctrl-C, a signal handler or a finalizer may cut in."""

import ctypes
import itertools
import sys
import threading

import pytest
import torch

from gpupool import share
from gpupool._errors import PACKAGE
from gpupool._os.memory import Segment
from gpupool._protocol.messages import WRITABLE
from gpupool._shm import parallel_copy, shared_ranges
from gpupool._shm.arena import Arena
from tests.support.gates import PATIENCE

MB = 1 << 20


def cutting_in(work, intruder):
    """Run `work` again and again, with `intruder` called at the next of the places where Python handles signals."""
    for place in itertools.count():
        places = itertools.count()

        def profile(frame, event, _, place=place, places=places):
            is_ours = frame.f_code.co_filename.startswith(PACKAGE)
            if is_ours and event in ("call", "c_return") and next(places) == place:
                intruder()

        try:
            sys.setprofile(profile)
            work()
        except KeyboardInterrupt:
            pass
        finally:
            sys.setprofile(None)
        if next(places) <= place:
            assert place > 10
            return
        yield


def ctrl_c():
    raise KeyboardInterrupt


def on_another_thread(function):
    thread = threading.Thread(target=function, daemon=True)
    thread.start()
    thread.join(PATIENCE)
    assert not thread.is_alive()


def assert_apart(blocks):
    addresses = sorted(block.address for block in blocks)
    assert all(start + MB <= next_start for start, next_start in itertools.pairwise(addresses))


def test_ctrl_c_anywhere_in_the_arena_loses_no_memory_and_lends_none_twice():
    arena = Arena()
    kept = [arena.allocate(MB) for _ in range(4)][::2]

    def work():
        arena.allocate(MB)
        arena.allocate(MB)
        arena.tidy()

    for _ in cutting_in(work, ctrl_c):
        rest = []
        on_another_thread(lambda rest=rest: rest.extend(arena.allocate(MB) for _ in range(14)))
        assert_apart(kept + rest)
        assert [block.segment for block in rest] == [kept[0].segment] * 14
        rest.clear()


@pytest.mark.parametrize("waits_for_thread", [False, True])
def test_a_handler_anywhere_in_the_arena_gets_a_block_of_its_own(waits_for_thread, monkeypatch):
    monkeypatch.setattr(Arena._change, "__kwdefaults__", {"patience": 0.001})
    arena, blocks = Arena(), []

    def work():
        arena.allocate(MB)
        blocks.append(arena.allocate(MB))

    def allocate():
        arena.tidy()
        blocks.append(arena.allocate(MB))

    for _ in cutting_in(work, (lambda: on_another_thread(allocate)) if waits_for_thread else allocate):
        assert len(blocks) == 2
        assert_apart([*blocks, arena.allocate(MB), arena.allocate(MB)])
        blocks.clear()


@pytest.mark.parametrize("is_ctrl_c", [False, True])
def test_copies_and_shared_ranges_survive_an_intruder_anywhere(is_ctrl_c):
    source = Segment.create(2 * MB)
    ctypes.memset(source.address, 7, 2 * MB)

    targets = []

    def prepare():
        targets[:] = Segment.create(2 * MB), Segment.create(2 * MB)

    def work():
        target = targets.pop()
        target.sharing = WRITABLE
        parallel_copy.copy(target.address, source.address, 2 * MB, (target, source))
        assert ctypes.string_at(target.address, 2 * MB) == b"\7" * 2 * MB
        mapping = shared_ranges.SharedMapping(target)
        assert shared_ranges.find(mapping.address + 2 * MB - 8, 8) == (target, 2 * MB - 8)

    done = []
    prepare()
    for _ in cutting_in(work, ctrl_c if is_ctrl_c else lambda: on_another_thread(lambda: done.append(work()))):
        assert is_ctrl_c or done.pop() is None
        prepare()
        work()
        prepare()


def test_no_python_runs_when_results_and_functions_die(new_pool):
    """A Ctrl-C that arrived there would be lost."""
    with new_pool() as pool:
        functions = [lambda: torch.ones(MB)]
        doomed = [pool.submit(functions[0]).result(), pool.submit(lambda: share(torch.ones(MB))).result()]
        after_shutdown = [pool.submit(functions[0]).result()]
        doomed += Arena().allocate(MB), share(torch.ones(MB)), functions.pop()
        assert python_calls_in(doomed.clear) == []
    assert python_calls_in(after_shutdown.clear) == []


def python_calls_in(function):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    function()
    sys.setprofile(None)
    return calls
