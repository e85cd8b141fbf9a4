"""What the training examples have in common: scikit-learn's digits, a small network, and its score."""

import torch
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from torch import nn

# A worker for each GPU, and at least two: they can share a GPU, or the CPU.
WORKERS = max(2, torch.cuda.device_count())


def load() -> list[torch.Tensor]:
    """The training images, the held-out images, the training labels and the held-out labels."""
    images, labels = load_digits(return_X_y=True)
    parts = train_test_split((images / 16).astype("float32"), labels, test_size=0.25, random_state=0)
    return [torch.from_numpy(part) for part in parts]


def new_model() -> nn.Module:
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def report(when: str, model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    accuracy = (model(images).argmax(dim=1) == labels).float().mean()
    print(f"Held-out accuracy {when}: {accuracy:.1%}")
