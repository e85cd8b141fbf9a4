"""Starting a pool's worker processes, in the way that suits this system."""

import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gpupool._launch.process import LocalProcess, Notify
from gpupool._os import affinity, platform

if sys.platform == "win32":
    from gpupool._launch.windows import Starter
elif sys.platform == "linux" and (TYPE_CHECKING or not platform.PORTABLE):
    from gpupool._launch.forked import Starter
else:
    from gpupool._launch.portable import Starter


class Launcher:
    """Starts all of one pool's workers, under the environment that the pool was made in."""

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = affinity.without_binding(environment)
        self._starter: Starter | None = Starter(self.environment)

    def preload(self, modules: Sequence[str], environment: Mapping[str, str]) -> None:
        """Where workers are forked, import these first, once, under `environment`. Call it at most once."""
        assert self._starter is not None
        if modules or environment != self.environment:
            self._starter.preload(list(modules), environment)

    def launch(self, environment: Mapping[str, str], notify: Notify = lambda: None) -> LocalProcess:
        """Start a worker without waiting for it. `environment` is the pool's, with that worker's GPU assigned."""
        assert self._starter is not None
        return self._starter.start(environment, notify)

    def close(self) -> None:
        self._starter = None
