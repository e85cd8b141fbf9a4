"""Cutting into a call at a chosen place, as a signal would.

Python handles signals when a function begins and when a built-in returns, and a profiler is told of just those.
"""

import itertools
import random
import sys


def cut_in(work, place, intruder):
    """Call `work`, and `intruder` at its place of that number. Returns how many places it passed."""
    places = itertools.count()

    def profile(frame, event, _):
        if event in ("call", "c_return") and next(places) == place:
            intruder()

    try:
        sys.setprofile(profile)
        work()
    finally:
        sys.setprofile(None)
    return next(places)


def some_places(work, count):
    """A seeded sample of the places in `work`, once it is warm."""
    work()
    places = range(cut_in(work, None, None))
    return sorted(random.Random(0).sample(places, min(count, len(places))))
