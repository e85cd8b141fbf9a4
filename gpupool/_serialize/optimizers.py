"""Optimizers, in a worker: their state follows their parameters to the device."""

import collections
from typing import Any

import torch

from gpupool._serialize import nested

_WALKER = nested.Walker(sequences=(list, tuple, collections.deque), mappings=dict, opens_dataclasses=True)


def follow_move(optimizers: list[torch.optim.Optimizer]) -> None:
    """Call it once the parameters are where they belong."""
    for optimizer in optimizers:
        _follow_parameters(optimizer)


def _follow_parameters(optimizer: torch.optim.Optimizer) -> None:
    """Put its state for each parameter on that parameter's device, and its own tensors where all of them are."""
    movers: dict[torch.device, _Mover] = {}
    for group in optimizer.param_groups:
        # Torch keeps step counts on the CPU, except for these kernels.
        stays = None if group.get("capturable") or group.get("fused") else "step"
        for parameter in group["params"]:
            mover = movers.setdefault(parameter.device, _Mover(parameter.device))
            state = optimizer.state.get(parameter, {})
            for key, value in state.items():
                if key != stays:
                    state[key] = mover.move(value)
    if len(movers) == 1:
        (mover,) = movers.values()
        attributes = vars(optimizer)
        for name in attributes.keys() - {"defaults", "state", "param_groups"}:
            attributes[name] = mover.move(attributes[name], only_weights=True)


class _Mover:
    """Moves the tensors in nested values to one device. What was one object stays one."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        # By `id`: each object that has been reached, held so that no number is reused, and what stands for it.
        self._reached: dict[int, tuple[Any, Any]] = {}

    def move(self, value: Any, only_weights: bool = False) -> Any:
        """`only_weights` spares what is no copy of a weight: a count, a random state, another model's parameter."""
        if id(value) not in self._reached:
            self._reached[id(value)] = value, value  # first, to end a cycle
            self._reached[id(value)] = value, self._moved(value, only_weights)
        return self._reached[id(value)][1]

    def _moved(self, value: Any, only_weights: bool) -> Any:
        if isinstance(value, torch.Tensor):
            is_weight = value.ndim > 0 and value.is_floating_point() and not isinstance(value, torch.nn.Parameter)
            return value.to(self._device) if is_weight or not only_weights else value
        items = _WALKER.items(value) or {}
        moved = {key: self.move(member, only_weights) for key, member in items.items()}
        changed = [key for key in items if moved[key] is not items[key]]
        if changed and isinstance(value, tuple):
            return nested.restore_tuple(type(value), list(moved.values()))
        for key in changed:
            _WALKER.set_item(value, key, moved[key])
        return value
