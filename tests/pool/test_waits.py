"""Every wait ends: under Ctrl-C, in finalizers and signal handlers, and where threads read one iterator."""

import concurrent.futures
import queue
import threading
from pathlib import Path

import pytest
import torch

from gpupool._os import interruptible
from tests.pool.intruders import cut_in
from tests.support.checks import assert_passes, checks_in
from tests.support.gates import PATIENCE, eventually

INTRUDED = Path(__file__).parent / "programs" / "intruded.py"
REFUSAL = "cannot wait for the pool here"


@pytest.fixture
def threads():
    executor = concurrent.futures.ThreadPoolExecutor(4)
    yield executor
    executor.shutdown(wait=False)


@pytest.mark.parametrize("name", checks_in(INTRUDED))
def test_an_intruder_at_any_place(name):
    assert_passes(INTRUDED, name)


def call_batched(pool):
    with pool.batched(torch.neg) as negate:
        return negate(torch.tensor(-1))


WAITS = {
    "result": lambda pool: pool.submit(abs, -1).result(),
    "wait": lambda pool: len(concurrent.futures.wait([pool.submit(int)]).done),
    "map": lambda pool: next(pool.map(abs, [-1])),
    "stream": lambda pool: next(pool.stream(range, 1, 3)),
    "run_all": lambda pool: pool.run_all(abs, -1)[0],
    "map_batches": lambda pool: next(pool.map_batches(torch.neg, torch.tensor([-1]), cpu_workers=1)),
    "batched": call_batched,
}


def outcome_of_finalizer(action, run_on_thread):
    """What `action` returns or raises in a `__del__`, on the thread where `run_on_thread` calls its argument."""
    outcomes = queue.SimpleQueue()

    class Finalized:
        def __del__(self):
            try:
                outcomes.put(action())
            except Exception as error:
                outcomes.put(f"{type(error).__name__}: {error}")

    run_on_thread([Finalized()].clear)
    return outcomes.get(timeout=PATIENCE)


@pytest.mark.also_windows
@pytest.mark.parametrize("wait", WAITS)
def test_a_finalizer_may_wait_on_the_callbacks_thread_and_raises_on_the_supervisors(on_cpu, wait):
    supervisor = on_cpu._pool.supervisor
    assert REFUSAL in outcome_of_finalizer(lambda: WAITS[wait](on_cpu), supervisor.mailbox.post)
    assert outcome_of_finalizer(lambda: WAITS[wait](on_cpu), supervisor.callbacks.put) == 1


def test_a_finalizer_on_the_supervisors_thread_may_submit_close_and_shut_down(new_pool):
    pool = new_pool()
    stream = pool.stream(range, 9)
    next(stream)

    def tidy_up():
        future = pool.submit(abs, -1)
        stream.close()
        pool.shutdown()
        return future

    assert outcome_of_finalizer(tidy_up, pool._pool.supervisor.mailbox.post).result(PATIENCE) == 1


def test_a_handler_that_has_stopped_the_holder_of_a_lock_raises_where_it_would_wait(on_cpu, gate, monkeypatch):
    monkeypatch.setattr(interruptible, "_SECONDS_UNTIL_SUSPECT", 0.01)
    held, other = on_cpu.submit(gate.hold), on_cpu.submit(int)
    with pytest.raises(RuntimeError, match=r"middle of its own running\(\)"):
        cut_in(other.running, 1, held.result)


def test_a_batched_calls_callback_that_waits_for_another_raises(on_cpu, gate):
    outcomes = queue.SimpleQueue()

    def callback(_):
        with pytest.raises(RuntimeError, match=REFUSAL):
            negate.submit(torch.tensor(2)).result()
        outcomes.put("raised")

    with on_cpu.batched(lambda batch: gate.hold(-batch)) as negate:
        negate.submit(torch.tensor(1)).add_done_callback(callback)
        gate.open()
        assert outcomes.get(timeout=PATIENCE) == "raised"


def count_after(gate, count, error=None):
    yield from range(gate.hold(count))
    if error is not None:
        raise error


def start_readers(threads, stream, read):
    readers = [threads.submit(read, stream) for _ in range(4)]
    eventually(lambda: len(stream._producer.reports._readers) == 4, "every reader to wait")
    return readers


@pytest.mark.also_windows
@pytest.mark.parametrize("error", [None, ValueError("at the end")])
def test_threads_that_drain_one_stream_share_its_items_and_all_end(on_cpu, gate, threads, error):
    items = []
    readers = start_readers(threads, on_cpu.stream(count_after, gate, 50, error, buffersize=1), items.extend)
    gate.open()
    errors = {type(reader.exception(PATIENCE)) for reader in readers}
    assert sorted(items) == list(range(50))
    assert type(error) in errors and errors <= {type(error), type(None)}


def test_closing_a_stream_ends_the_threads_that_wait_for_it(on_cpu, gate, threads):
    stream = on_cpu.stream(count_after, gate, 50)
    readers = start_readers(threads, stream, list)
    closing = threading.Thread(target=stream.close)
    closing.start()
    assert [reader.result(PATIENCE) for reader in readers] == [[]] * 4
    gate.open()
    closing.join()


@pytest.mark.parametrize("method", ["map", "map_batches"])
def test_a_second_thread_that_reads_a_map_is_refused_and_the_first_loses_nothing(on_cpu, gate, threads, method):
    options = {"cpu_workers": 1} if method == "map_batches" else {}
    results = getattr(on_cpu, method)(gate.hold, torch.arange(5), **options)
    first = threads.submit(list, results)
    eventually(lambda: results.gi_running, "the first to wait")
    with pytest.raises(ValueError, match="already executing"):
        next(results)
    gate.open()
    assert first.result(PATIENCE) == list(range(5))
