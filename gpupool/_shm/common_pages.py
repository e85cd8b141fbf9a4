"""The caller's segments that all its workers may pin, while each counts only its part of them against its cap.

They all pin the same pages. But each might be sent other segments than the rest, so only a quarter of the machine's
memory is counted in this way. Whoever pins more counts that in full.
"""

import weakref

from gpupool._os import machine
from gpupool._os.memory import Segment

# Not a `WeakSet`, whose callback is Python code and so could swallow Ctrl-C.
_common: set[weakref.ref[Segment]] = set()


def add(segment: Segment) -> Segment:
    """Mark a new segment as common, if there is room. Any thread may ask."""
    # Another thread may add one meanwhile, which iterating would not allow.
    total = sum([other.size for reference in _common.copy() if (other := reference())])
    if total + segment.size <= machine.pinnable_memory():
        _common.add(weakref.ref(segment, _common.discard))
        segment.is_common = True
    return segment
