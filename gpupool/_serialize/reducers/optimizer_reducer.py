"""An optimizer with all that it holds. Torch's own pickle has only its defaults, groups and state."""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch

from gpupool._serialize.reducers import hook_reducers
from gpupool._warnings import warn_without_raising

# Whose wrappers of `step` hold their optimizer by a weak reference, which does not pickle.
_WATCHERS = ("torch.optim.lr_scheduler", __name__)


def reduce_optimizer(optimizer: torch.optim.Optimizer, can_pickle: Callable[[object], bool]) -> Any:
    kind: Any = type(optimizer)
    usual: Any = optimizer.__reduce_ex__(5)
    make, arguments, state, *_ = usual
    if not isinstance(state, dict):
        return NotImplemented
    step = vars(optimizer).get("step")
    is_watched = getattr(step, "__globals__", {}).get("__name__") in _WATCHERS
    rest = {name: value for name, value in vars(optimizer).items() if name not in state}
    if is_watched:
        state = {name: value for name, value in state.items() if value is not step}
        rest.pop("step", None)
    extras = hook_reducers.hooks_of(optimizer)
    if _is_torchs_own(state):
        extras |= {name: value for name, value in rest.items() if _can_travel(kind, name, value, can_pickle)}
    # A scheduler wraps the function behind whatever `step` it finds, which may be the user's.
    own_step = getattr(step, "__wrapped__", None) if is_watched else None
    if own_step is kind.step:
        own_step = None
    return make, arguments, (state, extras, is_watched, own_step), None, None, _fill


def _is_torchs_own(state: dict[str, Any]) -> bool:
    """A class whose pickle has more has also chosen what to leave out."""
    return state.keys() <= {"defaults", "state", "param_groups"}


def _can_travel(kind: type, name: str, value: object, can_pickle: Callable[[object], bool]) -> bool:
    """An optimizer is not refused for a log file or a lock, which torch's own pickle leaves behind too."""
    if "_hooks" in name:
        return False  # they go in any case
    if can_pickle(value):
        return True
    warn_without_raising(
        f"the attribute {name!r} of a {kind.__name__} cannot be pickled, so the optimizer travels without it. "
        "Set it again in the process that uses it, or delete it first."
    )
    return False


def _fill(optimizer: torch.optim.Optimizer, parts: tuple[dict[str, Any], dict[str, Any], bool, Any]) -> None:
    state, extras, is_watched, own_step = parts
    vars(optimizer).update(extras)
    optimizer.__setstate__(state)
    if is_watched:
        _watch_steps(optimizer, own_step or type(optimizer).step)


def _watch_steps(optimizer: torch.optim.Optimizer, step: Callable[..., Any]) -> None:
    """Wrap `step` as a scheduler does, which would otherwise warn."""
    # Weakly, or the optimizer and its state would stay on the GPU until the next collection.
    owner = weakref.ref(optimizer)

    @functools.wraps(step)
    def watched(*args: Any, **kwargs: Any) -> Any:
        vars(owner())["_opt_called"] = True
        return step(owner(), *args, **kwargs)

    vars(watched)["_wrapped_by_lr_sched"] = True
    vars(optimizer)["step"] = watched
