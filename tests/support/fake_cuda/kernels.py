"""For tasks on the fake GPU. Torch's own operations need none of this: they are queued on the current stream."""

import contextlib
import functools

import torch

from tests.support.fake_cuda.queues import Fault

# The variable in which a pool describes its GPU to its workers.
SETTINGS = "FAKE_CUDA"
FAULT = "an illegal memory access was encountered"
# This process's `Tensors`, if it has the fake.
_tensors = None


def use(tensors):
    global _tensors
    _tensors = tensors


def fault(stream=None):
    """Queue a kernel that ruins the context: nothing runs after it, and every later call fails."""

    def faulty():
        raise Fault(FAULT)

    _tensors.launch("a fault", faulty, (), [], stream and stream.queue)


def hang(gate):
    """Queue a kernel that arrives at `gate` when its turn comes, and ends when that is open."""
    _tensors.launch("an arrival", gate.arrive, (), [])
    _tensors.launch("a hang", int, (), [], may_start=(gate.folder / "open").exists)


@functools.cache
def _stream(name):
    return torch.cuda.Stream()


def side_stream(name="side", after_current=False):
    """A context in which the stream of that name is current. Without the fake, it does nothing."""
    if _tensors is None:
        return contextlib.nullcontext()
    if after_current:
        _stream(name).wait_stream(torch.cuda.current_stream())
    return torch.cuda.stream(_stream(name))


def switch_stream(name):
    """Make the stream of that name the current one, or if it is already, the default. It does not wait for the last."""
    if _tensors is not None:
        is_current = torch.cuda.current_stream() == _stream(name)
        torch.cuda.set_stream(torch.cuda.default_stream() if is_current else _stream(name))


def reseed(seed):
    """So that tests can share a pool, and each have its own order."""
    _tensors.queues.reseed(seed)
