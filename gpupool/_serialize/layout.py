"""Which bytes must travel for a set of tensors and arrays, and how each lies in them.

Views that overlap share one span and keep their strides, so they still alias on the other side.
Nothing else of a storage travels.
"""

import ctypes
import enum
import itertools
from collections.abc import Container, Iterator, Sequence
from typing import Any

import numpy as np
import torch

from gpupool._errors import GPUPoolError
from gpupool._internals import of_torch
from gpupool._os.memory import Segment
from gpupool._protocol.messages import WRITABLE
from gpupool._protocol.payloads import InFile, InShared, Spec, make
from gpupool._shm import memmap, parallel_copy, shared_ranges
from gpupool._shm.lending import Bytes, View, bytes_at

Array = np.ndarray[Any, Any]
Leaf = torch.Tensor | Array

# Smaller buffers ride in the message.
LARGE = 64 << 10
# A view is packed when it spans this many times its own bytes.
_MOST_WASTE = 4
_MOST_PAIRS_TO_PROVE = 8
DTYPE_NAMES = {value: str(value)[6:] for value in vars(torch).values() if isinstance(value, torch.dtype)}
DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}


WRITE_TO_READ_ONLY = (
    "a tensor from share(...) has been written to, and it is read-only. To update it, share again; "
    "to write to it, use a .clone() or share(..., writable=True); a shared model may need .eval() first"
)

_WRITABLE_IS_LOCAL = (
    "share(..., writable=True) is the memory of one machine, and cannot cross a cluster. Use GPUPoolExecutor for it, "
    "or send read-only data with share(...) and return what changes."
)


class ByReference(enum.Enum):
    """Which data travels as a reference to where it lies, and is not copied."""

    # What `share` made, and read-only memory maps: from the caller.
    ALL = enum.auto()
    # What this process has shared: from a worker, whose result is otherwise a copy.
    OWN = enum.auto()
    # To and from another machine, where neither writable shared memory nor a file is the same.
    READ_ONLY = enum.auto()
    NONE = enum.auto()


def _was_written(tensor: Any) -> bool:
    return not tensor.is_inference() and tensor._version != 0


def holds_only_bytes(array: Any) -> bool:
    return not array.dtype.hasobject and array.dtype.kind in "biufcmMSUV"


class Span:
    """One buffer's worth of source bytes: flat at `address`, or to be gathered from `scattered`."""

    __slots__ = ("address", "nbytes", "on_device", "on_gpu", "owner", "reference", "scattered", "segment")

    def __init__(self, owner: Leaf, address: int, nbytes: int, on_device: bool) -> None:
        self.owner, self.address, self.nbytes, self.on_device = owner, address, nbytes, on_device
        self.on_gpu = nbytes > 0 and isinstance(owner, torch.Tensor) and owner.is_cuda
        self.scattered: Array | None = None
        # If the bytes need not travel: where the other side finds them, and what it must have mapped.
        self.reference: InShared | InFile | None = None
        self.segment: Segment | None = None

    def find_reference(self, leaves: Sequence[Leaf], policy: ByReference) -> None:
        """Set `reference`, if the policy lets these bytes stay where they are. `leaves` are all that lie in them."""
        is_array = isinstance(self.owner, np.ndarray)
        found = shared_ranges.find(self.address, self.nbytes)
        if found is None:
            if is_array and self.nbytes and policy is ByReference.ALL:
                self.reference = memmap.find(self.owner, self.address, self.nbytes)
            return
        segment, offset = found
        was_shared_here = bool(segment.value_ranges)
        if policy in (ByReference.OWN, ByReference.NONE) and not was_shared_here:
            return
        is_writable = segment.sharing == WRITABLE
        if is_writable and policy in (ByReference.READ_ONLY, ByReference.NONE):
            raise GPUPoolError(_WRITABLE_IS_LOCAL)
        if policy is ByReference.NONE:
            return
        if is_writable:
            self.on_device = not is_array
        elif not is_array and any(map(_was_written, leaves)):
            raise GPUPoolError(WRITE_TO_READ_ONLY)
        is_whole = not is_writable and (offset, self.nbytes) in segment.value_ranges
        self.reference = InShared(self.nbytes, self.on_device, segment.id, offset, is_writable, is_whole)
        self.segment = segment

    def gpu_bytes(self) -> torch.Tensor:
        assert isinstance(self.owner, torch.Tensor)
        with of_torch.ignoring_subclasses():
            storage = self.owner.untyped_storage()
        flat = torch.empty(0, dtype=torch.uint8, device=storage.device)
        return flat.set_(storage, self.address - storage.data_ptr(), (self.nbytes,), (1,))

    def read(self) -> bytes:
        if self.on_gpu:
            return self.gpu_bytes().cpu().numpy().tobytes()
        if self.scattered is not None:
            return self.scattered.tobytes()
        return ctypes.string_at(self.address, self.nbytes) if self.nbytes else b""

    def on_host(self) -> Bytes:
        """In place, if they lie flat there."""
        if not self.on_gpu and self.scattered is None:
            return bytes_at(self.address, self.nbytes, self.owner)
        data = np.empty(self.nbytes, np.uint8)
        self.write_to(data.ctypes.data, data)
        return data

    def write_to(self, address: int, owner: object) -> None:
        if self.on_gpu:
            torch.from_numpy(bytes_at(address, self.nbytes, owner)).copy_(self.gpu_bytes())
        elif self.scattered is not None:
            target = bytes_at(address, self.nbytes, owner).view(self.scattered.dtype)
            np.copyto(target.reshape(self.scattered.shape), self.scattered)
        else:
            parallel_copy.copy(address, self.address, self.nbytes, (owner, self.owner))


