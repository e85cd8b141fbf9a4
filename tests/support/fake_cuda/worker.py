"""For a pool's `preload`. Importing it changes how a worker opens its device, so the tests' own process must not."""

import json
import os
import sys

import torch

from gpupool._device.nvidia import driver as real_driver
from gpupool._device.nvidia.device import NvidiaGPU
from gpupool._device.nvidia.pinning import PinnedSegments
from gpupool._internals import of_torch
from gpupool._worker_main import startup
from tests.support.fake_cuda import kernels, torch_cuda
from tests.support.fake_cuda.driver import Driver, Library
from tests.support.fake_cuda.memory import Memory
from tests.support.fake_cuda.queues import Queues
from tests.support.fake_cuda.tensors import Devices, Operations, Tensors

_open_real_device = startup.open_device


def _replace_everywhere(real, fake):
    """gpupool's modules have imported it by name."""
    for name, module in list(sys.modules.items()):
        if name.startswith("gpupool."):
            vars(module).update({key: fake for key, value in vars(module).items() if value is real})


def _open_device(setup, status_page):
    if kernels.SETTINGS not in os.environ:  # a CPU worker of a `map_batches`
        return _open_real_device(setup, status_page)
    settings = json.loads(os.environ.pop(kernels.SETTINGS))

    def on_race(text):
        with open(settings["races"], "a") as file:
            print(text, file=file)

    queues = Queues(f"{settings['seed']} {setup.rank}", on_race)
    memory = Memory(queues, settings["memory"])
    driver = Driver(queues, memory, settings["can_pin"])
    library = Library(driver, settings["without"])
    tensors = Tensors(queues, memory)
    kernels.use(tensors)
    torch_cuda.install(driver, tensors)
    _replace_everywhere(real_driver.load, lambda: library)
    _replace_everywhere(real_driver.find_error_reader, lambda: lambda: None)
    _replace_everywhere(of_torch.current_stream, lambda: tensors.stream.handle)
    _replace_everywhere(of_torch.synchronize, torch.cuda.synchronize)
    _replace_everywhere(of_torch.gpu_count, lambda: 1)
    Devices(tensors).__enter__()
    Operations(tensors).__enter__()
    return NvidiaGPU(status_page, PinnedSegments(setup.max_pinned, setup.pinning_with))


startup.open_device = _open_device
