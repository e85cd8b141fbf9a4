"""A DataLoader on either side of the pool: one inside a task, and one feeding `map`."""

from functools import partial

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

from gpupool import GPUPoolExecutor, current_worker


def train(model: nn.Module, dataset: Dataset) -> nn.Module:
    """The model arrives on the GPU. A Dataset's tensors stay on the CPU, where the loader's processes can read them."""
    device = current_worker().device
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for inputs, labels in DataLoader(dataset, batch_size=64, shuffle=True, num_workers=2):
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs.to(device)), labels.to(device)).backward()
        optimizer.step()
    return model


def count_right(model: nn.Module, batch: list[torch.Tensor]) -> int:
    inputs, labels = batch
    return int((model(inputs).argmax(dim=1) == labels).sum())


def make_dataset(size: int) -> TensorDataset:
    points = torch.randn(size, 8)
    return TensorDataset(points, (points.sum(dim=1) > 0).long())


torch.manual_seed(0)
training, held_out = make_dataset(4096), make_dataset(2048)

with GPUPoolExecutor() as ex:
    model = ex.submit(train, nn.Linear(8, 2), training).result()

    # With a buffersize, batches are loaded only as results are read, so the loader may be of any length.
    loader = DataLoader(held_out, batch_size=256)
    with torch.no_grad():
        right = sum(ex.map(partial(count_right, model), loader, buffersize=8))

print(f"Accuracy: {right / len(held_out):.3f}")
