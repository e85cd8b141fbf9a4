"""The worker module of notebook.ipynb: code that has settled down lives in a file like this."""

import torch
from torch import nn

from gpupool import current_worker, per_worker


@per_worker
def load_model() -> nn.Module:
    """Stands in for a model that takes a minute to load."""
    worker = current_worker()
    device = worker.device if worker else torch.device("cpu")
    print(f"Loading the model on {device}")
    torch.manual_seed(0)  # the same weights in every worker, as if from a file
    return nn.Sequential(nn.Linear(16, 64), nn.ReLU(), nn.Linear(64, 4)).to(device).eval()


@torch.no_grad()
def classify(batch: torch.Tensor) -> torch.Tensor:
    return load_model()(batch).argmax(dim=1)
