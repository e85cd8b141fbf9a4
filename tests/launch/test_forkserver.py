"""When pools share a fork server."""

import os


def test_only_a_variable_that_torch_reads_at_import_starts_a_new_fork_server(new_pool, monkeypatch):
    old = new_pool(max_tasks_per_child=1)
    server = old.submit(os.getppid).result()
    monkeypatch.setenv("A_LATE_SETTING", "1")
    assert new_pool().submit(os.getppid).result() == server
    monkeypatch.setenv("TORCH_SHOW_CPP_STACKTRACES", "1")
    assert new_pool().submit(os.getppid).result() != server
    assert old.submit(os.getppid).result() == server
