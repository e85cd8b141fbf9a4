"""The same executor on a Ray cluster. It needs the `ray` extra."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, NoReturn

from gpupool._errors import GPUPoolError
from gpupool._executor import GPUPoolExecutor
from gpupool._options import Options, ToDevice

try:
    from gpupool._ray.caller.backend import RayBackend
except ModuleNotFoundError as error:
    if error.name != "ray":
        raise
    raise ModuleNotFoundError("gpupool.ray needs Ray: install gpupool's `ray` extra", name="ray") from None

if TYPE_CHECKING:
    import torch

__all__ = ["RayGPUPoolExecutor"]


class RayGPUPoolExecutor(GPUPoolExecutor):
    """Runs functions in worker processes on the nodes of a Ray cluster, each assigned to one GPU.

    Args:
        address: The cluster to connect to, as for `ray.init`, unless a session is open. With neither, Ray
            joins the cluster that it finds on this machine, or starts one.
        max_workers: Exactly this many workers, assigned round-robin to the cluster's GPUs. By default, one for each
            GPU, or with none, one CPU worker for each node.
        devices: `"cuda"` or `"cpu"`. Ray chooses which.

    The other arguments are those of `GPUPoolExecutor`.
    """

    def __init__(
        self,
        address: str | None = None,
        *,
        max_workers: int | None = None,
        devices: str | torch.device | None = None,
        gpus_per_worker: int = 1,
        workers_per_device: int | None = None,
        initializer: Callable[..., object] | None = None,
        initargs: Iterable[Any] = (),
        max_tasks_per_child: int | None = None,
        retries: int = 0,
        task_timeout: float | None = None,
        to_device: ToDevice = True,
        preload: Iterable[str] = (),
        idle_timeout: float | None = None,
    ) -> None:
        options = Options(
            max_workers=max_workers,
            gpus_per_worker=gpus_per_worker,
            workers_per_device=workers_per_device,
            initializer=initializer,
            initargs=initargs,
            max_tasks_per_child=max_tasks_per_child,
            retries=retries,
            task_timeout=task_timeout,
            to_device=to_device,
            preload=preload,
            idle_timeout=idle_timeout,
        )
        self._open(options, lambda: RayBackend(address, devices, options))

    def batched(self, fn: Callable[..., Any], *, max_batch_size: int = 64, batch_timeout: float = 0.0) -> NoReturn:
        """Not available on a cluster: it raises `GPUPoolError`."""
        raise GPUPoolError(
            "batched belongs to one machine, since its callers connect straight to the workers. "
            "Use a GPUPoolExecutor on the machine where they run."
        )
