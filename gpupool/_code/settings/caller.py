"""Packing the caller's settings for its workers."""

import os
from typing import Any

import cloudpickle

from gpupool._code.settings.watcher import watch
from gpupool._errors import summarise
from gpupool._warnings import warn_without_raising

_warned_of: set[str] = set()


def pack(values: dict[str, Any]) -> dict[str, bytes]:
    """Those that may not be a worker's defaults. Each has its own pickle, since loading one may import its library."""
    packed = {}
    switches = watch.switches
    for name, value in values.items():
        switch = switches[name]
        if value != switch.default or (switch.variable and switch.variable in os.environ):
            try:
                packed[name] = cloudpickle.dumps(value)
            except Exception as error:
                _warn_once(name, error)
    return packed


def _warn_once(name: str, error: Exception) -> None:
    if name not in _warned_of:
        _warned_of.add(name)
        warn_without_raising(
            f"the setting {name} cannot be pickled ({summarise(error)}), so tasks do not have it. "
            "Set it in the pool's initializer."
        )
