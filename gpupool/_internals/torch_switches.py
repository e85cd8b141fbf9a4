"""How to read and write each of torch's modes. The public ways cost several times as much, for every task.

They have run on torch 2.5, 2.9, 2.11 and 2.13.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

_C: Any = torch._C


class Switch(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], object]


def _bound(read: Callable[..., Any], write: Callable[..., object], *key: str) -> Switch:
    return Switch(functools.partial(read, *key), functools.partial(write, *key))


def _older(read: Callable[[], Any], write: Callable[[Any], object]) -> Switch:
    """An older precision switch refuses to be read once the finer ones contradict it."""

    @functools.wraps(read)
    def tolerant_read() -> Any:
        try:
            return read()
        except RuntimeError:
            return None

    return Switch(tolerant_read, lambda value: value is None or write(value))


_FINER_PRECISIONS = [
    ("generic", "all"),
    *[("cuda", operation) for operation in ("all", "matmul", "conv", "rnn")],
    ("mkldnn", "matmul"),
] * hasattr(_C, "_get_fp32_precision_getter")

# In the order of writing: an older precision switch also moves the finer ones.
SWITCHES = [
    Switch(torch.is_inference_mode_enabled, lambda value: None),  # the worker enters it as a context
    Switch(torch.is_grad_enabled, _C._set_grad_enabled),
    Switch(torch.get_default_dtype, torch.set_default_dtype),
    *[_bound(torch.is_autocast_enabled, torch.set_autocast_enabled, kind) for kind in ("cuda", "cpu")],
    *[_bound(torch.get_autocast_dtype, torch.set_autocast_dtype, kind) for kind in ("cuda", "cpu")],
    Switch(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled),
    Switch(
        _C._get_deterministic_algorithms,
        lambda on: _C._set_deterministic_algorithms(on, warn_only=_C._get_deterministic_algorithms_warn_only()),
    ),
    Switch(
        _C._get_deterministic_algorithms_warn_only,
        lambda on: _C._set_deterministic_algorithms(_C._get_deterministic_algorithms(), warn_only=on),
    ),
    Switch(torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    Switch(_C._get_cudnn_deterministic, _C._set_cudnn_deterministic),
    Switch(_C._get_cudnn_benchmark, _C._set_cudnn_benchmark),
    _older(_C._get_float32_matmul_precision, _C._set_float32_matmul_precision),
    _older(_C._get_cudnn_allow_tf32, _C._set_cudnn_allow_tf32),
    *[_bound(_C._get_fp32_precision_getter, _C._set_fp32_precision_setter, *key) for key in _FINER_PRECISIONS],
]
