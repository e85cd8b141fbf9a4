"""Tensors on "cuda": to torch's C++ they are on the CPU, and their addresses say otherwise.

One mode answers Python's questions about their device. Another queues each operation on the current stream.
"""

import contextlib
import functools

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from tests.support.fake_cuda.memory import storage_at
from tests.support.fake_cuda.queues import Access, Fault

CUDA, CPU = torch.device("cuda", 0), torch.device("cpu")
Tensor, aten = torch.Tensor, torch.ops.aten

_ANSWERS = {Tensor.is_cuda.__get__: True, Tensor.is_cpu.__get__: False, Tensor.device.__get__: CUDA}
_ANSWERS[Tensor.get_device] = 0
_READ_ON_THE_HOST = Tensor.tolist, Tensor.__repr__
# The host needs their results at once, or they use the host's generator.
_WAITING_TAGS = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape, torch.Tag.nondeterministic_seeded}


@contextlib.contextmanager
def on_the_host():
    """Torch as it is without the fake."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


@contextlib.contextmanager
def as_runtime_error():
    try:
        yield
    except Fault as fault:
        raise RuntimeError(f"CUDA error: {fault}") from None


def _tensors_in(value):
    return [leaf for leaf in tree_leaves(value) if isinstance(leaf, Tensor)]


def _access(tensor, writes):
    last = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    start = tensor.data_ptr()
    return Access(start, start + (last + 1) * tensor.element_size() * bool(tensor.numel()), writes)


def _over(storage, like, offset=0):
    return torch.empty(0, dtype=like.dtype, device=CPU).set_(storage, offset, like.shape, like.stride())


class Tensors:
    """What the two modes share."""

    def __init__(self, queues, memory):
        self.queues, self.memory = queues, memory
        self.stream = queues.default
        # During a call that names a device: whether it is the GPU.
        self.is_for_gpu = None

    def is_on_gpu(self, tensor):
        with on_the_host():
            if not (tensor.is_cpu and tensor.layout is torch.strided and torch._C._has_storage(tensor)):
                return False
            return self.memory.is_on_gpu(tensor.untyped_storage().data_ptr())

    def is_pinned(self, tensor):
        return bool(self.memory.pinned.find(tensor.data_ptr()))

    def storage(self, nbytes):
        with on_the_host():
            return self.memory.allocate(nbytes, self.stream)

    def empty_like(self, tensor):
        nbytes = tensor.untyped_storage().nbytes()
        return _over(self.storage(nbytes), tensor, tensor.storage_offset()) if nbytes else tensor

    def launch(self, name, function, arguments, written, stream=None, **options):
        """Queue `function(*arguments)`. Like a kernel it keeps no memory alive, and has pageable values as they are."""
        accesses = []

        def pointer(tensor):
            if not (self.is_on_gpu(tensor) or self.is_pinned(tensor)):
                return tensor if any(tensor is one for one in written) else tensor.clone()
            accesses.append(_access(tensor, writes=any(tensor is one for one in written)))
            storage = tensor.untyped_storage()
            alias = _over(storage_at(storage.data_ptr(), storage.nbytes()), tensor, tensor.storage_offset())
            torch._C._set_conj(alias, tensor.is_conj())
            torch._C._set_neg(alias, tensor.is_neg())
            return alias

        with on_the_host(), as_runtime_error():
            run = functools.partial(_run_kernel, function, tree_map_only(Tensor, pointer, arguments))
            self.queues.add(name, stream or self.stream, run, accesses, **options)

    def wait(self, stream=None):
        with as_runtime_error():
            self.queues.wait(self.queues.all_before(stream or self.stream))

    def copy(self, target, source, non_blocking=False):
        if not (self.is_on_gpu(target) or self.is_on_gpu(source)):
            return target.copy_(source)
        self.launch("torch's copy", Tensor.copy_, (target, source), [target])
        crosses = self.is_on_gpu(target) != self.is_on_gpu(source)
        if crosses and not (non_blocking and (self.is_on_gpu(target) or self.is_pinned(target))):
            self.wait()
        return target


def _run_kernel(function, arguments):
    with on_the_host(), torch.inference_mode(), torch._C._DisableAutocast():
        function(*arguments)


class Devices(TorchFunctionMode):
    """Takes "cuda" out of each call before torch sees it, and puts it into the answers."""

    def __init__(self, tensors):
        super().__init__()
        self._tensors = tensors

    def __torch_function__(self, function, types, args=(), kwargs=None):
        tensors, kwargs = self._tensors, dict(kwargs or {})
        if function in _ANSWERS and tensors.is_on_gpu(args[0]):
            return _ANSWERS[function]
        if function in _READ_ON_THE_HOST:
            return function(self._to(args[0], CPU), *args[1:], **kwargs)
        if function in (Tensor.numpy, Tensor.__array__) and tensors.is_on_gpu(args[0]):
            raise TypeError("can't convert cuda:0 device type tensor to numpy")
        if function is Tensor.is_pinned:
            return tensors.is_pinned(args[0])
        if function in (Tensor.cpu, Tensor.cuda):
            return self._to(args[0], CPU if function is Tensor.cpu else CUDA, None, kwargs.get("non_blocking", False))
        if function is Tensor.to:
            return self._parse_to(*args, **kwargs)
        if function is Tensor.pin_memory:
            return self._pinned(args[0])
        if kwargs.pop("pin_memory", False):
            return self._pinned(function(*args, **kwargs))
        if kwargs.get("device") is None or function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        device = CUDA if isinstance(kwargs["device"], int) else torch.device(kwargs["device"])
        if device.type == "cuda":
            kwargs["device"] = CPU
        if function in (torch.tensor, torch.as_tensor, torch.asarray):
            if "__cuda_array_interface__" in getattr(args[0], "__dict__", ()):
                return self._mapped(args[0])
            return self._to(function(*args, **kwargs), device)
        with self._making_for(device):
            return function(*args, **kwargs)

    @contextlib.contextmanager
    def _making_for(self, device):
        self._tensors.is_for_gpu = device.type == "cuda"
        try:
            yield
        finally:
            self._tensors.is_for_gpu = None

    def _parse_to(self, tensor, *args, copy=False, **kwargs):
        if args and isinstance(args[0], Tensor):
            args = CUDA if self._tensors.is_on_gpu(args[0]) else args[0].device, args[0].dtype, *args[1:]
        elif args and isinstance(args[0], int):
            args = CUDA, *args[1:]
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        if device is None:
            return tensor.to(*args, copy=copy, **kwargs)
        return self._to(tensor, device, dtype, non_blocking, copy, memory_format=memory_format or torch.preserve_format)

    def _to(self, tensor, device, dtype=None, non_blocking=False, copy=False, **options):
        crosses = self._tensors.is_on_gpu(tensor) != (device.type == "cuda")
        with self._making_for(device):
            return tensor.to(CPU if device.type == "cuda" else device, dtype, non_blocking, copy or crosses, **options)

    def _pinned(self, tensor):
        with on_the_host():
            like = torch.empty_like(tensor, device=CPU)
            return _over(self._tensors.memory.allocate_pinned(like.nbytes), like).copy_(tensor)

    def _mapped(self, view):
        (address, _), (nbytes,) = [view.__cuda_array_interface__[key] for key in ("data", "shape")]
        with on_the_host():
            return torch.empty(0, dtype=torch.uint8).set_(self._tensors.memory.map(address, nbytes, view))


class Operations(TorchDispatchMode):
    """Queues each operation that involves the GPU, and returns tensors that it has yet to fill."""

    def __init__(self, tensors):
        super().__init__()
        self._tensors = tensors

    @classmethod
    def _should_skip_dynamo(cls):
        """Or each worker would spend seconds importing it."""
        return False

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        with on_the_host():
            return self._dispatch(operation, args, kwargs or {})

    def _dispatch(self, operation, args, kwargs):
        tensors = self._tensors
        uses_gpu = any(map(tensors.is_on_gpu, _tensors_in((args, kwargs))))
        is_for_gpu = uses_gpu if tensors.is_for_gpu is None else tensors.is_for_gpu
        if not (uses_gpu or is_for_gpu) or operation.is_view or torch.Tag.inplace_view in operation.tags:
            return operation(*args, **kwargs)
        if operation.overloadpacket in (aten.set_, aten._unsafe_view):
            return operation(*args, **kwargs)
        if operation is aten.copy_.default:
            return tensors.copy(*args, **kwargs)
        if operation is aten._to_copy.default:
            non_blocking = kwargs.pop("non_blocking", False)
            target = torch.empty_like(args[0], **kwargs)
            return tensors.copy(tensors.empty_like(target) if is_for_gpu else target, args[0], non_blocking)
        if "empty" in operation.name():
            return tensors.empty_like(operation(*args, **kwargs)) if is_for_gpu else operation(*args, **kwargs)
        return self._compute(operation, args, kwargs, is_for_gpu)

    def _compute(self, operation, args, kwargs, is_for_gpu):
        tensors = self._tensors
        parameters = operation._schema.arguments
        given = dict(zip([parameter.name for parameter in parameters], args, strict=False)) | kwargs
        changed = [given.get(one.name) for one in parameters if one.alias_info and one.alias_info.is_write]
        written = _tensors_in(changed)
        returns = operation._schema.returns
        has_mask = operation is aten.index.Tensor and any(one.dtype is torch.bool for one in _tensors_in(args[1]))
        must_wait = has_mask if operation is aten.index.Tensor else bool(_WAITING_TAGS & {*operation.tags})

        if written and all(one.alias_info for one in returns):
            tensors.launch(str(operation), lambda args, kwargs: operation(*args, **kwargs), (args, kwargs), written)
            if must_wait:
                tensors.wait()
            return None if not returns else changed[0] if len(returns) == 1 else tuple(changed)

        if is_for_gpu and not (must_wait or written) and _tensors_in(shapes := self._shapes(operation, args, kwargs)):
            return self._queue(operation, args, kwargs, shapes)

        tensors.launch(str(operation), lambda *_: None, (args, kwargs), written)
        tensors.wait()
        results = operation(*args, **kwargs)
        if not is_for_gpu:
            return results
        return tree_map_only(Tensor, lambda result: tensors.copy(tensors.empty_like(result), result), results)

    def _shapes(self, operation, args, kwargs):
        """The results of a run on zeros, or None if those will not do."""
        args, kwargs = tree_map_only(Tensor, self._blank, (args, kwargs))
        with contextlib.suppress(RuntimeError, IndexError):
            return operation(*args, **kwargs)

    def _blank(self, tensor):
        if not self._tensors.is_on_gpu(tensor):
            return tensor
        start, end, _ = _access(tensor, writes=False)
        return _over(torch.zeros(end - start, dtype=torch.uint8, device=CPU).untyped_storage(), tensor)

    def _queue(self, operation, args, kwargs, shapes):
        def kernel(args, kwargs, results):
            for target, value in zip(_tensors_in(results), _tensors_in(operation(*args, **kwargs)), strict=True):
                target.copy_(value)

        results = tree_map_only(Tensor, self._tensors.empty_like, shapes)
        self._tensors.launch(str(operation), kernel, (args, kwargs, results), _tensors_in(results))
        return results
