import dataclasses
import enum

from omegaconf import MISSING, OmegaConf, errors

# %% interpolations follow the caller's edits, also from a sub-config
cfg = OmegaConf.create({"width": 4, "model": {"sizes": ["${width}", 2], "name": "net-${..width}"}})
result = [ex.submit(lambda: OmegaConf.to_container(cfg, resolve=True)).result()]
cfg.width = 8
result.append(ex.submit(lambda model: (model.name, list(model.sizes)), cfg.model).result())
merged = ex.map(lambda override: OmegaConf.merge(cfg, OmegaConf.from_dotlist([override])), ["width=1", "model.name=x"])
result += [(one.model.name, OmegaConf.to_yaml(one)) for one in merged]


# %% structured configs keep their types, flags and checks
class Kind(enum.Enum):
    SGD = 1
    ADAM = 2


@dataclasses.dataclass
class Optimizer:
    kind: Kind = Kind.SGD
    rate: float = MISSING


@dataclasses.dataclass
class Config:
    optimizer: "Optimizer" = dataclasses.field(default_factory=Optimizer)
    steps: list[int] = dataclasses.field(default_factory=lambda: [1, 2])


def build(cfg, rate):
    return OmegaConf.to_object(OmegaConf.merge(cfg, {"optimizer": {"kind": "ADAM", "rate": rate}}))


cfg = OmegaConf.structured(Config)
made = ex.submit(lambda: OmegaConf.structured(Config)).result()
result = [
    ex.submit(build, cfg, "0.5").result() == Config(Optimizer(Kind.ADAM, 0.5)),
    isinstance(ex.submit(build, cfg, "fast").exception(), errors.ValidationError),
    type(ex.submit(lambda: cfg.optimizer.rate).exception()),
    type(ex.submit(lambda: cfg.typo).exception()),
    OmegaConf.get_type(made) is Config,
]

# %% a resolver comes through the initializer
FACTOR = 3


def register():
    OmegaConf.register_new_resolver("scaled", lambda value: value * FACTOR, replace=True)


configs = [OmegaConf.create({"base": base, "width": "${scaled:${base}}"}) for base in (1, 2)]
with GPUPoolExecutor(initializer=register) as own:
    result = list(own.map(lambda cfg: cfg.width, configs))
