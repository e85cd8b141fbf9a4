"""Whether a batch should wait a moment for the clients that the last one answered. Nothing here has I/O or a clock.

Clients that each ask again as soon as they are answered fall into groups that take turns: one group's requests come
while the other's batch runs, and are run before the other is back. Each group then pays for a forward pass.

So a batch waits for those that came straight back the last time. That saves a batch, and so may take as long as the
quickest batch has taken. If the function's time is all in its rows, that is next to nothing.
"""

from collections.abc import Hashable, Iterable
from dataclasses import dataclass

_LONGEST_WAIT = 0.001


@dataclass(slots=True)
class _Round:
    """A batch that has been answered. It holds no client, whose memory must go with its connection."""

    # The same for all requests that can be stacked together.
    kind: Hashable
    # The seconds of the quickest batch since the kind last changed.
    quickest: float
    answered_at: float
    # A client is quick if it has asked again by then.
    deadline: float
    # How many of its quick clients have yet to ask again.
    expected: int = 0


class Pace:
    """How soon one client asks again."""

    __slots__ = ("_is_quick", "_round")

    def __init__(self) -> None:
        self._is_quick = False
        # Where it was last answered, until it asks again.
        self._round: _Round | None = None

    def on_answer(self, round: _Round) -> None:
        if self._round is not round:  # a batch may have several of its rows
            self._round = round
            round.expected += self._is_quick

    def on_request(self, kind: Hashable, made_at: float) -> None:
        """`made_at` is the client's own word, since a request may have lain unread for the whole of a batch."""
        round = self._round
        if round is None:
            return
        self._round = None
        round.expected -= self._is_quick
        # A request from before the answer shows a client that does not wait for its answers.
        self._is_quick = round.answered_at <= made_at <= round.deadline and kind == round.kind


class Rounds:
    """The batches of one function in one worker, of which only the last matters."""

    def __init__(self) -> None:
        self._last: _Round | None = None

    def on_batch(self, kind: Hashable, clients: Iterable[Pace], began: float, ended: float, sent_at: float) -> None:
        """A batch ran from `began` until `ended`, and the last of its answers had been written by `sent_at`."""
        quickest = ended - began
        if self._last is not None and self._last.kind == kind:
            quickest = min(quickest, self._last.quickest)
        self._last = _Round(kind, quickest, answered_at=ended, deadline=sent_at + min(quickest, _LONGEST_WAIT))
        for client in clients:
            client.on_answer(self._last)

    def seconds_to_wait(self, kind: Hashable, now: float) -> float:
        """For more requests of this kind, at most."""
        last = self._last
        if last is None or not last.expected or last.kind != kind:
            return 0.0
        return max(0.0, last.deadline - now)
