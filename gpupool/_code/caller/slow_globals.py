"""Noticing a captured value that makes every `submit` slow."""

import time
import types
from collections.abc import Callable

from gpupool._code import introspect
from gpupool._code.caller.pickler import PickledCall
from gpupool._serialize.layout import lay_out
from gpupool._warnings import warn

# Takes a value, and what errors call it.
Pickle = Callable[[object, str], PickledCall]

_TOO_MANY_SECONDS = 0.005
# Bytes a second at which a serialized copy is compared or made. The first time is always slower, so it is not timed.
_HOST_RATE = 5e9
_GPU_RATE = 2e9
# Under this size, a slow pickle was something else's fault: an import, or a collection.
_BYTES_WORTH_TIMING = 20_000


def pickle_timed(value: object, what: str, pickle: Pickle = PickledCall) -> tuple[PickledCall, float]:
    """A pickle of the tuple `(value,)`, as a global's own definition holds it, and the seconds that it took."""
    began = time.thread_time()
    pickled = pickle((value,), what)
    return pickled, time.thread_time() - began


class SlowGlobalsCheck:
    """Warns, once for each, of a global or a value in a closure that costs too much to read at every call."""

    def __init__(self) -> None:
        self._warned: set[object] = set()

    def check(self, key: object, what: str, value: object, pickled: PickledCall, seconds_pickling: float) -> None:
        is_large = len(pickled.data) > _BYTES_WORTH_TIMING
        if key in self._warned or not (pickled.leaves or is_large):
            return
        seconds = seconds_pickling if is_large else 0.0
        if seconds > _TOO_MANY_SECONDS:  # a first pickle also studies each class, and any may meet a collection
            seconds = min(seconds, pickle_timed(value, what)[1])
        _, spans = lay_out(pickled.leaves)
        copied = [span for span in spans if span.reference is None]
        if pickled.leaves and not copied:
            return  # it is shared already
        seconds += sum(span.nbytes / (_GPU_RATE if span.on_gpu else _HOST_RATE) for span in copied)
        if seconds > _TOO_MANY_SECONDS:
            self._warned.add(key)
            warn(
                f"{what} costs every submit about {seconds * 1000:.0f} ms, because it is read again at each call. "
                "Hold it once with gpupool.share, load it in the workers with @gpupool.per_worker, or use map."
            )

    def check_closure(self, function: object, seconds: float) -> None:
        """`seconds` is what the whole call took, arguments and all."""
        if (
            seconds < _TOO_MANY_SECONDS
            or not isinstance(function, types.FunctionType)
            or function.__code__ in self._warned
        ):
            return
        self._warned.add(function.__code__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            what = f"the captured value {name!r}"
            value = introspect.cell_contents(cell)
            self.check((function.__code__, name), what, value, *pickle_timed(value, what))
