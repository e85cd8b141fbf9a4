"""Models that torch has traced, exported or compiled.

Torch pickles an fx graph as source text and traces that again, which fails for an exported one, and drops the
module's hooks and class. Here a graph travels as its list of nodes.
"""

import copy
import dataclasses
import io
import weakref
from collections.abc import Container
from typing import Any, NamedTuple

import torch
from torch import fx

from gpupool._internals import of_torch
from gpupool._serialize import decode
from gpupool._serialize.reducers import device_records, hook_reducers

_PLAIN = (type(None), bool, int, float, str, type, torch.dtype)


# fx.


@dataclasses.dataclass(slots=True)
class _Input:
    """Stands for a node among another's arguments. It is no tuple, which fx would look into."""

    name: str


def reduce_graph(graph: object, moving: Container[int]) -> Any:
    if not isinstance(graph, fx.Graph):  # TorchScript has a class of that name too
        return NotImplemented
    is_moving = id(graph.owning_module) in moving

    def argument(value: Any) -> Any:
        return _Input(value.name) if isinstance(value, fx.Node) else value

    def operand(value: Any) -> Any:
        """An operator's device is the one that the model was on when it was traced."""
        return device_records.on_arrival(value) if device_records.will_change(value, is_moving) else argument(value)

    nodes = []
    for node in graph.nodes:
        convert = operand if isinstance(node.target, of_torch.OPERATOR_TYPES) else argument
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), convert)
        nodes.append((node.op, node.target, args, kwargs, node.name, node.type, _plain_entries(node.meta)))
    return fx.Graph, (), (nodes, of_torch.graph_attributes(graph)), None, None, _fill_graph


def _fill_graph(graph: fx.Graph, parts: tuple[list[Any], dict[str, Any]]) -> None:
    nodes, attributes = parts
    made: dict[str, fx.Node] = {}

    def link(value: Any) -> Any:
        return made[value.name] if type(value) is _Input else value

    for op, target, args, kwargs, name, annotation, meta in nodes:
        args, kwargs = fx.node.map_aggregate((args, kwargs), link)
        made[name] = graph.create_node(op, target, args, kwargs, name, annotation)
        made[name].meta.update(meta)
    vars(graph).update(attributes)


def reduce_node(node: object) -> Any:
    """For one that is held outside its graph, as an unflattened module holds its inputs."""
    return (_node, (node.graph, node.name)) if isinstance(node, fx.Node) else NotImplemented


def _node(graph: fx.Graph, name: str) -> fx.Node | None:
    """None for one that has been erased."""
    return next((node for node in graph.nodes if node.name == name), None)


def _is_plain(value: object) -> bool:
    if isinstance(value, dict):
        return all(map(_is_plain, value.items()))
    return all(map(_is_plain, value)) if isinstance(value, tuple | list) else isinstance(value, _PLAIN)


def _plain_entries(meta: dict[str, Any]) -> dict[str, Any]:
    """The rest is what tracing left: fake tensors and symbols, which belong to their process."""
    return {key: value for key, value in meta.items() if _is_plain(value)}


def reduce_graph_module(module: fx.GraphModule) -> Any:
    # Each has a class of its own, which `__new__` makes, to hold its `forward`.
    kind = next(base for base in type(module).__mro__ if not base.__qualname__.endswith(".GraphModuleImpl"))
    state = dict(vars(module), meta=_plain_entries(module.meta), shape_env=None)
    return _blank_module, (kind, type(module).__name__), state, None, None, _fill_module


def _blank_module(kind: Any, name: str) -> Any:
    module = kind.__new__(kind)
    type(module).__name__ = name
    return module


def _fill_module(module: fx.GraphModule, state: dict[str, Any]) -> None:
    vars(module).update(state)
    module.graph = module.graph  # which generates `forward`


# torch.export.


class _Archive(NamedTuple):
    code: list[str]
    data: bytes


# Saving is slow, and a global is pickled at every call.
_archives: "weakref.WeakKeyDictionary[Any, _Archive]" = weakref.WeakKeyDictionary()


def reduce_exported_program(program: Any, moving: bool) -> Any:
    """Its graph needs its fake tensors, which only torch's archive restores. Its real tensors travel beside that."""
    graphs = [module for module in program.graph_module.modules() if isinstance(module, fx.GraphModule)]
    code = [module.code for module in graphs]
    archive = _archives.get(program)
    if archive is None or archive.code != code:
        archive = _archives[program] = _Archive(code, _save_for_cpu(program))
    moving = moving or _is_on_gpu(program)
    # The archive names the classes of inputs and outputs, so their modules must be imported before it is read.
    return _exported_program, (tuple(program.call_spec), archive.data, of_torch.exported_tensors(program), moving)


def _is_on_gpu(program: Any) -> bool:
    values = [node.meta.get("val") for node in program.graph.nodes]
    return any(isinstance(value, torch.Tensor) and value.is_cuda for value in values)


def _save_for_cpu(program: Any) -> bytes:
    """To load even a fake tensor of a GPU would start CUDA in the caller."""
    archive = _save_without_weights(program)
    return _save_without_weights(_load(archive, decode.CPU)) if _is_on_gpu(program) else archive


def _save_without_weights(program: Any) -> bytes:
    def stand_in(value: Any) -> Any:
        if isinstance(value, torch.nn.Parameter):
            return torch.nn.Parameter(torch.zeros(1))
        return torch.zeros(1) if isinstance(value, torch.Tensor) else value

    light = copy.copy(program)
    weights = {name: stand_in(value) for name, value in program.state_dict.items()}
    constants = {name: stand_in(value) for name, value in program.constants.items()}
    of_torch.set_exported_tensors(light, (weights, constants, ((), {})))
    file = io.BytesIO()
    torch.export.save(light, file)
    return file.getvalue()


def _load(archive: bytes, device: torch.device | None) -> Any:
    from torch.export.passes import move_to_device_pass  # slow to import

    program = torch.export.load(io.BytesIO(archive))
    return program if device is None else move_to_device_pass(program, device)


def _exported_program(_call_spec: object, archive: bytes, tensors: Any, moving: bool) -> Any:
    # It moves while it has only stand-ins, since that replaces each weight, and the real ones may be an optimizer's.
    program = _load(archive, decode.target_device() if moving else None)
    of_torch.set_exported_tensors(program, tensors)
    return program


# torch.compile.


def reduce_compiled_module(module: torch.nn.Module) -> Any:
    """Torch's own pickle drops the hooks on the wrapper."""
    return *module.__reduce__()[:2], hook_reducers.hooks_of(module), None, None, _add_attributes


def _add_attributes(obj: object, attributes: dict[str, Any]) -> None:
    vars(obj).update(attributes)
