"""Blocks that are still in use when their owner has ended, such as results after a pool's shutdown."""

import weakref
from collections.abc import Callable

from gpupool._os import chores, forks, platform
from gpupool._os.finalizers import on_death
from gpupool._os.memory import Segment, system

# By `id`, all that exist.
_all: dict[int, "weakref.ref[Leftovers]"] = {}


class Leftovers:
    """Gives back the pages of each such block in one segment, once neither this process nor a fork of it can read them.

    A block's finalizer does that. A fork cancels the finalizers, and they are made again when it has ended.
    """

    def __init__(self, segment: Segment) -> None:
        self._segment = segment
        # By offset: its size, whatever keeps it in use, and the `forks.generation` since which forks may read it.
        self.blocks: dict[int, tuple[int, Callable[[], object], int]] = {}
        # The offsets of those that have had a finalizer since the latest fork, and that fork's generation.
        self._have_finalizers: set[int] = set()
        self._generation = forks.generation
        self._forks_waited_for: list[int] = []
        on_death(self, _all.pop, id(self), None)
        _all[id(self)] = weakref.ref(self)

    def watch(self) -> None:
        """Call it when `blocks` is filled."""
        if self._free_or_wait():
            chores.repeat(self._free_or_wait)

    def _free_or_wait(self) -> bool:
        """Returns whether any block waits for a fork."""
        with forks.lock:
            alive = forks.alive()
            if alive and alive == self._forks_waited_for:
                return True
            if self._generation != forks.generation:
                self._generation = forks.generation
                self._have_finalizers.clear()
            self._forks_waited_for = []
            for offset in self.blocks.keys() - self._have_finalizers:
                size, user, since = self.blocks[offset]
                if since <= forks.last_unmarked:
                    del self.blocks[offset]
                elif alive and since <= alive[-1]:
                    self._forks_waited_for = alive
                else:
                    self._free_on_death(offset, size, user())
            return bool(self._forks_waited_for)

    def _free_on_death(self, offset: int, size: int, user: object) -> None:
        """`user` keeps the segment mapped until its finalizers have run."""
        discard = system.discarding(self._segment.address + offset, size)
        if user is None:
            del self.blocks[offset]
            discard()
        else:
            on_death(user, discard, pending=forks.until_next_fork)
            self._have_finalizers.add(offset)


def _after_fork() -> None:
    for reference in _all.copy().values():
        if leftovers := reference():
            chores.repeat(leftovers._free_or_wait)


# A fork must free nothing that its parent can read.
platform.at_fork(after_in_parent=_after_fork, after_in_child=_all.clear)
