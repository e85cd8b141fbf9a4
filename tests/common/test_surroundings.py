"""What a real pool makes of the machine's memory and the caller's environment."""

import os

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


def test_only_a_variable_that_torch_reads_at_import_starts_a_new_fork_server(new_pool, monkeypatch):
    old = new_pool(max_tasks_per_child=1)
    server = old.submit(os.getppid).result()
    monkeypatch.setenv("A_LATE_SETTING", "1")
    assert new_pool().submit(os.getppid).result() == server
    monkeypatch.setenv("TORCH_SHOW_CPP_STACKTRACES", "1")
    assert new_pool().submit(os.getppid).result() != server
    assert old.submit(os.getppid).result() == server
