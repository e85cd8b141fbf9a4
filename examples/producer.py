"""Read from an endless producer that runs in a worker, then feed its items to other tasks."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice

import torch

from gpupool import GPUPoolExecutor


def produce(width: int) -> Iterator[torch.Tensor]:
    torch.set_default_device("cuda" if torch.cuda.is_available() else "cpu")
    buffer = torch.ones(1, width)
    try:
        while True:
            yield buffer  # the reader gets its value as it is now, so the buffer can be reused
            buffer += 1
    finally:
        print(f"The producer on {buffer.device} has stopped.")


with GPUPoolExecutor(max_workers=1) as ex, closing(ex.stream(produce, 30)) as stream:
    # The producer runs only a little ahead of its reader, so memory stays flat.
    for item in list(islice(stream, 3)):
        print(f"Read {item.numel()} values, all {item.unique().item():g}")

    # While it waits, its worker is free for other tasks.
    print("Sums of the next three:", [total.item() for total in ex.map(torch.sum, islice(stream, 3))])
