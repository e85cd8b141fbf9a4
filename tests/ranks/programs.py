"""Training code as people write it for `torchrun`, with no word of gpupool. Each function returns its weights.

`torchrun programs.py NAME FOLDER` saves what each rank gets from one of them.
"""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

BATCH_SIZE, RATE = 4, 0.1


def new_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))


def new_data():
    x = torch.randn(32, 4, generator=torch.Generator().manual_seed(1))
    return TensorDataset(x, x.sum(1, keepdim=True))


def weights_of(model):
    return [weight.detach().cpu() for weight in model.parameters()]


def begin():
    if not torch.cuda.is_available():
        dist.init_process_group("gloo")
        return torch.device("cpu")
    device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
    torch.cuda.set_device(device)
    dist.init_process_group("nccl")
    return device


def train(model, device):
    data = new_data()
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    for x, y in DataLoader(data, BATCH_SIZE, sampler=DistributedSampler(data)):
        optimizer.zero_grad()
        nn.functional.mse_loss(model(x.to(device)), y.to(device)).backward()
        optimizer.step()


def with_ddp(folder):
    device = begin()
    train(model := nn.parallel.DistributedDataParallel(new_model().to(device)), device)
    return weights_of(model)


def with_fsdp(folder):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    device = begin()
    model = new_model().to(device)
    fully_shard(model, mesh=init_device_mesh(device.type, (dist.get_world_size(),)))
    train(model, device)
    weights = [weight.detach().full_tensor().cpu() for weight in model.parameters()]
    dist.destroy_process_group()
    return weights


def with_accelerate(folder):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=not torch.cuda.is_available())
    model = new_model()
    optimizer = torch.optim.SGD(model.parameters(), lr=RATE)
    model, optimizer, loader = accelerator.prepare(model, optimizer, DataLoader(new_data(), BATCH_SIZE))
    for x, y in loader:
        optimizer.zero_grad()
        accelerator.backward(nn.functional.mse_loss(model(x), y))
        optimizer.step()
    return weights_of(model)


def with_lightning(folder):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.model = new_model()

        def training_step(self, batch):
            return nn.functional.mse_loss(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=RATE)

    devices, nodes = int(os.environ["LOCAL_WORLD_SIZE"]), int(os.environ["GROUP_WORLD_SIZE"])
    quiet = {"logger": False, "enable_progress_bar": False, "enable_checkpointing": False}
    trainer = lightning.Trainer(strategy="ddp", devices=devices, num_nodes=nodes, max_epochs=1, **quiet)
    trainer.fit(model := Regression(), DataLoader(new_data(), BATCH_SIZE))
    return weights_of(model)


def with_transformers(folder):
    import transformers

    class Regression(nn.Module):
        def __init__(self):
            super().__init__()
            self.model = new_model()

        def forward(self, x, labels):
            return {"loss": nn.functional.mse_loss(self.model(x), labels)}

    arguments = transformers.TrainingArguments(
        folder,
        use_cpu=not torch.cuda.is_available(),
        per_device_train_batch_size=BATCH_SIZE,
        num_train_epochs=1,
        learning_rate=RATE,
        save_strategy="no",
        report_to=[],
        disable_tqdm=True,
    )
    data = [{"x": x, "labels": y} for x, y in new_data()]
    transformers.Trainer(model := Regression(), arguments, train_dataset=data).train()
    return weights_of(model)


def run(name, folder):
    """Returns the variables that the process began with, and the weights."""
    return dict(os.environ), globals()[f"with_{name}"](folder)


def make_nodes_of_one_gpu():
    """`torchrun` would give the second rank a second GPU, and NCCL refuses two ranks of one machine on one."""
    rank = os.environ["RANK"]
    os.environ.update(LOCAL_RANK="0", LOCAL_WORLD_SIZE="1", GROUP_RANK=rank, GROUP_WORLD_SIZE=os.environ["WORLD_SIZE"])
    os.environ.update(NCCL_HOSTID=f"node-{rank}", NCCL_IB_DISABLE="1")


if __name__ == "__main__":
    if torch.cuda.device_count() == 1:
        make_nodes_of_one_gpu()
    name, folder = sys.argv[1:]
    torch.save(run(name, folder), os.path.join(folder, f"{os.environ['RANK']}.pt"))
    # NCCL may still be sending this rank's part of the last collective. If it left now, the other would get zeros.
    while not all(os.path.exists(os.path.join(folder, f"{rank}.pt")) for rank in range(int(os.environ["WORLD_SIZE"]))):
        time.sleep(0.01)
    os._exit(0)  # all is saved, and a group that is still open may not close cleanly
