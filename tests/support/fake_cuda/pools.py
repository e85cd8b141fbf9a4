"""Pools whose workers each have a fake GPU."""

import json
import os
import tempfile
from pathlib import Path
from unittest import mock

from gpupool import GPUPoolExecutor
from tests.support.fake_cuda.kernels import SETTINGS


class FakeGPUPool(GPUPoolExecutor):
    """Its GPUs have `memory` bytes each, and a driver that lacks the functions in `without`."""

    def __init__(self, seed=0, max_workers=1, *, memory=1 << 30, can_pin=True, without=(), **options):
        self._folder = tempfile.TemporaryDirectory()
        self._races = Path(self._folder.name, "races")
        self._races.touch()
        settings = {"seed": seed, "memory": memory, "can_pin": can_pin, "without": without, "races": str(self._races)}
        with mock.patch.dict(os.environ, {SETTINGS: json.dumps(settings)}):
            super().__init__(max_workers, devices="cpu", preload=["tests.support.fake_cuda.worker"], **options)

    def take_races(self):
        """A line for each kind of race that its GPUs have seen since the last call."""
        races = sorted(set(self._races.read_text().splitlines()))
        self._races.write_text("")
        return races

    def __exit__(self, *error):
        """Fails if there has been a race that nobody took."""
        self.shutdown(cancel_futures=True)
        with self._folder:
            assert not (races := self.take_races()), "\n".join(races)
