"""Looking now and then for what the system and Python send no news of: a fork's end, or a global's deletion.

One thread does that, and only while memory may be won by it. It runs the finalizers of whatever it frees.
"""

import contextlib
import threading
import time
from collections.abc import Callable

from gpupool._os import platform

# Returns whether to call it again.
Chore = Callable[[], bool]

_SECONDS_BETWEEN_ROUNDS = 2.0

# There is no lock, which a signal handler might find taken: each change is one call of a built-in.
_chores: set[Chore] = set()
_running: dict[str, int] = {}


def repeat(chore: Chore) -> None:
    """Call `chore` every few seconds, until it returns False. Asking again meanwhile adds nothing."""
    _chores.add(chore)
    if not _running:
        with contextlib.suppress(RuntimeError):  # no new threads while the interpreter exits
            threading.Thread(target=_serve, name="gpupool-chores", daemon=True).start()


def cancel(chore: Chore) -> None:
    _chores.discard(chore)


def _serve() -> None:
    me = threading.get_ident()
    while _chores and _running.setdefault("thread", me) == me:
        try:
            time.sleep(_SECONDS_BETWEEN_ROUNDS)
            _do_round()
        finally:
            _running.clear()  # before looking for more: a `repeat` that still saw us had added its chore by then


def _do_round() -> None:
    for chore in _chores.copy():
        _chores.discard(chore)
        if chore():
            _chores.add(chore)


def _leave_to_parent() -> None:
    _chores.clear()
    _running.clear()


platform.at_fork(after_in_child=_leave_to_parent)
