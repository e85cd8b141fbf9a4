"""The memory that queued tasks hold."""

import torch

from gpupool._os import machine

MB = 1 << 20


def test_queued_copies_past_a_quarter_of_memory_get_one_warning(new_pool, gate, notices, monkeypatch):
    monkeypatch.setattr(machine, "total_memory", lambda: 32 * MB)
    pool, item = new_pool(), torch.zeros(MB, dtype=torch.uint8)
    for _ in range(12):
        pool.submit(len, item).result()
    pool.submit(gate.hold)
    gate.wait_for()
    for _ in range(7):
        pool.submit(len, item)
    assert notices("buffersize", "share") == []
    for _ in range(20):
        pool.submit(len, item)
    assert len(notices("buffersize", "share")) == 1
