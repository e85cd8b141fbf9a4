"""Showing what a task has displayed, in the cell that its prints go to."""

import json

from gpupool import _ipython
from gpupool._pool.reporting import task_bars, worker_output
from gpupool._protocol.messages import Displayed


def show(message: Displayed) -> None:
    arguments = json.loads(message.text)
    with worker_output.bars_hidden():
        if message.clears:
            _ipython.clear_output(**arguments)
        else:
            _ipython.publish(**arguments)
    if message.clears:
        task_bars.on_cell_cleared()
