"""The functions of `libcuda` that gpupool calls, with no more order than NVIDIA's manual promises."""

import collections
import ctypes
import functools
import itertools
import sys

from gpupool._device.nvidia.driver import _SIGNATURES
from tests.support.fake_cuda.queues import Access, Fault, Stream

_INVALID_VALUE, _OUT_OF_MEMORY, _INVALID_HANDLE, _NOT_READY = 1, 2, 400, 600
_ALREADY_REGISTERED, _NOT_REGISTERED, _FAULTED = 712, 713, 719
_TEXTS = {_INVALID_VALUE: "invalid argument", _OUT_OF_MEMORY: "out of memory", _INVALID_HANDLE: "invalid handle"}
_STREAM_NON_BLOCKING = 1
_EVENT_DISABLE_TIMING = 2


class Event:
    """The work that it was last recorded after. A wait keeps that, whatever is recorded later."""

    def __init__(self, is_timed):
        self.is_timed = is_timed
        self.works = []


def _named(what):
    """With the function that called the driver, for the report of a race."""
    frame = sys._getframe()
    while frame.f_globals is globals():
        frame = frame.f_back
    return f"{what} in {frame.f_code.co_name}"


class Library:
    """The driver as `ctypes` shows it: every call returns a code, and a fault's code for ever after."""

    def __init__(self, driver, without):
        for name in dir(driver):
            if name.startswith("cu") and name not in without:
                setattr(self, name, functools.partial(_call, driver, name))
        self.cuGetErrorString = driver.cuGetErrorString
        self.calls = driver.calls


def _call(driver, name, *arguments):
    if name not in _SIGNATURES and any(isinstance(one, int) and one >> 31 for one in arguments):
        raise TypeError(f"{name} has no signature, so ctypes would cut its handles to 32 bits")
    driver.calls[name] += 1
    try:
        driver.queues.check()
        return getattr(driver, name)(*arguments) or 0
    except Fault:
        return _FAULTED
    except KeyError:
        return _INVALID_HANDLE


