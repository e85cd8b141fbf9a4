"""However work is cut between threads, each byte is copied once."""

import threading

from hypothesis import given, settings
from hypothesis import strategies as st

from gpupool._shm import parallel_copy


@settings(max_examples=60)
@given(st.lists(st.integers(1, 9 << 20), min_size=1, max_size=12), st.booleans())
def test_the_pieces_cover_each_work_exactly(sizes, waits):
    pieces = [[] for _ in sizes]
    works = [(lambda *piece, own=own: own.append(piece), size) for own, size in zip(pieces, sizes, strict=True)]
    if waits:
        parallel_copy.finish(works)
    else:
        done = threading.Event()
        job = parallel_copy.start(works, done.set)
        assert job.is_done() or (done.wait(30) and job.is_done())
    for own, size in zip(pieces, sizes, strict=True):
        starts, ends = zip(*sorted((at, at + length) for at, length in own), strict=True)
        assert (*starts, size) == (0, *ends)


def test_with_no_thread_to_be_had_the_work_is_done_at_once(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    monkeypatch.setattr(parallel_copy, "_threads", parallel_copy._ThreadPool())
    monkeypatch.setattr(threading.Thread, "start", refuse)
    lengths = []
    assert parallel_copy.start([(lambda at, length: lengths.append(length), 8 << 20)], lambda: None).is_done()
    assert sum(lengths) == 8 << 20
