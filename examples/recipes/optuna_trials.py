"""Tune with Optuna, one trial on each GPU. The study stays in this process, so it needs no database."""

from concurrent.futures import FIRST_COMPLETED, Future, wait

import optuna
import torch
from torch import nn

from gpupool import GPUPoolExecutor, current_worker

TRIALS = 12


def train(lr: float, width: int) -> float:
    device = current_worker().device
    torch.manual_seed(0)
    x = torch.linspace(-3, 3, 256, device=device).unsqueeze(1)
    model = nn.Sequential(nn.Linear(1, width), nn.Tanh(), nn.Linear(width, 1)).to(device)
    optimizer = torch.optim.Adam(model.parameters(), lr=lr)
    for _ in range(100):
        optimizer.zero_grad()
        loss = nn.functional.mse_loss(model(x), x.sin())
        loss.backward()
        optimizer.step()
    return loss.item()


study = optuna.create_study(direction="minimize", sampler=optuna.samplers.TPESampler(seed=0, n_startup_trials=6))
running: dict[Future[float], optuna.Trial] = {}

with GPUPoolExecutor() as ex:
    workers, asked = len(ex.stats()), 0
    while running or asked < TRIALS:
        # Ask only when a worker is free, so that each suggestion draws on every result so far.
        while len(running) < workers and asked < TRIALS:
            trial, asked = study.ask(), asked + 1
            lr, width = trial.suggest_float("lr", 1e-4, 1e-1, log=True), trial.suggest_int("width", 4, 64)
            running[ex.submit(train, lr, width)] = trial
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            trial = running.pop(future)
            if (error := future.exception()) is None:
                study.tell(trial, future.result())
            else:  # even a crash or an out-of-memory costs only its own trial
                print(f"Trial {trial.number} failed: {error!r}")
                study.tell(trial, state=optuna.trial.TrialState.FAIL)

complete = study.get_trials(states=[optuna.trial.TrialState.COMPLETE])
print(f"Best loss of {len(complete)} trials: {study.best_value:.4f}, with {study.best_params}")