class Driver:
    def __init__(self, queues, memory, can_pin):
        self.queues = queues
        self._memory = memory
        self._can_pin = can_pin
        self._handles = itertools.count(1 << 40, 16)
        self._context = next(self._handles)
        self._streams = queues.streams
        self._events = {}
        self.calls = collections.Counter()

    def cuGetErrorString(self, code, text):
        text._obj.value = (self.queues.fault if code == _FAULTED else _TEXTS.get(code, f"error {code}")).encode()
        return 0

    # The context.

    def cuCtxGetCurrent(self, handle):
        handle._obj.value = self._context

    def cuCtxSetCurrent(self, context):
        return 0 if context == self._context else _INVALID_HANDLE

    def cuCtxSynchronize(self):
        self.queues.wait(self.queues.everything())

    def cuCtxRecordEvent(self, context, event):
        self._events[event].works = self.queues.everything()
        return self.cuCtxSetCurrent(context)

    def cuCtxWaitEvent(self, context, event):
        self.queues.order_all_after(self._events[event].works)
        return self.cuCtxSetCurrent(context)

    # Streams.

    def new_stream(self, is_blocking=False):
        stream = Stream(next(self._handles), is_blocking)
        with self.queues.lock:
            self._streams[stream.handle] = stream
        return stream

    def cuStreamCreate(self, handle, flags):
        handle._obj.value = self.new_stream(is_blocking=not flags & _STREAM_NON_BLOCKING).handle

    def cuStreamSynchronize(self, stream):
        self.queues.wait(self.queues.all_before(self._streams[stream]))

    def cuStreamWriteValue32_v2(self, stream, address, value, flags):
        if not (self._memory.pinned.find(address, 4) or self._memory.is_on_gpu(address, 4)):
            return _INVALID_VALUE
        queue = self._streams[stream].queue

        def write():
            ctypes.c_uint32.from_address(address).value = value
            self.queues.see([queue[0]])  # whoever reads the value knows that all before it has ended

        self.queues.add(_named("a value's write"), self._streams[stream], write, [Access(address, address + 4, True)])

    # Events.

    def cuEventCreate(self, handle, flags):
        handle._obj.value = next(self._handles)
        self._events[handle._obj.value] = Event(is_timed=not flags & _EVENT_DISABLE_TIMING)

    def cuEventRecord(self, event, stream):
        self._events[event].works = [self.queues.add("an event", self._streams[stream])]

    def cuEventSynchronize(self, event):
        self.queues.wait(self._events[event].works)

    def cuEventElapsedTime(self, milliseconds, start, end):
        events = self._events[start], self._events[end]
        if not all(event.is_timed and event.works for event in events):
            return _INVALID_HANDLE
        if not all(work.ended_at for event in events for work in event.works):
            return _NOT_READY
        began, ended = [max(work.ended_at for work in event.works) for event in events]
        milliseconds._obj.value = 1000 * (ended - began)

    # Copies.

    def _copy(self, what, target, source, nbytes, stream):
        """A source of `bytes` has been staged."""
        accesses = [Access(target, target + nbytes, writes=True)]
        if not isinstance(source, bytes):
            accesses.append(Access(source, source + nbytes, writes=False))
        run = functools.partial(ctypes.memmove, target, source, nbytes)
        return self.queues.add(_named(what), self._streams[stream], run, accesses)

    def cuMemcpyHtoDAsync_v2(self, target, source, nbytes, stream):
        if not self._memory.is_on_gpu(target, nbytes):
            return _INVALID_VALUE
        if isinstance(source, bytes) or not self._memory.pinned.find(source, nbytes):
            source = ctypes.string_at(source, nbytes)
        self._copy("an upload", target, source, nbytes, stream)

    def cuMemcpyDtoDAsync_v2(self, target, source, nbytes, stream):
        if not (self._memory.is_on_gpu(target, nbytes) and self._memory.is_on_gpu(source, nbytes)):
            return _INVALID_VALUE
        self._copy("a copy on the GPU", target, source, nbytes, stream)

    def cuMemcpyDtoHAsync_v2(self, target, source, nbytes, stream):
        if not self._memory.is_on_gpu(source, nbytes):
            return _INVALID_VALUE
        work = self._copy("a download", target, source, nbytes, stream)
        if not self._memory.pinned.find(target, nbytes):
            self.queues.wait([work])

    def cuMemcpyBatchAsync_v2(self, targets, sources, sizes, count, attributes, starts, attribute_count, stream):
        if not stream:
            return _INVALID_VALUE
        columns = [(ctypes.c_size_t * count).from_address(address) for address in (targets, sources, sizes)]
        for target, source, nbytes in zip(*columns, strict=True):
            copy = self.cuMemcpyHtoDAsync_v2 if self._memory.is_on_gpu(target, nbytes) else self.cuMemcpyDtoHAsync_v2
            if code := copy(target, source, nbytes, stream):
                return code

    def cuMemcpyDtoH_v2(self, target, source, nbytes):
        return self.cuMemcpyDtoHAsync_v2(target, source, nbytes, 0) or self.cuStreamSynchronize(0)

    # The host's memory.

    def cuMemHostRegister_v2(self, address, nbytes, flags):
        if not self._can_pin:
            return _OUT_OF_MEMORY
        if self._memory.pinned.find(address):
            return _ALREADY_REGISTERED
        self._memory.pinned.add(address, nbytes)

    def cuMemHostUnregister(self, address):
        if not self._memory.pinned.find(address):
            return _NOT_REGISTERED
        with self.queues.lock:
            for work in self.queues.unseen_using([Access(address, self._memory.pinned.remove(address), writes=True)]):
                self.queues.on_race(f"memory was unpinned before {work.name} had ended")

    def cuMemHostGetDevicePointer_v2(self, pointer, address, flags):
        if not self._memory.pinned.find(address):
            return _INVALID_VALUE
        pointer._obj.value = address
