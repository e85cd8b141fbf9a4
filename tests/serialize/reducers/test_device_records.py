"""What records its device says where it has arrived."""

import dataclasses

import pytest
import torch
from torch import nn

from gpupool import current_worker
from gpupool._serialize import decode
from gpupool._serialize.pickler import PickledValue
from gpupool._serialize.to_device import DevicePlacement

CPU, GPU = torch.device("cpu"), torch.device("cuda", 0)


class Encoding(nn.Module):
    def __init__(self, device):
        super().__init__()
        self.device, self.offload_device = device, device

    def forward(self, x):
        return x + torch.ones(1, device=self.device)


@dataclasses.dataclass
class Holder:
    held: object
    device: object


def library_models():
    torchmetrics, lightning = pytest.importorskip("torchmetrics"), pytest.importorskip("lightning")
    model = lightning.LightningModule()
    model.metrics = torchmetrics.MetricCollection({"mean": torchmetrics.MeanMetric(), "all": torchmetrics.CatMetric()})
    return model, *model.metrics.values()


@pytest.mark.parametrize(("recorded", "expected"), [(GPU, CPU), ("cuda", "cpu"), ("cuda:1", "cpu"), ("meta", "meta")])
def test_a_returned_model_and_its_holder_say_cpu(solo, recorded, expected):
    got = solo.submit(lambda: Holder(Encoding(recorded), recorded)).result()
    assert (got.device, got.held.device, got.held.offload_device) == (expected, expected, recorded)


def test_a_device_that_is_only_reported_stays(solo):
    assert solo.submit(lambda: (GPU, Holder(torch.ones(1), GPU))).result() == (GPU, Holder(torch.ones(1), GPU))


def test_metrics_and_lightning_modules_say_cpu(solo):
    def task(models):
        for model in models:
            model._device = GPU  # as `.cuda()` leaves it
        return models

    assert [model.device for model in solo.submit(task, library_models()).result()] == [CPU] * 3


def test_an_argument_says_the_workers_device_and_a_captured_model_does_not():
    argument, captured = nn.Sequential(Encoding(CPU), Encoding("cpu")), Encoding(CPU)
    placement = DevicePlacement()
    placement.add_arguments([argument])
    pickled = PickledValue((argument, captured), "it", placement.moving)
    payload = decode.Payload(pickled.encoding, pickled.data)
    (first, second), captured = decode.load(payload, [], torch.device("meta"))
    assert (first.device, second.device, captured.device) == (torch.device("meta"), "meta", CPU)
    assert (argument[0].device, first.offload_device) == (CPU, CPU)


@pytest.mark.gpu
def test_models_work_on_each_side_of_two_trips(solo):
    def task(model):
        x = model.encoding(torch.ones(2, device=model.device))
        model.metrics.update(x)
        return x.device == current_worker().device, model

    model, *_ = library_models()
    model.encoding = Encoding(CPU)
    for _ in range(2):
        was_on_gpu, model = solo.submit(task, model).result()
        assert was_on_gpu
        assert [one.device for one in (model, model.encoding, *model.metrics.values())] == [CPU] * 4
    model.metrics.update(model.encoding(torch.ones(2)))
    assert model.metrics["mean"].compute().item() == 2
    assert not torch.cuda.is_initialized()
