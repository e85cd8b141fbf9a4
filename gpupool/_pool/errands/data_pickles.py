"""Telling a pickle of mere data, which the supervisor may load itself, from one that may run the user's code."""

import functools
import io
import pickle
import sys
from typing import Any

from gpupool._serialize import decode

# A longer one takes more time to look through than to hand to another thread.
_LONGEST = 2048
# By module: the functions and classes that only build a value.
_HARMLESS = {
    decode.__name__: {"tensor", "array"},
    "builtins": {"complex", "range", "slice"},
    "collections": {"OrderedDict"},
    "numpy": {"dtype"},
    "numpy.core.multiarray": {"scalar"},
    "numpy._core.multiarray": {"scalar"},
    "pathlib": {"PosixPath", "WindowsPath"},
    "pathlib._local": {"PosixPath", "WindowsPath"},
    "torch": {"Size"},
}


class _StandIn:
    """Takes the place of any of those, and of the value that it builds."""

    def __init__(self, *args: object) -> None:
        pass

    __setstate__ = __setitem__ = __init__


class _Probe(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if name in _HARMLESS.get(module, ()) or _is_own_record(module, name):
            return _StandIn
        raise pickle.UnpicklingError(name)


def _is_own_record(module: str, name: str) -> bool:
    """Whether it is one of gpupool's named tuples, in which features report."""
    found = getattr(sys.modules.get(module), name, None) if module.startswith("gpupool.") else None
    return isinstance(found, type) and found.__bases__ == (tuple,)


def is_only_data(data: bytes) -> bool:
    """Whether loading it makes only containers, numbers, strings, paths, tensors and arrays."""
    return len(data) <= _LONGEST and (pickle.STACK_GLOBAL not in data or _names_only_harmless(data))


@functools.lru_cache(maxsize=16)  # arrays' bytes are not in it, so one pickle often comes again
def _names_only_harmless(data: bytes) -> bool:
    try:
        _Probe(io.BytesIO(data)).load()
    except Exception:
        return False
    return True
