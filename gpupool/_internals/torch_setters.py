"""Noticing when the flags of torch's back ends are set, which spares every task from reading some thirty of them.

Python reaches their setters in two ways: by name in `torch._C`, or through a `ContextProp`, which has kept its own.
Both are wrapped. What C++ code sets is noticed only at the next call of any setter.
"""

import functools
import re
from collections.abc import Callable, Iterable
from typing import Any

import torch

from gpupool._internals.switches import Probe, probe

_SETTER = re.compile(
    r"_(cuda_)?set_(sdp_|math_sdp_|cublas_|cudnn_|miopen_|mkldnn_|onednn_|nnpack_|qengine|deterministic_fill_"
    r"|fp32_precision_|float32_matmul_precision|(blas|linalg)_preferred_backend)"
)
_listeners: list[Callable[[], None]] = []


def _wrap(holder: Any, name: str) -> None:
    setter = getattr(holder, name)

    @functools.wraps(setter)
    def set_and_tell(*args: Any, **kwargs: Any) -> Any:
        try:
            return setter(*args, **kwargs)
        finally:
            for listener in _listeners:
                listener()

    setattr(holder, name, set_and_tell)


@functools.cache
def wrap_all() -> None:
    """Call it before taking any of those setters from `torch._C`."""
    for name in filter(_SETTER.match, dir(torch._C)):
        _wrap(torch._C, name)
    _wrap(torch.backends.ContextProp, "__set__")


def after_each_set(probes: Iterable[Probe]) -> Probe:
    """One probe for all of these, which reads them again only once a setter has been called."""
    # It is all in C, so no other thread can set a flag between the reading and the caching.
    read = functools.cache(zip(*probes, strict=False).__next__)
    _listeners.append(read.cache_clear)
    return probe(read)
