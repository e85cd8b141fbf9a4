"""Running a batch of Hydra's jobs on a pool."""

import contextlib
import dataclasses
import functools
import io
import logging
import re
import sys
from collections.abc import Sequence
from concurrent.futures import Future, as_completed
from pathlib import Path
from typing import Any

from hydra.core.singleton import Singleton
from hydra.core.utils import JobReturn, JobStatus, filter_overrides, run_job, setup_globals
from hydra.types import HydraContext, TaskFunction
from omegaconf import DictConfig, OmegaConf, open_dict

from gpupool import GPUPoolExecutor

log = logging.getLogger(__name__)


@dataclasses.dataclass
class Sweep:
    """What Hydra gives a launcher, once for all its batches."""

    context: HydraContext
    function: TaskFunction
    config: DictConfig

    def run_batch(
        self,
        batch: Sequence[Sequence[str]],
        first_number: int,
        *,
        log_dir: str | None,
        ranks: int | None,
        **pool_options: Any,
    ) -> list[JobReturn]:
        """Returns when every job has ended. The sweeper decides what a failure means for the sweep.

        No hook tells a launcher that the sweep is over, so a pool that outlived its batch would keep the GPUs.
        """
        setup_globals()
        Path(self.config.hydra.sweep.dir).mkdir(parents=True, exist_ok=True)
        # Hydra's stored configs and settings, and OmegaConf's resolvers. The script does not run again to make them.
        state = Singleton.get_state()
        jobs: dict[Future[Any], DictConfig] = {}
        with GPUPoolExecutor(to_device=False, **pool_options) as pool:
            log.info(f"Launching {len(batch)} jobs with gpupool")
            for number, overrides in enumerate(batch, first_number):
                log.info(f"\t#{number} : {' '.join(filter_overrides(overrides))}")
                config = self._config_of(number, overrides)
                view = pool.options(name=f"#{number}", fresh=True, log_dir=log_dir, ranks=ranks)
                future = view.submit(_run_job, state, self.context, self.function, config, _named_in(config))
                jobs[future] = config
            returns = {future: _job_return(future, jobs[future]) for future in as_completed(jobs)}
        return [returns[future] for future in jobs]

    def _config_of(self, number: int, overrides: Sequence[str]) -> DictConfig:
        config = self.context.config_loader.load_sweep_config(self.config, list(overrides))
        with open_dict(config):
            config.hydra.job.id = str(number)
            config.hydra.job.num = number
        return config


def _named_in(config: DictConfig) -> list[object]:
    """The script's own classes and functions that a config names, as in `_target_: __main__.Model`.

    A worker's `__main__` has only those that travel with its task.
    """
    names = re.findall(r"\b__main__\.(\w+)", OmegaConf.to_yaml(config))
    return [getattr(sys.modules["__main__"], name, None) for name in names]


def _run_job(
    state: Any, context: HydraContext, function: TaskFunction, config: DictConfig, _named: object
) -> JobReturn:
    """In a worker. Hydra keeps a job's exception to itself, and this raises it again.

    So the pool can retry a job that ran out of memory, and brings back any exception with its traceback.
    """
    Singleton.set_state(state)
    job = run_job(
        task_function=_contained(function),
        config=config,
        job_dir_key="hydra.sweep.dir",
        job_subdir_key="hydra.sweep.subdir",
        hydra_context=context,
    )
    with contextlib.redirect_stderr(io.StringIO()):  # Hydra announces the failure, as it will again for the sweeper
        _ = job.return_value
    return job


def _contained(function: TaskFunction) -> TaskFunction:
    """Hydra lets `sys.exit` and its like through, so one job's would end the whole sweep without a word."""

    @functools.wraps(function)
    def job(config: DictConfig) -> Any:
        try:
            return function(config)
        except Exception:
            raise
        except BaseException as ending:
            if isinstance(ending, SystemExit) and not ending.code:
                return None
            raise RuntimeError(f"the job ended with {ending!r}") from ending

    return job


def _job_return(future: Future[JobReturn | list[JobReturn]], config: DictConfig) -> JobReturn:
    """What a sweeper expects of a job that has ended, in whatever way. With `ranks`, the first speaks for them all."""
    error = future.exception()
    if error is None:
        result = future.result()
        return result[0] if isinstance(result, list) else result
    # A sweeper shows only its first failure, and only once the batch has ended.
    log.error(f"\t#{config.hydra.job.num} failed: {type(error).__name__}: {error}")
    job = JobReturn(
        overrides=list(config.hydra.overrides.task),
        cfg=OmegaConf.masked_copy(config, [str(key) for key in config if key != "hydra"]),
        hydra_cfg=OmegaConf.masked_copy(config, "hydra"),
        task_name=config.hydra.job.name,
        status=JobStatus.FAILED,
    )
    job.return_value = error
    return job
