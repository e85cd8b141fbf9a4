"""The caller's state that each call carries."""

import os
import pickle
import sys
from typing import Any

from gpupool._common import modes
from gpupool._parent import modules, output

_last: tuple[tuple[Any, ...], bytes] = ((), b"")


def capture() -> bytes:
    """The fields of a `Context`, pickled. It is the same object for as long as nothing changes."""
    global _last
    modules.watch.refresh()
    try:
        folder = os.getcwd()
    except OSError:
        folder = "/"
    fields, data = _last
    if fields != (now := (sys.path, folder, modes.read(), modules.watch.generations, output.log_levels())):
        fields = (list(sys.path), *now[1:])
        data = pickle.dumps(fields)
        _last = fields, data
    return data
