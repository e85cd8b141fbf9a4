"""The caller's state that each call carries."""

import os
import pickle
import sys
from typing import Any

from gpupool._code import torch_modes
from gpupool._code.caller import reloads
from gpupool._pool import worker_output

_last: tuple[tuple[Any, ...], bytes] = ((), b"")


def capture() -> bytes:
    """The fields of a `CallerContext`, pickled. It is the same object for as long as nothing changes."""
    global _last
    reloads.watch.refresh()
    try:
        folder = os.getcwd()
    except OSError:
        folder = "/"
    fields, data = _last
    if fields != (now := (sys.path, folder, torch_modes.read(), reloads.watch.generations, worker_output.log_levels())):
        fields = (list(sys.path), *now[1:])
        data = pickle.dumps(fields)
        _last = fields, data
    return data
