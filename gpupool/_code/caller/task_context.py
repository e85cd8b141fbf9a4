"""The task context, which each call carries: the caller's `sys.path`, folder, settings, reloads and logging."""

import logging
import os
import pickle
import sys
from typing import Any

from gpupool._code.caller import reloads
from gpupool._code.settings import caller as settings
from gpupool._code.settings.watcher import watch
from gpupool._internals import of_python

# A level that nobody else asks about, so it stays in the root logger's cache until that is emptied.
_PROBE_LEVEL = -0x6770
_levels: dict[str, int] = {}
# What the last context was made from, and its pickle. One tuple, so that no thread sees half of a change.
_last: tuple[tuple[Any, ...], bytes] = ((), b"")


def _log_levels() -> dict[str, int]:
    """The level of each logger that has one."""
    global _levels
    # Any `setLevel` empties the root's cache, and looking at every logger would cost more than a small task.
    levels = _levels
    if not (levels and of_python.is_level_cached(_PROBE_LEVEL)):
        _levels = {}  # until they have all been read, which Ctrl-C may prevent
        logging.root.isEnabledFor(_PROBE_LEVEL)
        loggers = [logging.root, *list(logging.root.manager.loggerDict.values())]
        levels = {one.name: one.level for one in loggers if isinstance(one, logging.Logger)}
        levels = _levels = {name: level for name, level in levels.items() if level or name == "root"}
    return levels


def capture() -> bytes:
    """The fields of a `CallerContext`, pickled. It is the same object for as long as nothing changes."""
    global _last
    reloads.watch.refresh()
    try:
        folder = os.getcwd()
    except OSError:
        folder = ""
    snapshot = watch.snapshot()
    generations = reloads.watch.generations
    levels = _log_levels()
    handlers = logging.root.handlers
    last_fields, pickled = _last
    if (sys.path, folder, snapshot, generations, levels, handlers) != last_fields:
        path, handlers = list(sys.path), list(handlers)  # these two are changed in place
        log_files = [getattr(handler, "baseFilename", "") for handler in handlers]
        pickled = pickle.dumps((path, folder, settings.pack(snapshot.values), generations, levels, log_files))
        _last = (path, folder, snapshot, generations, levels, handlers), pickled
    return pickled
