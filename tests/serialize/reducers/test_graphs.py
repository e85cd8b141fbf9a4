"""Traced, exported and compiled models give what they gave before the trip."""

import pytest
import torch
from torch import fx, nn

from gpupool._code.caller.pickler import PickledCall
from gpupool._serialize import decode, encode
from gpupool._serialize.layout import lay_out
from gpupool._serialize.pickler import PickledValue
from gpupool._serialize.to_device import DevicePlacement

pytestmark = pytest.mark.usefixtures("caller_without_gpu")

X = torch.linspace(-1, 2, 12).view(4, 3)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 2)
        nn.init.constant_(self.layer.weight, 0.5)
        nn.init.zeros_(self.layer.bias)
        self.register_buffer("shift", torch.ones(2), persistent=False)
        self.constant = torch.full((2,), 3.0)

    def forward(self, x):
        return {"y": self.layer(x).relu()[:, :2] + self.shift * self.constant + self.offsets(x)}

    def offsets(self, x):
        return torch.arange(2, device=x.device)


class TraceableNet(Net):
    """Torch 2.5 can trace a device as a method's argument, but not as `arange`'s."""

    def offsets(self, x):
        return x.new_ones(2, device=x.device).cumsum(0)


class Branching(nn.Module):
    def forward(self, x):
        return {"y": torch.cond(x.sum() > 0, lambda x: x + 1, lambda x: x - 1, (x,))}


def export(kind=Net):
    rows = torch.export.Dim("rows", max=1000)  # torch 2.5 cannot slice an unbounded one
    return torch.export.export(kind(), (X.clone(),), dynamic_shapes=({0: rows},))


def compile_in_place():
    model = Net()
    model.compile(backend=lambda graph, inputs: lambda *args: [-one for one in graph(*args)])
    return model


def compile_forward():
    model = Net()
    model.forward = torch.compile(model.forward, backend="eager")
    return model


def hooked(model):
    model.register_forward_hook(lambda module, args, output: {"y": output["y"] * 10})
    return model


MODELS = {
    "traced": lambda: hooked(fx.symbolic_trace(TraceableNet())),
    "program": export,
    "exported": lambda: hooked(export().module()),
    "unflattened": lambda: torch.export.unflatten(export()),
    "branching program": lambda: export(Branching),
    "branching": lambda: export(Branching).module(),
    "compiled": lambda: hooked(torch.compile(Net(), backend="eager")),
    "compiled in place": compile_in_place,
    "compiled forward": compile_forward,
    "compiled function": lambda: torch.compile(lambda x: {"y": x * 2}, backend="eager"),
}


def run(model, x=X[:3]):
    if isinstance(model, torch.export.ExportedProgram):
        model = model.module()
    return model(x.clone())["y"].detach()


@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # which unflattening copies
@pytest.mark.parametrize("name", MODELS)
def test_a_model_runs_as_it_did(arrive, name):
    torch.testing.assert_close(arrive(MODELS[name], run), run(MODELS[name]()))


@pytest.mark.gpu
@pytest.mark.parametrize("name", MODELS)
def test_an_argument_runs_on_the_gpu_and_comes_back(solo, name):
    def task(model, x):
        return run(model, x), model

    got, returned = solo.submit(task, MODELS[name](), X[:3]).result()
    torch.testing.assert_close(got, run(MODELS[name]()))
    torch.testing.assert_close(run(returned), got)
    assert not torch.cuda.is_initialized()


@pytest.mark.filterwarnings("ignore:.*LeafSpec")  # which lowering copies
def test_a_program_that_has_made_both_trips_can_be_lowered_and_checks_its_inputs(on_cpu):
    program = on_cpu.submit(lambda program: program, export()).result()
    torch.testing.assert_close(run(program.run_decompositions()), run(Net()))
    with pytest.raises((AssertionError, RuntimeError), match="3"):
        run(program, torch.ones(2, 5))


@pytest.mark.filterwarnings("error:.*LeafSpec")
def test_an_exported_module_trains_with_its_optimizer(solo):
    def task(model, optimizer, x):
        model(x)["y"].sum().backward()
        optimizer.step()
        return run(model, x)

    def make():
        model = export().module()
        return model, torch.optim.SGD(model.parameters(), lr=0.01), X

    torch.testing.assert_close(solo.submit(task, *make()).result(), task(*make()))


@pytest.mark.parametrize("name", ["traced", "program", "exported", "compiled"])
def test_an_unchanged_global_would_not_be_sent_again(name):
    model = MODELS[name]()
    assert PickledCall(model, "it").data == PickledCall(model, "it").data


def test_a_long_graph_needs_no_deep_recursion(solo):
    def long(x):
        for _ in range(2000):
            x = x + 1
        return x

    assert solo.submit(fx.symbolic_trace(long), 0).result() == 2000


@pytest.mark.parametrize("name", ["program", "exported"])
def test_the_device_that_export_wrote_down_follows_an_argument(name):
    model, placement = MODELS[name](), DevicePlacement()
    placement.add_arguments([model])
    pickled = PickledValue(model, "it", placement.moving)
    assert all(id(leaf) in placement.moving for leaf in pickled.leaves if leaf.shape != X.shape)  # not the example
    specs, spans = lay_out(pickled.leaves)
    payload = decode.Payload(pickled.encoding, pickled.data, specs, (None,) * len(spans))
    got = decode.load(payload, [*map(decode.own_copy, encode.read_each(spans))], torch.device("meta"))
    assert [str(node.kwargs["device"]) for node in got.graph.nodes if node.name == "arange"] == ["meta"]
