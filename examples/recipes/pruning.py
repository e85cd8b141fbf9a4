"""Optuna prunes Lightning or Hugging Face `Trainer` runs, one on each GPU, and a pruned run saves its checkpoint.

    python pruning.py lightning
    python pruning.py transformers

`interrupt` sends the run SIGINT. As a `KeyboardInterrupt` that could land in the middle of an optimizer's step, where
`Trainer` saves nothing and Lightning calls `sys.exit`. So each run here takes the signal, and stops after its step.
"""

import argparse
import signal
from pathlib import Path

import lightning
import optuna
import torch
import transformers

from gpupool import GPUPoolExecutor, report

REPORT_EVERY = 10
# Seconds for one step and one checkpoint. A run that takes longer to stop is killed.
GRACE = 30


class Sine(lightning.LightningModule):
    def __init__(self, lr: float) -> None:
        super().__init__()
        self.save_hyperparameters()
        self.layers = torch.nn.Sequential(torch.nn.Linear(1, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))

    def training_step(self, x: torch.Tensor) -> torch.Tensor:
        loss = torch.nn.functional.mse_loss(self.layers(x), x.sin())
        self.log("loss", loss)
        if (step := self.global_step + 1) % REPORT_EVERY == 0:
            report(step=step, loss=loss)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), lr=self.hparams.lr)


def with_lightning(lr: float, steps: int, folder: Path) -> float:
    lightning.seed_everything(0)
    trainer = lightning.Trainer(max_steps=steps, logger=False, enable_checkpointing=False)
    signal.signal(signal.SIGINT, lambda *_: setattr(trainer, "should_stop", True))
    trainer.fit(Sine(lr), torch.utils.data.DataLoader(torch.rand(4096, 1) * 6 - 3, batch_size=64))
    trainer.save_checkpoint(folder / f"checkpoint-{trainer.global_step}.ckpt")
    return trainer.callback_metrics["loss"].item()


class ReportAndStop(transformers.TrainerCallback):
    def __init__(self) -> None:
        self.is_interrupted = False
        self.loss = float("nan")
        signal.signal(signal.SIGINT, lambda *_: setattr(self, "is_interrupted", True))

    def on_log(self, args, state, control, logs, **_) -> None:
        if "loss" in logs:
            self.loss = logs["loss"]
            report(step=state.global_step, loss=self.loss)

    def on_step_end(self, args, state, control, **_) -> None:
        if self.is_interrupted:
            control.should_save = control.should_training_stop = True


def with_transformers(lr: float, steps: int, folder: Path) -> float:
    transformers.set_seed(0)
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
    model = transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=8, **sizes))
    texts = [{"input_ids": ids, "labels": ids[0] % 2} for ids in torch.randint(1, 8, (512, 6))]
    arguments = transformers.TrainingArguments(
        str(folder), learning_rate=lr, max_steps=steps, logging_steps=REPORT_EVERY, report_to="none"
    )
    callback = ReportAndStop()
    transformers.Trainer(model, arguments, train_dataset=texts, callbacks=[callback]).train()
    return callback.loss


# Each library's run, and what to preload for it.
LIBRARIES = {
    "lightning": (with_lightning, ["lightning"]),
    "transformers": (with_transformers, ["transformers.trainer", "transformers.models.bert.modeling_bert"]),
}


def sweep(library: str, trials: int, steps: int, folder: Path) -> optuna.Study:
    train, preload = LIBRARIES[library]
    pruner = optuna.pruners.MedianPruner(n_startup_trials=1)
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0), pruner=pruner)
    study.enqueue_trial({"lr": 0.01})

    def objective(trial: optuna.Trial) -> float:
        """On one of Optuna's threads in this process, which is where the trial has to stay."""
        name = f"trial-{trial.number}"
        lr = trial.suggest_float("lr", 1e-6, 1e-1, log=True)
        future = ex.options(name=name, fresh=True, log_dir=folder).submit(train, lr, steps, folder / name)
        for values in future.reports():
            trial.report(float(values["loss"]), values["step"])
            if trial.should_prune() and future.interrupt(GRACE):
                future.exception()  # returns once the run has saved its checkpoint
                raise optuna.TrialPruned
        return future.result()

    with GPUPoolExecutor(preload=preload) as ex:
        study.optimize(objective, n_trials=trials, n_jobs=len(ex.stats()))
    return study


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Optuna prunes Lightning or Hugging Face Trainer runs.")
    parser.add_argument("library", choices=LIBRARIES)
    parser.add_argument("--trials", type=int, default=8)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--folder", type=Path, default=Path("runs"), help="for the logs and checkpoints")
    options = parser.parse_args()
    study = sweep(options.library, options.trials, options.steps, options.folder)
    for trial in study.trials:
        saved = ", ".join(path.name for path in options.folder.glob(f"trial-{trial.number}/checkpoint-*"))
        print(f"trial-{trial.number}: {trial.state.name.lower()}, lr {trial.params['lr']:.1e}, saved {saved}")
    print(f"Best loss: {study.best_value:.4f}")
