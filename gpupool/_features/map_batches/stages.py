"""The arguments of `map_batches` that say what happens on the CPU."""

import dataclasses
import numbers
import types
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

# What errors, `stats()` and checkpoints call each step.
PREPROCESS, FN, POSTPROCESS = "preprocess", "fn", "postprocess"
# Past either of these, a piece ends with the batch that it is at, and the caller gets the rest back.
MOST_SECONDS = 4.0
MOST_BYTES = 256 << 20


def _is_number(value: object) -> bool:
    return isinstance(value, numbers.Number | np.bool_)


@dataclasses.dataclass(frozen=True)
class CPUStages:
    """It travels as a map's function does: once to each worker, with the globals that it uses."""

    preprocess: Callable[[Any], Any] | None
    postprocess: Callable[[Any, Any], Any] | None
    pad: Any
    sort_by: Callable[[Any], Any] | None
    collate_fn: Callable[[list[Any]], Any] | None
    # If there is one, the items that travel are its indices.
    dataset: Any
    # Whether a batch goes to the device.
    to_device: bool

    def check(self) -> None:
        for name in ("preprocess", "postprocess", "sort_by", "collate_fn"):
            value = getattr(self, name)
            if value is not None and not callable(value):
                raise TypeError(f"{name} must be a function or None, not {value!r}")
        if self.pad is None:
            return
        values = self.pad.values() if isinstance(self.pad, Mapping) else [self.pad]
        if isinstance(self.pad, bool) or not all(map(_is_number, values)):
            raise TypeError(f"pad must be the number to pad with, or a dict of one for each field, not {self.pad!r}")
        if self.collate_fn is not None:
            raise ValueError("collate_fn replaces the stacking, so pad would do nothing. Pad in it, and use sort_by")

    @property
    def sorts(self) -> bool:
        return self.pad is not None or self.sort_by is not None

    @property
    def need_workers(self) -> bool:
        """Otherwise there is only stacking, and maybe `len`, which a GPU worker does itself."""
        functions = self.preprocess, self.postprocess, self.collate_fn, self.dataset
        is_simple_sort = isinstance(self.sort_by, types.BuiltinFunctionType | None)
        return not is_simple_sort or any(one is not None for one in functions)
