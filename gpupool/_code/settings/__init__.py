"""Libraries' global settings, which a call carries from the caller to the worker.

`table.py` lists the libraries, and a process reads only those that it has imported. No library says when a setting
changes, so `watcher.py` polls: one call, which runs almost no Python, at each `submit` and before each item. Only when
that shows a change does `caller.py` pack the settings again, or `worker.py` put the right ones back.
"""

import enum
from typing import Any

from gpupool._code.settings.watcher import watch


def non_default() -> dict[str, object]:
    """The calling thread's settings that can change a result, where they are not the library's defaults.

    The names and the values, which are plain, are the same in every run.
    """
    found = {}
    for name, value in sorted(watch.snapshot().values.items()):
        switch = watch.switches[name]
        if switch.decides_results and value not in (switch.default, *switch.like_default):
            found[name] = _plain(value)
    return found


def of_thread() -> dict[str, Any]:
    """The settings that libraries keep for each thread, for another thread to `watch.write`."""
    return {name: value for name, value in watch.snapshot().values.items() if watch.switches[name].is_per_thread}


def _plain(value: Any) -> object:
    if isinstance(value, tuple):
        return tuple(map(_plain, value))
    if isinstance(value, enum.Enum):
        return value.name
    return value if value is None or type(value) in (bool, int, float) else str(value)
