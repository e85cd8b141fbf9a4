"""The part of `torch.cuda` that gpupool and the tests' tasks use."""

import contextlib

import torch

from tests.support.fake_cuda.tensors import CUDA, as_runtime_error, on_the_host


def install(driver, tensors):
    """For the life of this process."""
    queues, memory = tensors.queues, tensors.memory

    class Event:
        def __init__(self, enable_timing=False):
            self.works = []

        @as_runtime_error()
        def record(self, stream=None):
            self.works = [queues.add("an event", stream.queue if stream else tensors.stream)]

        @as_runtime_error()
        def wait(self, stream=None):
            queues.add("a wait", stream.queue if stream else tensors.stream, after=self.works)

        @as_runtime_error()
        def query(self):
            return queues.query(self.works)

        @as_runtime_error()
        def synchronize(self):
            queues.wait(self.works)

        def elapsed_time(self, end):
            if not (self.works[0].ended_at and end.works[0].ended_at):
                raise RuntimeError("Both events must be completed before calculating elapsed time.")
            return 1000 * (end.works[0].ended_at - self.works[0].ended_at)

    class Stream:
        """Like torch's own, a new one does not wait for the default stream."""

        def __init__(self, *, queue=None):
            self.queue = queue or driver.new_stream()
            self.cuda_stream = self.queue.handle

        def __eq__(self, other):
            return self.queue is other.queue

        def record_event(self, event=None):
            event = event or Event()
            event.record(self)
            return event

        def wait_event(self, event):
            event.wait(self)

        def wait_stream(self, other):
            self.wait_event(other.record_event())

        @as_runtime_error()
        def query(self):
            return queues.query(queues.all_before(self.queue))

        def synchronize(self):
            tensors.wait(self.queue)

    def set_stream(stream):
        tensors.stream = stream.queue

    @contextlib.contextmanager
    def on_stream(stream):
        before, tensors.stream = tensors.stream, stream.queue
        try:
            yield
        finally:
            tensors.stream = before

    def free_and_total(device=None):
        return memory.total - memory.figures()["reserved_bytes"]["all"]["current"], memory.total

    vars(torch.cuda).update(
        Event=Event,
        Stream=Stream,
        ExternalStream=lambda handle: Stream(queue=queues.streams[handle]),
        current_stream=lambda device=None: Stream(queue=tensors.stream),
        default_stream=lambda device=None: Stream(queue=queues.default),
        set_stream=set_stream,
        stream=on_stream,
        set_device=lambda device: None,
        synchronize=as_runtime_error()(lambda device=None: queues.wait(queues.everything())),
        empty_cache=as_runtime_error()(memory.empty_cache),
        memory_stats_as_nested_dict=lambda device=None: memory.figures(),
        host_memory_stats_as_nested_dict=lambda: {"allocated_bytes": {"current": memory.pinned_by_torch}},
        mem_get_info=free_and_total,
    )
    _install_storages(tensors)
    torch.Tensor.as_subclass = on_the_host()(torch.Tensor.as_subclass)  # torch 2.5 cannot do that under a mode


def _install_storages(tensors):
    """No mode sees a storage being made, or asked for its device."""
    base = torch._C.StorageBase

    def new(kind, *args, **kwargs):
        if torch.device(kwargs.get("device") or "cpu").type != "cuda":
            return base.__new__(kind, *args, **kwargs)
        return tensors.storage(*args) if any(args) else base.__new__(kind)

    def device(storage):
        real = base.device.__get__(storage)
        return CUDA if real.type == "cpu" and tensors.memory.is_on_gpu(storage.data_ptr()) else real

    def resizable(storage):
        block = tensors.memory.blocks.find(storage.data_ptr())
        return base.resizable(storage) or (block is not None and block.owner == storage._cdata)

    torch.UntypedStorage.resizable = resizable
    torch.UntypedStorage.__new__ = staticmethod(new)
    torch.UntypedStorage.device = property(device)
