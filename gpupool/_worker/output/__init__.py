"""All that a task writes, warns, logs and displays, on its way to the caller or to a log.

`capture` takes over the process, and undoes what each task has done to it. It leads to the rest: `lines` stands in for
the standard streams, `bars` for tqdm's drawing and `displays` for IPython's. They all write through `sender`.
`labels` has that put a task's name before its lines, or write them to its log, which `log_files` makes.
"""
