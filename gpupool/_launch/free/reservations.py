"""Taking GPUs that nobody is using, so that no other pool takes them.

That a GPU looks unused is not enough, since a pool that has just chosen it needs seconds to start its workers.
"""

import random
import time
import weakref
from collections.abc import Iterable, Sequence

from gpupool._errors import GPUPoolError
from gpupool._launch.discovery import GPU
from gpupool._launch.free import usage
from gpupool._os import forks, platform
from gpupool._os.ipc import name_lock
from gpupool._warnings import warn

_SECONDS_BETWEEN_LOOKS = 1.0
# By UUID, the locks that this process has. The pools own them.
_ours: "weakref.WeakValueDictionary[str, forks.Closable]" = weakref.WeakValueDictionary()


class Reservations:
    """The GPUs that one pool has to itself."""

    def __init__(self) -> None:
        self._locks: dict[GPU, forks.Closable] = {}

    def wait_for(self, gpus: Sequence[GPU], size: int, most: int | None) -> list[GPU]:
        """Take as many sets of `size` free GPUs as there are, up to `most`. With none, say so and wait."""
        has_said = False
        try:
            while True:
                obstacles = self._take_some(gpus, size, size * (most or len(gpus)))
                if self._locks:
                    return list(self._locks)
                if not has_said:
                    has_said = True
                    wanted = "a free GPU" if size == 1 else f"{size} free GPUs"
                    warn(f"gpupool is waiting for {wanted}, until Ctrl-C: {'; '.join(obstacles)}.")
                # Or two pools that each want several could take one each, and give it back, for ever.
                time.sleep(_SECONDS_BETWEEN_LOOKS * random.SystemRandom().uniform(0.5, 1.5))
        except BaseException:
            self.close()
            raise

    def _take_some(self, gpus: Sequence[GPU], size: int, most: int) -> list[str]:
        """Returns what is wrong with the others."""
        obstacles = []
        unreadable = []
        for gpu in gpus:
            try:
                if len(self._locks) < most and (obstacle := self._take(gpu)):
                    obstacles.append(obstacle)
            except usage.UnreadableError as error:
                unreadable.append(f"cuda:{gpu.number} cannot be checked ({error})")
        if len(gpus) - len(unreadable) < size:
            raise GPUPoolError(
                f"devices='free' cannot tell which GPUs are free: {'; '.join(unreadable)}. "
                "Check that `nvidia-smi` works, or choose GPUs yourself with devices=[...]."
            )
        self.release(list(self._locks)[len(self._locks) // size * size :])
        return obstacles + unreadable

    def _take(self, gpu: GPU) -> str | None:
        """Returns why it cannot be had, if it cannot."""
        uuid = gpu.identity.uuid
        if uuid in _ours:
            return f"cuda:{gpu.number} is held by another pool of this program, which may need shutting down"
        if use := usage.other_use(gpu):
            return f"cuda:{gpu.number} {use}"
        lock = name_lock.try_lock(f"gpupool-gpu-{uuid}")
        if lock is None:
            return f"cuda:{gpu.number} is reserved by another pool"
        self._locks[gpu] = _ours[uuid] = lock
        return None

    def take_again(self, gpus: Sequence[GPU]) -> str | None:
        """All of these or none, without waiting. Returns why not, if not."""
        for gpu in gpus:
            try:
                obstacle = None if gpu in self._locks else self._take(gpu)
            except usage.UnreadableError as error:
                obstacle = f"cuda:{gpu.number} cannot be checked ({error})"
            if obstacle:
                self.release(gpus)
                return obstacle
        return None

    def release(self, gpus: Iterable[GPU]) -> None:
        for gpu in gpus:
            if lock := self._locks.pop(gpu, None):
                _ours.pop(gpu.identity.uuid, None)
                lock.close()

    def close(self) -> None:
        self.release(list(self._locks))


platform.at_fork(after_in_child=_ours.clear)
