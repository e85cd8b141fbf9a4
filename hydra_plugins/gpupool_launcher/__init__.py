"""`python train.py -m hydra/launcher=gpupool lr=0.1,0.01`: each of Hydra's jobs gets a GPU and a new process.

Hydra imports this in every program, whichever launcher that uses. So it imports only Hydra, and the work is in `_jobs`,
which Hydra passes over for its underscore.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

from hydra.core.config_store import ConfigStore
from hydra.core.utils import JobReturn
from hydra.plugins.launcher import Launcher
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig


@dataclasses.dataclass
class GPUPoolLauncherConf:
    """The keys under `hydra.launcher`. Each means what it does for `GPUPoolExecutor`, or for its `options`."""

    _target_: str = f"{__name__}.GPUPoolLauncher"
    devices: Any = None
    gpus_per_worker: int = 1
    max_workers: int | None = None
    workers_per_device: int | None = None
    retries: int = 0
    task_timeout: float | None = None
    preload: list[str] = dataclasses.field(default_factory=list)
    log_dir: str | None = None
    ranks: int | None = None


ConfigStore.instance().store(group="hydra/launcher", name="gpupool", node=GPUPoolLauncherConf, provider="gpupool")


class GPUPoolLauncher(Launcher):
    """Runs each batch of jobs that a sweeper gives it on a pool of its own."""

    def __init__(self, **options: Any) -> None:
        self._options = options

    def setup(self, *, hydra_context: HydraContext, task_function: TaskFunction, config: DictConfig) -> None:
        from hydra_plugins.gpupool_launcher._jobs import Sweep

        self._sweep = Sweep(hydra_context, task_function, config)

    def launch(self, job_overrides: Sequence[Sequence[str]], initial_job_idx: int) -> Sequence[JobReturn]:
        return self._sweep.run_batch(job_overrides, initial_job_idx, **self._options)
