import ctypes
import itertools
import types

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupool._os import machine
from gpupool._os.memory import PAGE
from gpupool._shm import arena as arenas
from gpupool._shm.arena import IDLE_SECONDS, Arena

MB = 1 << 20


@pytest.fixture(scope="module", autouse=True)
def plenty_of_memory():
    """These tests touch hardly any of what they allocate."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(machine, "free_memory", lambda: 1 << 40)
        yield


@settings(max_examples=50)
@given(st.lists(st.tuples(st.integers(1, 3 * PAGE) | st.integers(MB, 20 * MB), st.none() | st.integers(0, 99))))
def test_live_blocks_never_overlap(steps):
    arena, live = Arena(), []
    for nbytes, victim in steps:
        live.append((arena.allocate(nbytes), nbytes))
        assert all(block.offset % PAGE == 0 and block.offset + size <= block.segment.size for block, size in live)
        ranges = sorted((block.address, block.address + size) for block, size in live)
        assert all(end <= start for (_, end), (start, _) in itertools.pairwise(ranges))
        if victim is not None:
            del live[victim % len(live)]


@settings(max_examples=25)
@given(st.permutations(range(6)))
def test_blocks_freed_in_any_order_join_up_and_are_used_again(order):
    arena = Arena()
    blocks = {index: arena.allocate(MB + index) for index in range(6)}
    segment = blocks[0].segment
    for index in order:
        del blocks[index]
    assert arena.allocate(segment.size).id == (segment.id, 0)


def test_segments_stay_few():
    arena = Arena()
    blocks = [arena.allocate(4 * MB) for _ in range(1000)]
    segments = {block.segment for block in blocks}
    assert len(segments) < 50
    assert sum(segment.size for segment in segments) < 1.25 * 4000 * MB


def test_values_that_keep_growing_leave_no_trail_of_segments():
    dropped = []
    arena = Arena(dropped.append)
    used = {arena.allocate(size * MB).segment for size in range(32, 64)}
    assert len(dropped) + 1 == len(used) <= 5


def test_only_a_segment_that_has_long_been_empty_is_given_back(monkeypatch):
    now, dropped = 100.0, []
    monkeypatch.setattr(arenas, "time", types.SimpleNamespace(perf_counter=lambda: now))
    arena = Arena(dropped.append)
    kept, freed = arena.allocate(16 * MB), arena.allocate(16 * MB)
    segments = kept.segment, freed.segment
    for segment in segments:
        ctypes.memset(segment.address, 7, 1)
    del freed
    due = arena.tidy()
    assert (due, dropped) == (now + IDLE_SECONDS, [])
    now = due
    assert (arena.tidy(), dropped) == (None, [segments[1]])
    assert [ctypes.string_at(segment.address, 1) for segment in segments] == [b"\7", b"\0"]


def test_a_spoiled_block_is_neither_reused_nor_wiped():
    arena = Arena()
    block = arena.allocate(MB)
    segment = block.segment
    ctypes.memset(block.address, 7, 1)
    block.mark_not_reusable()
    del block
    assert arena.allocate(MB).segment is not segment
    assert ctypes.string_at(segment.address, 1) == b"\7"


def test_short_of_memory_it_takes_no_more_than_it_needs(monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: 4 * MB)
    assert Arena().allocate(3 * MB).segment.size == 3 * MB
    with pytest.raises(MemoryError):
        Arena().allocate(5 * MB)
