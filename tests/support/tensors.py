"""Making and comparing tensors of any dtype, including those that torch cannot compute with."""

import torch

_QUANTIZED = {torch.qint8, torch.qint32, torch.quint8, torch.quint4x2, torch.quint2x4}
DTYPES = sorted({v for v in vars(torch).values() if isinstance(v, torch.dtype)} - _QUANTIZED, key=str)
_INTEGERS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def noise(count, dtype, seed=0):
    """`count` elements of random bits."""
    generator = torch.Generator().manual_seed(seed)
    size = ((count + 1) * dtype.itemsize,)
    raw = torch.randint(2 if dtype is torch.bool else 256, size, dtype=torch.uint8, generator=generator)
    return raw.view(dtype)[:count]


def bits(tensor):
    tensor = tensor.detach().resolve_conj().resolve_neg()
    tensor = torch.view_as_real(tensor) if tensor.is_complex() else tensor
    return tensor.view(_INTEGERS[tensor.itemsize])


def layout(tensor):
    """The strides that mean something."""
    pairs = zip(tensor.shape, tensor.stride(), strict=True)
    return [stride for size, stride in pairs if size > 1 and tensor.numel()]


def assert_identical(got, expected):
    assert type(got) is type(expected)
    assert (got.dtype, got.shape, got.device) == (expected.dtype, expected.shape, expected.device)
    assert torch.equal(bits(got), bits(expected))
