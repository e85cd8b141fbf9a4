"""The public `share`, apart from its work so that importing gpupool does not import torch."""

from typing import TypeVar

_T = TypeVar("_T")


def share(obj: _T, *, writable: bool = False) -> _T:
    """A copy of `obj` whose tensors and arrays are held once, for every worker of every pool on the machine.

    Passing it, or any view of it, sends a handle. By default nobody may write to it.
    With `writable=True` the caller and all workers see each other's writes, and in
    a GPU worker it is a CUDA tensor. It is freed when its last user, in any process, lets go.
    """
    from gpupool._features.share import shared_copy

    return shared_copy.share(obj, writable)
