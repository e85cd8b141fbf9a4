"""What the ranks of these tests do, as a script for `torchrun` would."""

import datetime
import os

import torch
import torch.distributed as dist

from gpupool._internals import of_torch
from tests.support.gates import PATIENCE
from tests.support.skips import not_on_windows

needs_ranks = not_on_windows("options refuses ranks there")


def rank():
    return int(os.environ["RANK"])


def join(backend="gloo"):
    dist.init_process_group(backend, timeout=datetime.timedelta(seconds=PATIENCE))


def leave():
    """Holding the back ends avoids a deadlock that older torch has right after a collective."""
    backends = of_torch.gloo_backends()
    dist.destroy_process_group()
    backends.clear()


def add_up(value=1):
    """The sum over the ranks of `value` times one more than the rank."""
    if not dist.is_initialized():
        join()
    total = torch.tensor(value * (rank() + 1))
    dist.all_reduce(total)
    return total.item()
