"""Maps that end badly, or never: an error in the input or the reader, an endless input, and the program's exit."""

import contextlib
import itertools
import warnings
from concurrent.futures import Future

import pytest

from gpupool._os import machine
from tests.support.checks import stored_results
from tests.support.scripts import run_script


def failing_after(count):
    yield from range(count)
    raise OSError("the disk is gone")


def read_until_the_error(results):
    read = []
    with pytest.raises(OSError, match="the disk is gone"):
        read.extend(results)
    return read


@pytest.mark.parametrize("chunksize", [1, 4, 5, 20])
@pytest.mark.parametrize("buffersize", [1, 8, 16])
def test_a_lazy_maps_input_error_comes_after_all_that_it_gave(pool, buffersize, chunksize):
    options = {"buffersize": buffersize, "chunksize": chunksize, "return_exceptions": True}
    assert read_until_the_error(pool.map(str, failing_after(10), **options)) == list("0123456789")
    unordered = read_until_the_error(pool.map_unordered(str, failing_after(10), **options))
    assert sorted(unordered) == list(enumerate("0123456789"))


def test_an_input_that_gives_nothing_raises_at_the_call(pool):
    with pytest.raises(OSError, match="the disk is gone"):
        pool.map(str, failing_after(0), buffersize=4)


def test_a_checkpoint_keeps_all_that_came_before_the_input_error(pool, tmp_path):
    for _ in range(2):
        results = pool.map(str, failing_after(10), buffersize=8, chunksize=3, checkpoint=tmp_path / "file")
        assert read_until_the_error(results) == list("0123456789")
        assert stored_results(tmp_path / "file") == 10


@pytest.mark.parametrize(("kind", "buffersize", "count"), [(list, None, 49), (iter, None, 49), (iter, 4, 4)])
def test_a_readers_error_is_shown_before_the_pool_waits(new_pool, gate, kind, buffersize, count):
    shown = []
    with warnings.catch_warnings(), pytest.raises(KeyError), new_pool() as executor:
        warnings.simplefilter("always")
        warnings.showwarning = lambda message, *_: (shown.append(str(message)), gate.open())
        results = executor.map(lambda n: n and gate.hold(), kind(range(50)), buffersize=buffersize)
        for _ in results:
            raise KeyError("a typo")
    [text] = shown
    assert "KeyError: 'a typo'" in text and f" {count} unfinished tasks" in text and "Ctrl-C" in text
    assert not gate.was_given_up_on()


def test_maps_that_are_closed_finished_or_another_pools_get_no_warning(new_pool, solo, gate, notices):
    other = solo.map(gate.hold, range(3))
    with pytest.raises(KeyError), new_pool() as executor:
        finished = executor.map(abs, range(3))
        closed = executor.map(abs, range(10**6))
        with contextlib.closing(closed):
            raise KeyError(next(closed))
    gate.open()
    assert notices() == [] and list(finished) == list(other) == [0, 1, 2]


@pytest.mark.parametrize("workers_keep_up", [False, True])
def test_an_endless_input_is_warned_of_before_it_fills_memory(new_pool, gate, monkeypatch, workers_keep_up):
    monkeypatch.setattr(machine, "total_memory", lambda: 1_000_000)
    executor = new_pool()

    def numbers():
        for number in range(1_000_000 // 440):
            if workers_keep_up and not number % 50:
                executor.submit(int).result()
            yield number

    with warnings.catch_warnings(), pytest.raises(RuntimeWarning, match="buffersize"):
        warnings.simplefilter("error")
        executor.map(abs if workers_keep_up else gate.hold, numbers())


def test_small_submissions_count_as_what_they_cost(new_pool, gate, notices, monkeypatch):
    monkeypatch.setattr(machine, "total_memory", lambda: 1_000_000)
    executor = new_pool()
    executor.map(gate.hold, dict.fromkeys(itertools.islice(itertools.count(), 1_000_000 // 440)))
    assert len(notices("queued", "buffersize")) == 1


def test_half_read_iterators_in_globals_are_quiet_at_exit(tmp_path):
    source = """
        import itertools, torch
        from gpupool import GPUPoolExecutor

        def numbers():
            yield from itertools.count()

        ex = GPUPoolExecutor(1, devices="cpu")
        # The globals of a module that was imported earlier are freed after gpupool's own.
        held = torch.held = [
            ex.map(abs, range(100)),
            ex.map(abs, itertools.count(), buffersize=4, progress=True),
            ex.map_unordered(abs, range(100), checkpoint="map"),
            ex.stream(numbers),
            ex.map_batches(lambda batch: batch, itertools.count()),
        ]
        first = ex.map_batches(lambda batch: batch, itertools.count(), progress=True, checkpoint="batches")
        second = ex.map(abs, itertools.count(), buffersize=4, progress=True, checkpoint="lazy")
        for results in [*held, first, second]:
            next(results)
    """
    lines = run_script(tmp_path, source).stderr.splitlines()
    assert [line for line in lines if line.strip() and "failed=0" not in line] == []


@pytest.mark.parametrize("comes_late", [False, True])
def test_a_done_callback_reads_a_checkpointed_map_of_another_thread(solo, gate, tmp_path, comes_late):
    read = Future()
    trigger = solo.submit(gate.hold)
    results = solo.map(abs, range(-5, 0), checkpoint=tmp_path / "done", timeout=20)

    def read_all(_):
        if comes_late:
            solo.submit(int).result()  # so some writes are already queued behind this callback
        try:
            read.set_result(list(results))
        except Exception as error:
            read.set_exception(error)

    trigger.add_done_callback(read_all)
    gate.open()
    assert read.result() == [5, 4, 3, 2, 1]
