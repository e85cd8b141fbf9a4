"""What accelerate, Lightning and transformers remember of a process's place in a group.

They read that place once and keep it, since they expect a process to have one for life. A worker does not.
"""

import contextlib
import functools
import logging
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

from gpupool._errors import GPUPoolError
from gpupool._internals import of_libraries
from gpupool._warnings import warn
from gpupool._worker.after_import import after_import

# Lightning has two sets of names. Each row has a module, a class in it, and the method with which training begins.
_LIGHTNING_STARTS = [
    ("lightning.pytorch.trainer.trainer", "Trainer", "fit"),
    ("pytorch_lightning.trainer.trainer", "Trainer", "fit"),
    ("lightning.fabric.fabric", "Fabric", "setup"),
    ("lightning_fabric.fabric", "Fabric", "setup"),
]

# While this process is in a group: how many ranks that has, and how many of them are told that they share a node.
_shape: tuple[int, int] | None = None


def enter_group() -> None:
    """Call it once the group's variables are set. Lightning may have been imported before that."""
    global _shape
    _shape = int(os.environ["WORLD_SIZE"]), int(os.environ["LOCAL_WORLD_SIZE"])
    _set_lightning_rank(int(os.environ["RANK"]))
    _watch_lightning()


@contextlib.contextmanager
def set_aside() -> Iterator[None]:
    """Around a group: the libraries enter it knowing nothing, and come out as they went in."""
    global _shape
    lightning_rank = getattr(_rank_zero_only(), "rank", 0)
    # A `Trainer` gives the log of every rank but the first another level.
    transformers_log = logging.getLogger("transformers") if "transformers" in sys.modules else None
    log_level = transformers_log.level if transformers_log else logging.NOTSET
    states = [dict(state) for state in of_libraries.accelerate_states()]
    _clear_accelerate()
    try:
        yield
    finally:
        _shape = None
        _set_lightning_rank(lightning_rank)
        if transformers_log:
            transformers_log.setLevel(log_level)
        _clear_accelerate()
        for state, values in zip(of_libraries.accelerate_states(), states, strict=False):
            state.update(values)


def _clear_accelerate() -> None:
    for state in of_libraries.accelerate_states():
        state.clear()


def _rank_zero_only() -> Any:
    """The one decorator behind both of Lightning's names, if it has been imported. It keeps the rank."""
    return getattr(sys.modules.get("lightning_utilities.core.rank_zero"), "rank_zero_only", None)


def _set_lightning_rank(rank: int) -> None:
    if (decorator := _rank_zero_only()) is not None:
        decorator.rank = rank


@functools.cache
def _watch_lightning() -> None:
    for module, kind, method in _LIGHTNING_STARTS:
        _check_before(module, kind, method, functools.partial(_warn_if_alone, kind))


def _warn_if_alone(kind: str, trainer: Any) -> None:
    if _shape is not None and _shape[0] > 1 and trainer.world_size == 1:
        world_size, per_node = _shape
        warn(
            f"this Lightning {kind} takes itself for the only process, so each of the group's {world_size} ranks "
            "will train a model of its own. To train one together, write "
            f'{kind}(strategy="ddp", devices={per_node}, num_nodes={world_size // per_node}).'
        )


def forbid_reruns_of_the_script() -> None:
    """For a worker that has several GPUs, where that is how Lightning would by default make a group of its own."""
    for module in of_libraries.LIGHTNING_LAUNCHER_MODULES:
        _check_before(module, *of_libraries.LIGHTNING_LAUNCH, _refuse_children)


def _refuse_children(launcher: Any) -> None:
    if (count := launcher.num_processes) > 1:
        raise GPUPoolError(
            f"Lightning would start its {count} ranks by running your whole script again, pool and all, so that other "
            f"tasks would take this one's place there. Use options(ranks={count}) in place of gpus_per_worker "
            f"(with Hydra, hydra.launcher.ranks={count}), or give Lightning devices=1."
        )


def _check_before(module_name: str, kind: str, method: str, check: Callable[[Any], None]) -> None:
    """Have a method of one of that module's classes first call `check` with its instance."""

    def adapt(module: Any) -> None:
        owner = getattr(module, kind)
        start: Callable[..., Any] = getattr(owner, method)

        @functools.wraps(start)
        def checked(self: Any, *args: Any, **kwargs: Any) -> Any:
            check(self)
            return start(self, *args, **kwargs)

        setattr(owner, method, checked)

    after_import(module_name, adapt)
