"""NumPy arrays of numbers in the encoding that has no pickle."""

import numpy as np
import pytest
import torch

from gpupool import share
from gpupool._protocol.payloads import TENSOR, TENSORS, Inline
from gpupool._serialize import decode, encode, small_tensor
from gpupool._shm.arena import Arena

DENSE = [
    np.arange(6, dtype=np.float32).reshape(2, 3),
    np.array(7),
    np.array([True, False]),
    np.array([1 + 2j]),
    np.arange(3, dtype=">i2"),
]


def pack(data, leaves):
    return encode.pack(encode.TensorsValue(data, leaves, on_device=False), Arena(), by_reference=None).payload


def load(payload):
    return decode.load(payload, [decode.own_copy(buffer.data) for buffer in payload.buffers])


@pytest.mark.parametrize("array", [*DENSE, np.empty((0, 2)), np.arange(6).reshape(2, 3).T[::-1]], ids=repr)
def test_an_array_comes_back_equal_and_writable(array):
    payload = pack(TENSOR, [array])
    assert payload.encoding == TENSORS and small_tensor.only_buffer(payload) is None
    np.testing.assert_array_equal(load(payload), array, strict=True)
    assert load(payload).flags.writeable


def test_arrays_stand_beside_tensors_and_plain_values():
    array, text, tensor = load(pack((TENSOR, "text", TENSOR), [np.arange(2), torch.arange(3)]))
    assert (type(array), type(tensor)) == (np.ndarray, torch.Tensor)
    assert (array.tolist(), text, tensor.tolist()) == ([0, 1], "text", [0, 1, 2])


@pytest.mark.parametrize("writable", [False, True])
@pytest.mark.parametrize("value", [np.arange(3), torch.arange(3)], ids=["array", "tensor"])
def test_with_no_policy_for_references_shared_data_is_copied(value, writable):
    payload = pack(TENSOR, [share(value, writable=writable)])
    assert [type(buffer) for buffer in payload.buffers] == [Inline]
    assert load(payload).tolist() == [0, 1, 2]
