"""A model that records its device, as a metric or a `LightningModule` does, says where it has arrived.

A record is an attribute named `device` or `_device`, of a module, of an object that holds one, or of one with a `.to`.
Any other device in a value is data, and stays as it is.
"""

import copyreg
import re
from typing import Any

import torch

from gpupool._serialize import decode
from gpupool._serialize.reducers.torch_reducers import Reduced

_NAMES = ("device", "_device")
_GPU = re.compile(r"cuda(:\d+)?")


def will_change(device: object, moving: bool) -> bool:
    """Whether it names a device that tensors leave on their way. `moving` says that the CPU's are bound for the GPU."""
    if not isinstance(device, torch.device | str):
        return False
    return bool(_GPU.fullmatch(str(device))) or (moving and str(device) == "cpu")


def on_arrival(device: torch.device | str) -> Reduced:
    """Pickles as the device that those tensors arrive on."""
    return Reduced((_arrived, (device,)))


def _arrived(before: torch.device | str) -> torch.device | str:
    target = decode.target_device()
    if str(before) in (str(target), target.type):
        return before
    return target.type if isinstance(before, str) else target


def has_record(obj: Any) -> bool:
    attributes = getattr(obj, "__dict__", None)
    if type(attributes) is not dict or not ("device" in attributes or "_device" in attributes):
        return False
    return hasattr(type(obj), "to") or any(isinstance(value, torch.nn.Module) for value in attributes.values())


def update(obj: Any, reduction: Any, moving: bool) -> Any:
    """`obj`'s reduction, which may be `NotImplemented`, with each record replaced."""
    if not has_record(obj):
        return reduction
    records = [name for name in _NAMES if will_change(vars(obj).get(name), moving)]
    if not records or type(obj) in copyreg.dispatch_table:
        return reduction
    parts = obj.__reduce_ex__(5) if reduction is NotImplemented else reduction
    if isinstance(parts, str) or len(parts) < 3:
        return parts
    return *parts[:2], _with_records(parts[2], records), *parts[3:]


def _with_records(state: Any, records: list[str]) -> Any:
    if type(state) is tuple and state:  # the attributes come first, and slots or the like after them
        return _with_records(state[0], records), *state[1:]
    if type(state) is not dict:
        return state
    return {name: on_arrival(value) if name in records and value else value for name, value in state.items()}
