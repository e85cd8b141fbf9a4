"""A shortcut for a payload that is one small, dense NumPy array of numbers. It gives what the general code would give.

That is the commonest request of `batched`, and it needs none of torch.
"""

from typing import Any

import numpy as np

from gpupool._protocol.payloads import TENSOR, TENSORS, Inline, Payload, Spec, make
from gpupool._serialize.layout import Array


def pack(array: Array) -> Payload:
    """`array` is in C order, and is neither empty nor `LARGE`. It is copied even if it is shared."""
    data = array.tobytes()
    spec = make(Spec, (0, 0, array.shape, array.strides, array.dtype.str, False, False))
    return make(Payload, (TENSORS, TENSOR, (spec,), (make(Inline, (len(data), False, data)),)))


def load(spec: Spec, buffer: Inline) -> Any:
    """The array of a payload that has this one spec and this one buffer."""
    return np.ndarray(spec.shape, spec.dtype, bytearray(buffer.data), spec.offset, spec.strides)
