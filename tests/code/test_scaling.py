"""Eight times the globals or the tensors take about eight times the steps."""

import sys

import pytest
import torch

from gpupool._errors import PACKAGE
from gpupool._os.memory import Segment
from gpupool._shm.arena import Arena
from gpupool._shm.shared_ranges import SharedMapping, find


def lines_run_by(work):
    count = 0

    def trace(frame, event, _):
        nonlocal count
        count += 1
        return trace if frame.f_code.co_filename.startswith(PACKAGE) else None

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        work()
    finally:
        sys.settrace(before)
    return count


def assert_linear(prepare):
    prepare(2)()  # whatever is done only once
    few, many = (lines_run_by(prepare(count)) for count in (50, 400))
    assert 3 * few < many < 10 * few


@pytest.mark.parametrize("body", ["len([{}])", "len(eval('[{}]'))"])
@pytest.mark.parametrize("value", ["[1]", "[COMMON]", "torch.ones(2)"])
def test_in_globals(on_cpu, cell, body, value):
    def prepare(count):
        names = [f"g{count}_{number}" for number in range(count)]
        cell("import torch; COMMON = []\n" + "".join(f"{name} = {value}\n" for name in names))
        cell(f"def task(): return {body.format(', '.join(names))}")
        return lambda: assert_equal(on_cpu.submit(cell.task).result(), count)

    assert_linear(prepare)


def assert_equal(found, expected):
    assert found == expected


@pytest.mark.parametrize(
    "make",
    [lambda count: list(torch.ones(count, 4)), lambda count: [torch.empty(1 << 14) for _ in range(count)]],
    ids=["views", "large"],
)
def test_in_arguments(on_cpu, make):
    def prepare(count):
        tensors = make(count)
        return lambda: assert_equal(on_cpu.submit(len, tensors).result(), count)

    assert_linear(prepare)


def test_in_blocks_that_are_kept_between_holes():
    def prepare(count):
        arena = Arena()
        kept = [arena.allocate(4096) for _ in range(2 * count)][::2]
        return lambda: kept.extend([arena.allocate(8192) for _ in range(count)])

    assert_linear(prepare)


def test_in_shared_ranges():
    segment = Segment.create(4096)

    def map_and_find(count):
        for mapping in [SharedMapping(segment) for _ in range(count)]:
            assert find(mapping.address + 8, 8) == (segment, 8)

    assert_linear(lambda count: lambda: map_and_find(count))
