"""Optimizers and their schedulers, in a worker: their state follows their parameters to the device."""

import functools
import weakref
from typing import Any

import torch


def follow_move(optimizers_and_schedulers: list[Any]) -> None:
    """Call it once the parameters are where they belong."""
    for one in optimizers_and_schedulers:
        if isinstance(one, torch.optim.Optimizer):
            _follow_parameters(one)
        if hasattr(one, "optimizer"):
            _watch_steps(one.optimizer)


def _watch_steps(optimizer: Any) -> None:
    """A scheduler wraps its optimizer's `step`. That does not pickle, and without it the scheduler warns."""
    if not hasattr(optimizer.step, "_wrapped_by_lr_sched"):
        # Weakly, or the optimizer and its state would stay on the GPU until the next collection.
        step = type(optimizer).step
        owner = weakref.ref(optimizer)

        @functools.wraps(step)
        def watched(*args: Any, **kwargs: Any) -> Any:
            vars(owner())["_opt_called"] = True
            return step(owner(), *args, **kwargs)

        vars(watched)["_wrapped_by_lr_sched"] = True
        optimizer.step = watched


def _follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Put the optimizer's state for each parameter on that parameter's device."""
    for group in optimizer.param_groups:
        # Torch keeps step counts on the CPU, except for these kernels.
        stays = None if group.get("capturable") or group.get("fused") else "step"
        for parameter in group["params"]:
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if key != stays and isinstance(value, torch.Tensor):
                    state[key] = value.to(parameter.device)
                elif isinstance(value, list):
                    value[:] = [one.to(parameter.device) if torch.is_tensor(one) else one for one in value]
