"""Local SGD: each worker trains its own copy of a model, and every few steps the copies are averaged."""

import digits
import torch
from torch import nn
from torch.nn import functional

from gpupool import GPUPoolExecutor, share

ROUNDS, STEPS_PER_ROUND, BATCH_SIZE = 30, 25, 64

Weights = dict[str, torch.Tensor]


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> Weights:
    # An argument is this worker's own copy, and each worker draws its own random numbers.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.3)
    for _ in range(STEPS_PER_ROUND):
        batch = torch.randint(len(images), (BATCH_SIZE,), device=images.device)
        optimizer.zero_grad()
        functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()
    return model.state_dict()


def average(copies: list[Weights]) -> Weights:
    return {name: torch.stack([copy[name] for copy in copies]).mean(dim=0) for name in copies[0]}


with GPUPoolExecutor(digits.WORKERS) as ex:
    # Shared, the data goes to each GPU once and not in every round.
    images, test_images, labels, test_labels = share(digits.load())
    model = digits.new_model()
    digits.report("before", model, test_images, test_labels)
    for _ in range(ROUNDS):
        model.load_state_dict(average(ex.run_all(train, model, images, labels)))

digits.report("after", model, test_images, test_labels)
