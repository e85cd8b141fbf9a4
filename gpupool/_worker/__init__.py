"""The worker's core: one loop, which claims each task, runs it and reports its outcome."""
