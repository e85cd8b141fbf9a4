"""DistributedDataParallel from a plain script or a notebook cell, with no torchrun."""

import digits
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel

from gpupool import GPUPoolExecutor

STEPS, BATCH_SIZE = 250, 64


def train(model: nn.Module, images: torch.Tensor, labels: torch.Tensor) -> dict[str, torch.Tensor]:
    # As under torchrun, except that the arguments are on this rank's device already.
    dist.init_process_group("nccl" if images.is_cuda else "gloo")
    shard = slice(dist.get_rank(), None, dist.get_world_size())
    images, labels = images[shard], labels[shard]
    parallel = DistributedDataParallel(model)
    optimizer = torch.optim.Adam(parallel.parameters(), lr=0.01)
    for _ in range(STEPS):
        batch = torch.randint(len(images), (BATCH_SIZE,), device=images.device)
        optimizer.zero_grad()
        functional.cross_entropy(parallel(images[batch]), labels[batch]).backward()
        optimizer.step()
    return model.state_dict()


with GPUPoolExecutor(digits.WORKERS) as ex:
    images, test_images, labels, test_labels = digits.load()
    model = digits.new_model()
    digits.report("before", model, test_images, test_labels)
    weights = ex.options(ranks=digits.WORKERS).submit(train, model, images, labels).result()

torch.testing.assert_close(weights, [weights[0]] * len(weights))
print(f"All {len(weights)} ranks ended with the same weights.")
model.load_state_dict(weights[0])
digits.report("after", model, test_images, test_labels)
