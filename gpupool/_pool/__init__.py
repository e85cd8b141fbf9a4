"""The caller's core: one supervisor thread, which sends tasks to workers and reads their results."""
