"""How many rows a piece may have: halved when memory runs out, and doubled again after enough pieces have fitted."""

_FIRST_WAIT = 16
_LONGEST_WAIT = 4096
# A size that has lasted this many of its waits was met by an unusual row, and is not itself too large.
_WAITS_UNTIL_FORGOTTEN = 4


class Limit:
    """Each failure of a size doubles the wait before it is tried again, so one that never fits is seldom paid for."""

    def __init__(self, size: int) -> None:
        self.size = size
        # Pieces that have fitted since the last that did not.
        self._streak = 0
        # By `_level`: the streak that it takes to try such a size again.
        self._waits: dict[int, int] = {}

    def fitted(self, count: int) -> None:
        self._streak += 1
        if count == self.size and self._streak >= self._waits.get(_level(2 * count), 0):
            self.size *= 2

    def ran_out(self, count: int) -> None:
        level = _level(count)
        if self._streak >= _WAITS_UNTIL_FORGOTTEN * self._waits.get(level, _LONGEST_WAIT):
            self._waits.clear()
        self._waits[level] = min(2 * self._waits[level], _LONGEST_WAIT) if level in self._waits else _FIRST_WAIT
        self._streak = 0
        self.size = (count + 1) // 2


def _level(count: int) -> int:
    """Which power of two `count` rounds up to. Halving and then doubling comes back to the same one."""
    return (count - 1).bit_length()
