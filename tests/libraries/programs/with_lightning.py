import copy
import dataclasses

import lightning
import torch
import torchmetrics
from lightning.pytorch.callbacks import EarlyStopping, ModelCheckpoint
from lightning.pytorch.loggers import CSVLogger
from torch.utils.data import DataLoader, TensorDataset


@dataclasses.dataclass
class Config:
    rate: float = 0.1


class Regressor(lightning.LightningModule):
    def __init__(self, config, width=4):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(3, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))
        self.error = torchmetrics.MeanAbsoluteError()

    def forward(self, x):
        return self.net(x)

    def training_step(self, batch):
        return torch.nn.functional.mse_loss(self(batch[0]), batch[1])

    def validation_step(self, batch):
        self.error(self(batch[0]), batch[1])
        self.log("error", self.error)

    def predict_step(self, batch):
        return self(batch[0])

    def configure_optimizers(self):
        optimizer = torch.optim.SGD(self.parameters(), lr=self.hparams.config.rate, momentum=0.5)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1, 0.5)]


def new_trainer(epochs=2, logger=False, **options):
    quiet = {"enable_progress_bar": False, "enable_model_summary": False}
    return lightning.Trainer(max_epochs=epochs, devices=1, default_root_dir=tmp, logger=logger, **quiet, **options)


x = torch.randn(16, 3)
loader = DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=8)


# %% a sweep returns its checkpoints and logs
def fit(config):
    lightning.seed_everything(1)
    best = ModelCheckpoint(tmp / str(config.rate), monitor="error")
    logger = CSVLogger(tmp, name=f"log {config.rate}")
    new_trainer(logger=logger, callbacks=[best]).fit(Regressor(config), loader, loader)
    return best.best_model_path, best.best_model_score, logger.log_dir


result = []
for path, score, log in ex.map(fit, [Config(0.1), Config(0.01)]):
    model = Regressor.load_from_checkpoint(path, map_location="cpu", weights_only=False)
    with open(f"{log}/metrics.csv") as lines:
        result.append((model(x), score, model.hparams.config.rate, len(list(lines))))


# %% a fitted model comes back with the script's callback
class History(lightning.Callback):
    def __init__(self):
        self.errors = []

    def on_validation_end(self, trainer, module):
        self.errors.append(trainer.callback_metrics["error"].item())


def fit(model, callbacks):
    new_trainer(epochs=5, callbacks=list(callbacks)).fit(model, loader, loader)
    return model, callbacks


callbacks = [History(), EarlyStopping("error", min_delta=10, patience=1)]
model, (history, stopping) = ex.submit(fit, Regressor(Config()), callbacks).result()
result = model(x), model.device, history.errors, stopping.stopped_epoch, new_trainer().validate(model, loader)

# %% a task resumes the caller's checkpoint
trainer = new_trainer(epochs=1)
trainer.fit(Regressor(Config()), loader)
trainer.save_checkpoint(tmp / "last.ckpt")


def resume(epochs):
    model = Regressor(Config())
    trainer = new_trainer(epochs, enable_checkpointing=False)
    with torch.serialization.safe_globals([Config]):
        trainer.fit(model, loader, ckpt_path=tmp / "last.ckpt")
    return model.state_dict(), trainer.global_step


result = list(ex.map(resume, [2, 3]))


# %% a model that the caller has fitted predicts, with a data module
class Data(lightning.LightningDataModule):
    def __init__(self, batch_size):
        super().__init__()
        self.save_hyperparameters()

    def predict_dataloader(self):
        return DataLoader(loader.dataset, batch_size=self.hparams.batch_size)


model = Regressor(Config())
new_trainer().fit(model, loader, loader)
result = [
    list(ex_all.map(lambda rows: model(rows.to(model.device)).detach(), x.split(8))),
    list(ex.map(lambda data: new_trainer().predict(copy.deepcopy(model), datamodule=data), [Data(4), Data(16)])),
]


# %% metrics are updated in tasks and merged in the caller
def measure(metrics, predictions, targets):
    metrics.update(predictions, targets)
    return metrics


def new_metrics():
    return torchmetrics.MetricCollection([torchmetrics.MeanSquaredError(), torchmetrics.SpearmanCorrCoef()])


first, second = ex.map(measure, [new_metrics(), new_metrics()], x[:, 0].split(8), x[:, 1].split(8))
first.update(x[:, 1], x[:, 2])
result = first.compute(), second.compute()
