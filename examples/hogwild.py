"""Hogwild: all workers train one shared model at the same time, without locks."""

import digits
import torch
from torch import nn
from torch.nn import functional

from gpupool import GPUPoolExecutor, share

STEPS, BATCH_SIZE = 600, 64


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> None:
    # The weights are shared, and CUDA tensors in a GPU worker. The gradients are this worker's own.
    optimizer = torch.optim.SGD(model.parameters(), lr=0.2)
    for _ in range(STEPS):
        batch = torch.randint(len(images), (BATCH_SIZE,), device=images.device)
        optimizer.zero_grad()
        functional.cross_entropy(model(images[batch]), labels[batch]).backward()
        optimizer.step()


with GPUPoolExecutor(digits.WORKERS) as ex:
    images, test_images, labels, test_labels = digits.load()
    model = share(digits.new_model(), writable=True)
    digits.report("before", model, test_images, test_labels)
    ex.run_all(train, model, images, labels)

# Nothing was returned: the workers wrote to the memory that this process reads.
digits.report("after", model, test_images, test_labels)
