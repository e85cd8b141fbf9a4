"""The task context, which each call carries: the caller's `sys.path`, folder, torch modes, reloads and log levels."""

import logging
import os
import pickle
import sys
from typing import Any

from gpupool._code import torch_modes
from gpupool._code.caller import reloads
from gpupool._internals import of_python

# A level that nobody else asks about, so it stays in the root logger's cache until that is emptied.
_PROBE_LEVEL = -0x6770
_levels: dict[str, int] = {}
# The last context's fields, and their pickle. One tuple, so that no thread sees half of a change.
_last: tuple[tuple[Any, ...], bytes] = ((), b"")


def _log_levels() -> dict[str, int]:
    """The level of each logger that has one."""
    global _levels
    # Any `setLevel` empties the root's cache, and looking at every logger would cost more than a small task.
    if not of_python.is_level_cached(_PROBE_LEVEL):
        logging.root.isEnabledFor(_PROBE_LEVEL)
        loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
        _levels = {one.name: one.level for one in loggers if isinstance(one, logging.Logger)}
        _levels = {name: level for name, level in _levels.items() if level or name == "root"}
    return _levels


def capture() -> bytes:
    """The fields of a `CallerContext`, pickled. It is the same object for as long as nothing changes."""
    global _last
    reloads.watch.refresh()
    try:
        folder = os.getcwd()
    except OSError:
        folder = "/"
    fields = sys.path, folder, torch_modes.read(), reloads.watch.generations, _log_levels()
    last_fields, pickled = _last
    if fields != last_fields:
        path, *others = fields
        copied = list(path), *others  # `sys.path` alone is changed in place
        pickled = pickle.dumps(copied)
        _last = copied, pickled
    return pickled