class _Extent:
    """Where one leaf lies. Strides are in bytes."""

    __slots__ = ("address", "domain", "end", "index", "itemsize", "leaf", "shape", "start", "strides")

    def __init__(self, index: int, leaf: Leaf) -> None:
        self.index, self.leaf, self.shape = index, leaf, tuple(leaf.shape)
        if isinstance(leaf, torch.Tensor):
            self.address, self.itemsize = leaf.data_ptr(), leaf.element_size()
            self.strides = tuple(stride * self.itemsize for stride in leaf.stride())
            # Spans on a GPU are read through one storage, so they cannot cross into another.
            self.domain = leaf.untyped_storage().data_ptr() if leaf.is_cuda else 0
        else:
            self.address, self.itemsize = leaf.__array_interface__["data"][0], leaf.itemsize
            self.strides, self.domain = leaf.strides, -1
        self.start, self.end = self.address, self.address + self.itemsize
        for size, stride in zip(self.shape, self.strides, strict=True):
            if stride < 0:
                self.start += (size - 1) * stride
            else:
                self.end += (size - 1) * stride
        if 0 in self.shape or not self.itemsize:
            self.start = self.end = self.address = 0
        elif not self.address:
            raise ValueError("the tensor's storage has been freed")

    def own_bytes(self) -> int:
        count = self.itemsize
        for size, stride in zip(self.shape, self.strides, strict=True):
            count *= size if stride else 1
        return count

    def as_array(self, dims: Sequence[int]) -> Array:
        """For a tensor on a GPU this is only geometry, and must not be read."""
        view = View(self.address, 0, self.leaf)
        view.__array_interface__.update(
            shape=tuple(self.shape[dim] for dim in dims),
            strides=tuple(self.strides[dim] for dim in dims),
            typestr=f"u{self.itemsize}" if self.itemsize in (1, 2, 4, 8) else f"V{self.itemsize}",
        )
        return np.asarray(view)

    def spec(self, buffer: int, offset: int, strides: Sequence[int]) -> Spec:
        leaf, size = self.leaf, self.itemsize
        if not isinstance(leaf, torch.Tensor):
            return Spec(buffer, offset, self.shape, tuple(strides), leaf.dtype.str)
        steps = tuple(stride // size for stride in strides)
        return Spec(buffer, offset // size, self.shape, steps, DTYPE_NAMES[leaf.dtype], leaf.is_conj(), leaf.is_neg())


def _is_wasteful(group: list[_Extent]) -> bool:
    span = max(extent.end for extent in group) - group[0].start
    return span > LARGE and span > _MOST_WASTE * sum(extent.own_bytes() for extent in group)


def _are_disjoint(group: list[_Extent]) -> bool:
    """Two columns of one matrix interleave, but share nothing."""
    if len(group) > _MOST_PAIRS_TO_PROVE:
        return False
    arrays = [extent.as_array(range(len(extent.shape))) for extent in group]
    return not any(np.may_share_memory(a, b, 10_000) for a, b in itertools.combinations(arrays, 2))  # type: ignore[arg-type]


def _groups(extents: list[_Extent]) -> Iterator[list[_Extent]]:
    """Runs of overlapping extents, each in the order of their starts."""
    extents.sort(key=lambda extent: (extent.domain, extent.start))
    group, end = [extents[0]], extents[0].end
    for extent in extents[1:]:
        aligned = extent.domain < 0 or all(
            (extent.address - other.address) % min(extent.itemsize, other.itemsize) == 0 for other in group[:1]
        )
        if extent.domain == group[0].domain and extent.start < end and aligned:
            group.append(extent)
            end = max(end, extent.end)
        else:
            yield group
            group, end = [extent], extent.end
    yield group


class _Layout:
    """Collects the specs and spans of one value, a group of overlapping leaves at a time."""

    def __init__(self, moving: Container[int], by_reference: ByReference | None) -> None:
        # By the index of the leaf.
        self.specs: dict[int, Spec] = {}
        self.spans: list[Span] = []
        self._moving, self._by_reference = moving, by_reference

    def add(self, group: list[_Extent]) -> None:
        span = self._cover(group)
        if self._by_reference is not None:
            span.find_reference([extent.leaf for extent in group], self._by_reference)
        # The gaps in a reference cost nothing, unless they would be uploaded.
        is_writable = type(span.reference) is InShared and span.reference.is_writable
        free_gaps = is_writable or (span.reference is not None and not span.on_device)
        if free_gaps or not _is_wasteful(group) or not _are_disjoint(group):
            for extent in group:
                self.specs[extent.index] = extent.spec(len(self.spans), extent.address - span.address, extent.strides)
            self.spans.append(span)
        elif len(group) == 1:
            self._add_packed(group[0])
        else:
            for extent in group:
                self.add([extent])

    def _goes_to_device(self, group: list[_Extent]) -> bool:
        return any(
            id(extent.leaf) in self._moving or (isinstance(extent.leaf, torch.Tensor) and extent.leaf.is_cuda)
            for extent in group
        )

    def _cover(self, group: list[_Extent]) -> Span:
        start = group[0].start
        if len(group) > 1 and group[0].domain >= 0:
            # A tensor's offset counts elements, so the span must start on one of the widest.
            widest = max(group, key=lambda extent: extent.itemsize)
            start -= (start - widest.address) % widest.itemsize
        nbytes = max(extent.end for extent in group) - start
        return Span(group[0].leaf, start, nbytes, self._goes_to_device(group))

    def _add_packed(self, extent: _Extent) -> None:
        """Close the gaps, keeping the order of dimensions and any broadcasting."""
        dims = sorted((d for d, s in enumerate(extent.strides) if s), key=lambda d: -abs(extent.strides[d]))
        strides, nbytes = [0] * len(extent.shape), extent.itemsize
        for dim in reversed(dims):
            strides[dim] = nbytes
            nbytes *= extent.shape[dim]
        self.specs[extent.index] = extent.spec(len(self.spans), 0, strides)
        span = Span(extent.leaf, extent.address, nbytes, self._goes_to_device([extent]))
        if isinstance(extent.leaf, torch.Tensor) and span.on_gpu:
            # As raw bytes, so that no dtype lacks the kernel and no lazy conjugate is resolved.
            span.nbytes = extent.end - extent.start
            shape, steps = [extent.shape[d] for d in dims], [extent.strides[d] for d in dims]
            packed = span.gpu_bytes().as_strided([*shape, extent.itemsize], [*steps, 1]).contiguous()
            span = Span(packed, packed.data_ptr(), nbytes, True)
        else:
            span.scattered = extent.as_array(dims)
        self.spans.append(span)


def elements(leaf: Leaf) -> Array:
    """A view of a leaf on the CPU as raw elements. Unlike `.numpy()`, it leaves a tensor resizable."""
    return _Extent(0, leaf).as_array(range(leaf.ndim))


def _lay_out_apart(
    leaves: Sequence[Leaf], moving: Container[int], by_reference: ByReference | None
) -> tuple[tuple[Spec, ...], list[Span]] | None:
    """The usual case, at a third of the cost: dense tensors that do not overlap."""
    specs, spans = list[Spec](), list[Span]()
    for leaf in leaves:
        if not (isinstance(leaf, torch.Tensor) and (address := leaf.data_ptr()) and (nbytes := leaf.nbytes)):
            return None
        if not (leaf.is_contiguous() or leaf.is_contiguous(memory_format=torch.channels_last)):
            return None
        kind = DTYPE_NAMES[leaf.dtype]
        fields = len(spans), 0, tuple(leaf.shape), leaf.stride(), kind, leaf.is_conj(), leaf.is_neg()
        specs.append(make(Spec, fields))
        spans.append(Span(leaf, address, nbytes, leaf.is_cuda or id(leaf) in moving))
    if len(spans) > 1:
        extents = sorted([(span.address, span.nbytes) for span in spans])
        if any(start + size > following for (start, size), (following, _) in itertools.pairwise(extents)):
            return None
    if by_reference is not None and shared_ranges.exist():
        for span in spans:
            span.find_reference([span.owner], by_reference)
    return tuple(specs), spans


def lay_out(
    leaves: Sequence[Leaf], moving: Container[int] = (), by_reference: ByReference | None = ByReference.ALL
) -> tuple[tuple[Spec, ...], list[Span]]:
    """A span goes to the device if any tensor in it is on a GPU, or has its `id` in `moving`."""
    if not leaves:
        return (), []
    with of_torch.ignoring_subclasses():
        if (apart := _lay_out_apart(leaves, moving, by_reference)) is not None:
            return apart
        layout = _Layout(moving, by_reference)
        for group in _groups([_Extent(index, leaf) for index, leaf in enumerate(leaves)]):
            layout.add(group)
    return tuple([layout.specs[index] for index in range(len(leaves))]), layout.spans
