"""Torch's modes: the switches that a call carries from the caller to the worker."""

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

Modes = tuple[Any, ...]
_C: Any = torch._C


class _Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _bound(read: Callable[..., Any], write: Callable[..., object], *key: str) -> _Switch:
    return _Switch(functools.partial(read, *key), functools.partial(write, *key))


def _older(read: Callable[[], Any], write: Callable[[Any], object]) -> _Switch:
    """An older precision switch refuses to be read once the finer ones contradict it."""

    @functools.wraps(read)
    def tolerant_read() -> Any:
        try:
            return read()
        except RuntimeError:
            return None

    return _Switch(tolerant_read, lambda value: value is None or write(value))


_FINER_PRECISIONS = [
    ("generic", "all"),
    *[("cuda", operation) for operation in ("all", "matmul", "conv", "rnn")],
    ("mkldnn", "matmul"),
] * hasattr(_C, "_get_fp32_precision_getter")

# In the order of writing: an older precision switch also moves the finer ones.
_SWITCHES = [
    _Switch(torch.is_inference_mode_enabled, lambda value: None),  # the worker enters it as a context
    _Switch(torch.is_grad_enabled, _C._set_grad_enabled),
    _Switch(torch.get_default_dtype, torch.set_default_dtype),
    *[_bound(torch.is_autocast_enabled, torch.set_autocast_enabled, kind) for kind in ("cuda", "cpu")],
    *[_bound(torch.get_autocast_dtype, torch.set_autocast_dtype, kind) for kind in ("cuda", "cpu")],
    _Switch(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    _Switch(
        _C._get_deterministic_algorithms,
        lambda on: _C._set_deterministic_algorithms(on, warn_only=_C._get_deterministic_algorithms_warn_only()),
    ),
    _Switch(
        _C._get_deterministic_algorithms_warn_only,
        lambda on: _C._set_deterministic_algorithms(_C._get_deterministic_algorithms(), warn_only=on),
    ),
    _Switch(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    _Switch(_C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
    _Switch(_C._get_cudnn_benchmark, _C._set_cudnn_benchmark),
    _older(_C._get_float32_matmul_precision, _C._set_float32_matmul_precision),
    _older(_C._get_cudnn_allow_tf32, _C._set_cudnn_allow_tf32),
    *[_bound(_C._get_fp32_precision_getter, _C._set_fp32_precision_setter, *key) for key in _FINER_PRECISIONS],
]
_QUICK_READERS = [getattr(switch.read, "__wrapped__", switch.read) for switch in _SWITCHES]
_call = getattr(operator, "call", lambda function: function())
INFERENCE = 0


def read() -> Modes:
    try:
        return tuple(map(_call, _QUICK_READERS))
    except RuntimeError:
        return tuple([switch.read() for switch in _SWITCHES])


def write(modes: Modes) -> None:
    if read() != modes:
        for switch, value in zip(_SWITCHES, modes, strict=True):
            if switch.read() != value:
                switch.write(value)


def overlay(base: Modes, before: Modes, after: Modes) -> Modes:
    """`base`, with each switch that moved between `before` and `after` as it is in `after`."""
    return tuple(kept if old == new else new for kept, old, new in zip(base, before, after, strict=True))
