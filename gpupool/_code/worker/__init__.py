"""In a worker: installing the definitions and the context that a task needs before it runs."""
