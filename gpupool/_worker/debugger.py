"""`breakpoint()` and `pdb.set_trace()` in a worker, which has no keyboard.

`breakpoint()` comes here only by way of pdb, so `PYTHONBREAKPOINT` keeps its meaning.
"""

import functools
import os
import sys
import types
from typing import Any

from gpupool._errors import GPUPoolError
from gpupool._worker.after_import import after_import

_ADVICE = (
    "a task reached a breakpoint at {place}, but a worker has no keyboard for a debugger. "
    "To debug it, call the function in the caller: fn(item) for ex.submit(fn, item), or map(fn, items) for "
    "ex.map(fn, items). There current_worker() is None, and arguments stay on their device. "
    "To run past breakpoint(), set PYTHONBREAKPOINT=0 before the pool is made."
)


def install() -> None:
    # Ray names its own debugger there, which works only in Ray's processes.
    if os.environ.get("PYTHONBREAKPOINT", "").startswith("ray."):
        del os.environ["PYTHONBREAKPOINT"]
    after_import("pdb", lambda pdb: _refuse_to_stop(pdb.Pdb))


def _refuse_to_stop(debugger_class: Any) -> None:
    real = debugger_class.set_trace

    @functools.wraps(real)
    def set_trace(debugger: Any, frame: types.FrameType | None = None, **options: Any) -> None:
        frame = frame or sys._getframe(1)
        if debugger.stdin is sys.stdin:  # a remote debugger brings its own
            raise GPUPoolError(_ADVICE.format(place=f"{frame.f_code.co_filename}:{frame.f_lineno}"))
        real(debugger, frame, **options)

    debugger_class.set_trace = set_trace
