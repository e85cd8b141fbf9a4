"""A Hydra application with all that a launcher has to carry. Each job writes what it saw to `seen.json`."""

import dataclasses
import enum
import json
import logging
import os
import random
import sys
import time
from pathlib import Path

import hydra
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.experimental.callback import Callback
from omegaconf import OmegaConf

log = logging.getLogger(__name__)
FACTOR = 2


class Precision(enum.Enum):
    HALF = 16
    FULL = 32


@dataclasses.dataclass
class Optimizer:
    kind: str = "sgd"


class Model:
    """Only the config names it."""

    def __init__(self, width):
        self.width = FACTOR * width


@dataclasses.dataclass
class Config:
    lr: float = 0.1
    doubled: float = "${double:${lr}}"
    folder: str = "${hydra:runtime.output_dir}"
    precision: Precision = Precision.HALF
    optimizer: Optimizer = dataclasses.field(default_factory=Optimizer)
    model: dict = dataclasses.field(default_factory=lambda: {"_target_": "__main__.Model", "width": 2})
    fate: str = "returns"


class Marker(Callback):
    def on_job_start(self, config, **_):
        Path(config.hydra.runtime.output_dir, "started").write_text(str(config.lr))

    def on_job_end(self, config, job_return, **_):
        Path(config.hydra.runtime.output_dir, "ended").write_text(job_return.status.name)


class Diverged(Exception):
    def __init__(self, *, step):
        super().__init__(f"diverged at step {step}")


ConfigStore.instance().store(name="config", node=Config)
OmegaConf.register_new_resolver("double", lambda value: FACTOR * value)


def meet(fate, folder):
    if fate == "raises":
        raise Diverged(step=7)
    if fate == "crashes":
        os._exit(3)
    if fate == "hangs":
        (folder / "pid").write_text(str(os.getpid()))
        time.sleep(600)
    if fate in ("exits0", "exits4"):
        sys.exit(int(fate[-1]))
    if fate == "full_once" and not (folder / "was-full").exists():
        (folder / "was-full").touch()
        raise RuntimeError("CUDA out of memory")


@hydra.main(version_base="1.3", config_name="config")
def main(cfg):
    own = HydraConfig.get()
    folder = Path(own.runtime.output_dir)
    meet(cfg.fate, folder)
    log.info("training with %s", cfg.lr)
    print("printed by", own.job.num)
    config = OmegaConf.to_object(cfg)
    model = hydra.utils.instantiate(cfg.model)
    seen = {
        "job": [own.job.name, own.job.id, own.job.num, list(own.overrides.task)],
        "config": [cfg.lr, cfg.doubled, cfg.folder == str(folder), cfg.precision is Precision.HALF],
        "classes": [type(config) is Config, type(config.optimizer) is Optimizer],
        "model": [type(model).__name__, model.width],
        "in_own_folder": Path.cwd().samefile(folder),
        "began_in": hydra.utils.get_original_cwd(),
        "variable": os.environ.get("RUN"),
    }
    (folder / "seen.json").write_text(json.dumps(seen))
    (folder / "process.json").write_text(json.dumps([os.getpid(), hasattr(random, "left_by_a_job")]))
    random.left_by_a_job = True
    return (cfg.lr - 0.25) ** 2


if __name__ == "__main__":
    main()
