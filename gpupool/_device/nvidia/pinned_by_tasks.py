"""Whether tasks hold pinned memory, which one could refill while the last one's copy from it is still queued."""

import time

from gpupool._internals import of_torch

# Seconds. Asking costs as much as a small kernel, and pinning takes longer than this.
_TOO_SHORT_TO_PIN = 0.0001
# Torch's own operations pin a little, as `item()` does, and leave it in a cache. So that much is freed now and then.
_MOST_WORTH_FREEING = 1 << 20
_SECONDS_BETWEEN_FREEING = 1.0


class PinnedByTasks:
    """It knows only what torch has pinned, in use or cached. With none cached, a task's first buffer always shows."""

    def __init__(self) -> None:
        """All that is in use now is the worker's own."""
        of_torch.free_cached_pinned()
        self._own_bytes = of_torch.pinned_bytes()
        self._is_any = False
        self._asked_at = 0.0
        self._freed_at = 0.0

    def is_any(self, may_free: bool) -> bool:
        if self._own_bytes is None:
            return True
        now = time.perf_counter()
        if now - self._asked_at > _TOO_SHORT_TO_PIN:
            extra = (of_torch.pinned_bytes() or 0) - self._own_bytes
            if may_free and 0 < extra <= _MOST_WORTH_FREEING and now - self._freed_at > _SECONDS_BETWEEN_FREEING:
                self._freed_at = now
                of_torch.free_cached_pinned()
            self._is_any = extra > 0 and of_torch.pinned_bytes() != self._own_bytes
        self._asked_at = now
        return self._is_any
