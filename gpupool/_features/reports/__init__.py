"""`report`: a task's running commentary, which its future's `reports` yields.

report --> the worker's file of reports --> the supervisor --> the future's `ReportLog` --> each reader unpickles it
"""

from collections.abc import Callable
from typing import Any

# Set in a worker, by `worker.install`.
send: Callable[[dict[str, Any]], None] | None = None


def report(**values: Any) -> None:
    """In a task: pass these values to whoever reads its future's `reports()`, as a dict.

    They are copied now, and tensors arrive on the CPU. It never waits for the caller. Outside a worker, and in a task
    that has no future, it does nothing. A value that cannot be pickled raises `TransferError`.
    """
    if send is not None:
        send(values)
