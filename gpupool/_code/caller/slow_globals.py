"""Noticing a captured value that makes every `submit` slow."""

import time
import types

from gpupool._code import introspect
from gpupool._code.caller.pickler import PickledCall
from gpupool._serialize.layout import lay_out
from gpupool._warnings import warn

_TOO_SLOW = 0.005
# Bytes a second at which a snapshot is compared or copied. The first time is always slower, so it is not timed.
_HOST_RATE, _GPU_RATE = 5e9, 2e9
# Under this size, a slow pickle was something else's fault: an import, or a collection.
_WORTH_TIMING = 20_000


def timed_draft(value: object, what: str) -> tuple[PickledCall, float]:
    began = time.thread_time()
    draft = PickledCall((value,), what)
    return draft, time.thread_time() - began


class Costs:
    def __init__(self) -> None:
        self._warned: set[object] = set()

    def check(self, key: object, what: str, draft: PickledCall, pickling: float) -> None:
        if key in self._warned or not (draft.leaves or len(draft.data) > _WORTH_TIMING):
            return
        seconds = pickling if len(draft.data) > _WORTH_TIMING else 0.0
        copied = [span for span in lay_out(draft.leaves)[1] if span.reference is None]
        if draft.leaves and not copied:
            return  # it is shared already
        seconds += sum(span.nbytes / (_GPU_RATE if span.on_gpu else _HOST_RATE) for span in copied)
        if seconds > _TOO_SLOW:
            self._warned.add(key)
            warn(
                f"{what} costs every submit about {seconds * 1000:.0f} ms, because it is read again at each call. "
                "Hold it once with gpupool.share, load it in the workers with @gpupool.per_worker, or use map."
            )

    def check_closure(self, function: object, seconds: float) -> None:
        """`seconds` is what the whole call took, arguments and all."""
        if seconds < _TOO_SLOW or not isinstance(function, types.FunctionType) or function.__code__ in self._warned:
            return
        self._warned.add(function.__code__)
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or (), strict=True):
            what = f"the captured value {name!r}"
            self.check((function.__code__, name), what, *timed_draft(introspect.cell_contents(cell), what))
