"""The reducers for libraries' classes and their subclasses. They are listed by name, so that none need be imported."""

import copyreg
from collections.abc import Callable, Container
from typing import Any, NoReturn, Protocol

from gpupool._errors import TransferError
from gpupool._internals import of_libraries, of_torch
from gpupool._serialize.reducers import (
    arrow_reducer,
    file_reducers,
    graph_reducers,
    optimizer_reducer,
    other_reducers,
    pipelines,
    triton_reducer,
)


class Pickler(Protocol):
    """What a reducer may ask of the pickler."""

    moving: Container[int]

    def has_name(self, obj: Any) -> bool: ...

    def can_pickle(self, value: object) -> bool: ...


Reducer = Callable[[Any, Pickler], Any]


def _refuse_future() -> NoReturn:
    raise TransferError("a Future stays in its own process. Pass its result, future.result(), in its place.")


# By a class's name: its top-level package, and its reducer.
_REDUCERS: dict[str, tuple[str, Reducer]] = {
    "Array": ("pyarrow", lambda obj, _: arrow_reducer.reduce_array(obj)),
    "BZ2File": ("bz2", lambda obj, _: file_reducers.reduce_compressed(obj)),
    "DynamoConfigPatchProxy": ("torch", lambda obj, _: (of_torch.config_patch, (obj.changes,))),
    "ExportedProgram": ("torch", lambda obj, p: graph_reducers.reduce_exported_program(obj, id(obj) in p.moving)),
    "Future": ("concurrent", lambda *_: _refuse_future()),
    "Graph": ("torch", lambda obj, p: graph_reducers.reduce_graph(obj, p.moving)),
    "GraphModule": ("torch", lambda obj, _: graph_reducers.reduce_graph_module(obj)),
    "GzipFile": ("gzip", lambda obj, _: file_reducers.reduce_gzip(obj)),
    "HigherOrderOperator": ("torch", lambda obj, _: other_reducers.reduce_higher_order_operator(obj)),
    "JITCallable": ("triton", lambda obj, p: triton_reducer.reduce_kernel(obj, p.has_name)),
    "JITFunction": ("triton", lambda obj, p: triton_reducer.reduce_kernel(obj, p.has_name)),
    "LeafSpec": ("torch", lambda *_: (of_torch.leaf_spec, ())),
    "LZMAFile": ("lzma", lambda obj, _: file_reducers.reduce_compressed(obj)),
    "Node": ("torch", lambda obj, _: graph_reducers.reduce_node(obj)),
    "OptimizedModule": ("torch", lambda obj, _: graph_reducers.reduce_compiled_module(obj)),
    "Optimizer": ("torch", lambda obj, p: optimizer_reducer.reduce_optimizer(obj, p.can_pickle)),
    "Pipeline": ("transformers", lambda obj, _: pipelines.reduce_pipeline(obj)),
    "ValidateCallWrapper": ("pydantic", lambda obj, _: of_libraries.reduce_validated_call(obj)),
    "ZipFile": ("zipfile", lambda obj, _: file_reducers.reduce_zip(obj)),
    "ZstdFile": ("compression", lambda obj, _: file_reducers.reduce_compressed(obj)),
}


def reducer_for(kind: type) -> Reducer | None:
    """None if no base of the class is listed, or it has its own way to pickle."""
    for base in kind.__mro__:
        if base.__name__ in _REDUCERS:
            package, reducer = _REDUCERS[base.__name__]
            if base.__module__.partition(".")[0] == package and _pickles_as(kind, base):
                return reducer
    return None


def _pickles_as(kind: type, base: type) -> bool:
    inherits = kind.__reduce__ is base.__reduce__ and kind.__reduce_ex__ is base.__reduce_ex__
    return inherits and kind not in copyreg.dispatch_table
