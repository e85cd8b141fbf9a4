"""Await GPU work from asyncio, as a web server would. The event loop stays free while the workers compute."""

import asyncio

import torch

from gpupool import GPUPoolExecutor, current_worker, per_worker


@per_worker
def load_table() -> torch.Tensor:
    return torch.arange(1000.0, device=current_worker().device) ** 2


def nearest_root(query: torch.Tensor) -> int:
    return int((load_table() - query).abs().argmin())


async def handle(ex: GPUPoolExecutor, number: float) -> int:
    # Cancelling this coroutine also interrupts the task.
    return await ex.submit(nearest_root, torch.tensor(number))


async def serve(ex: GPUPoolExecutor) -> None:
    print("Roots:", await asyncio.gather(*(handle(ex, number) for number in (10.0, 145.0, 9999.0))))


# Outside the loop, because leaving this block waits for the workers.
with GPUPoolExecutor() as ex:
    asyncio.run(serve(ex))
