"""Applying `to_device` to what is pickled. `_serialize/to_device.py` has the rules for a tensor that is found."""

from typing import Any

import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from gpupool._code.caller.pickler import PickledCall
from gpupool._options import ToDevice
from gpupool._serialize.reducers import device_records
from gpupool._serialize.to_device import DevicePlacement, moves_itself

# Their tensors are read in forks, or by torch's generators on the CPU.
_STAY_ON_THE_CPU = (Dataset, DataLoader, Sampler, torch.Generator)
_NOTHING: Any = tuple, ()


class _Survey(PickledCall):
    """Finds every tensor and module in a value by pickling it, which goes exactly as far as what will travel."""

    def __init__(self, value: object, what: str, placement: DevicePlacement) -> None:
        self._placement = placement
        super().__init__(value, what)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, _STAY_ON_THE_CPU):
            return _NOTHING
        if isinstance(obj, torch.optim.Optimizer):  # its state follows its parameters later, but for step counts
            self._placement.add_arguments(obj.param_groups)
            return _NOTHING
        if isinstance(obj, torch.nn.Module | torch.export.ExportedProgram):
            self._placement.add_arguments([obj])
        elif isinstance(obj, torch.Tensor) or moves_itself(obj):
            self._placement.add_arguments([obj])
            return _NOTHING
        elif device_records.has_record(obj):
            self._placement.add_holder(obj)
        return super().reducer_override(obj)


def pickle_placed(
    value: object, what: str, to_device: ToDevice, function: object = None, arguments: tuple[Any, ...] = ()
) -> PickledCall:
    """Pickle `value`, with the right tensors bound for the device. `function` and `arguments` are parts of it."""
    placement = DevicePlacement()
    if to_device:
        placement.add_function(function)
        placement.add_arguments(arguments)
    if to_device == "all":
        _Survey(value, what, placement)
    return PickledCall(placement.around(value), what, placement.moving, placement.optimizers)
