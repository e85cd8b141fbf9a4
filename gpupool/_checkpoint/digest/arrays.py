"""The content of NumPy's and torch's values as plain facts and bytes, whatever their layout and device."""

import io
import itertools
import types
import zipfile
from typing import Any, NamedTuple

import numpy as np
import torch

from gpupool._checkpoint.digest.code import Named
from gpupool._internals import of_torch

# The first release hashed these tensors with the function that would rebuild them.
_COO = Named("gpupool._common.tensors", "_coo")
_COMPRESSED = Named("gpupool._common.tensors", "_compressed")
_MOVE = Named("gpupool._common.tensors", "_move")
_TORCHS_REDUCERS = (torch.Tensor.__reduce_ex__, torch.nn.Parameter.__reduce_ex__)


class Described(NamedTuple):
    """What a digester hashes for one value: `facts` as it would any tuple, and `data` as raw bytes."""

    facts: tuple[Any, ...]
    data: Any = b""
    # In place of the value's type, where that does not matter or differs between versions of NumPy.
    kind: str = ""


def raw_bytes(value: Any) -> Any:
    """A buffer of the elements of an array, or of a strided tensor on the CPU, in C order."""
    if not value.nbytes:
        return b""
    if isinstance(value, torch.Tensor):  # `.numpy()` refuses some dtypes, and would leave the tensor unresizable
        size = value.element_size()
        interface = {
            "version": 3,
            "data": (value.data_ptr(), True),
            "typestr": f"|V{size}",
            "shape": tuple(value.shape),
            "strides": tuple(stride * size for stride in value.stride()),
        }
        value = np.asarray(types.SimpleNamespace(__array_interface__=interface, owner=value))
    return np.ascontiguousarray(value).reshape(-1).view(np.uint8)


def describe(value: object) -> Described | None:
    """None for any other value, which then counts by its pickled state."""
    if isinstance(value, np.generic):
        return Described((np.asarray(value),), kind="scalar")
    if isinstance(value, np.dtype):
        return Described((str(value),), kind="dtype")
    if isinstance(value, np.memmap):
        return describe(np.asarray(value))
    if isinstance(value, np.ndarray):
        return _describe_array(value)
    if isinstance(value, torch.UntypedStorage):
        return Described((_as_tensor(value), None))
    if isinstance(value, torch.TypedStorage):
        return Described((_as_tensor(value._untyped_storage), value.dtype))
    if isinstance(value, torch.nn.Module | torch.jit.ScriptFunction):
        return _describe_code(value)
    if isinstance(value, torch.Tensor) and _leaves_storage_to_torch(type(value)):
        return _describe_tensor(value)
    return None


def _as_tensor(storage: torch.UntypedStorage) -> torch.Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _leaves_storage_to_torch(kind: type[torch.Tensor]) -> bool:
    return kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ and kind.__reduce_ex__ in _TORCHS_REDUCERS


def _describe_array(value: "np.ndarray[Any, Any]") -> Described:
    facts = str(value.dtype), value.shape, getattr(value, "__dict__", {})
    plain = np.asarray(value)
    if value.dtype.hasobject or value.dtype.kind not in "biufcmMSUV":
        return Described((*facts, plain.tolist()))
    if value.dtype.names:  # the padding between fields is no content
        return Described((*facts, [plain[name] for name in value.dtype.names]))
    return Described(facts, raw_bytes(plain))


def is_strided(tensor: torch.Tensor) -> bool:
    """Whether its bytes, dtype, shape and strides say all there is to say."""
    return (
        tensor.layout is torch.strided
        and (tensor.is_cpu or tensor.is_cuda)
        and not (tensor.is_quantized or tensor.is_nested)
        and (tensor.data_ptr() != 0 or not tensor._is_zerotensor())
    )


def _describe_tensor(value: torch.Tensor) -> Described:
    with of_torch.ignoring_subclasses():
        plain = value.detach()
        if not is_strided(plain):
            return Described(_parts_of_unstrided(plain.cpu() if plain.is_cuda else plain))
        grad = value.grad if value.is_leaf else None
        is_trainable = value.requires_grad and value.is_leaf
        facts = str(plain.dtype), tuple(plain.shape), plain.is_conj(), plain.is_neg(), grad, vars(value), is_trainable
        return Described(facts, raw_bytes(plain.cpu()))


def _parts_of_unstrided(tensor: Any) -> tuple[Any, ...]:
    layout = tensor.layout
    shape = () if tensor.is_nested else tuple(tensor.shape)
    if layout is torch.sparse_coo:
        return _COO, (tensor._indices(), tensor._values(), shape, tensor.is_coalesced())
    if layout in (torch.sparse_csr, torch.sparse_bsr):
        return _COMPRESSED, (tensor.crow_indices(), tensor.col_indices(), tensor.values(), shape, str(layout))
    if layout in (torch.sparse_csc, torch.sparse_bsc):
        return _COMPRESSED, (tensor.ccol_indices(), tensor.row_indices(), tensor.values(), shape, str(layout))
    if tensor.is_mkldnn:
        return torch.Tensor.to_mkldnn, (tensor.to_dense(),)
    if not (tensor.is_cpu or tensor.is_meta):
        return _MOVE, (tensor.cpu(), True)
    # A clone, because torch's own pickle takes a view's whole storage.
    return tuple(tensor.clone().__reduce_ex__(5)[:3])


def _describe_code(value: Any) -> Described | None:
    """TorchScript and parametrized modules, which refuse to be pickled."""
    if isinstance(value, torch.jit.ScriptFunction | torch.jit.ScriptModule):
        return Described(([*_script_files(value).values()],))
    return Described((vars(value),)) if torch.nn.utils.parametrize.is_parametrized(value) else None


def _script_files(script: Any) -> dict[str, bytes]:
    """Its archive has the constants and attributes too. The id is random, and the debug files have line numbers."""
    with zipfile.ZipFile(io.BytesIO(script.save_to_buffer(_extra_files={}))) as archive:
        names = [name for name in sorted(archive.namelist()) if "debug" not in name and "serialization_id" not in name]
        return {name: archive.read(name) for name in names}


def _with_sorted_constants(source: bytes) -> list[bytes]:
    """TorchScript lists a class's constants in the order of a set."""
    groups = itertools.groupby(source.splitlines(), key=lambda line: b" : Final[" in line)
    return [line for are_constants, lines in groups for line in (sorted(lines) if are_constants else lines)]


def stable_state(value: Any) -> tuple[Any, ...] | None:
    """For format 2: what stands for one of torch's objects whose pickle has too little, or differs between runs."""
    if isinstance(value, torch.Tensor):
        hooks = [*(value._backward_hooks or {}).values()] if value.is_leaf else []
        return (hooks, value.detach(), value.grad, vars(value)) if hooks else None
    if isinstance(value, torch.autocast):  # each use leaves the modes that it found
        return ({name: field for name, field in vars(value).items() if not name.startswith("prev")},)
    if isinstance(value, torch.optim.Optimizer):
        # Its private attributes are caches and marks of use, and `step` is a scheduler's wrapper.
        public = {name: field for name, field in vars(value).items() if name[0] != "_" and name != "step"}
        return public, _hooks_in_order(vars(value))
    if isinstance(value, torch.jit.ScriptModule):
        files = _script_files(value).items()
        return tuple(_with_sorted_constants(data) if name.endswith(".py") else data for name, data in files)
    if isinstance(value, torch.nn.Module) and (hooks_by_name := _hooks_in_order(vars(value))):
        is_parametrized = torch.nn.utils.parametrize.is_parametrized(value)
        state = vars(value) if is_parametrized else value.__getstate__()  # type: ignore[no-untyped-call]
        return (state | hooks_by_name if isinstance(state, dict) else state,)
    if isinstance(value, of_torch.ScriptMethod):
        return of_torch.owner_of(value), value.name
    if isinstance(value, of_torch.OPERATOR_TYPES):
        return (str(value),)
    return None


def hook_tables(attributes: dict[str, Any]) -> dict[str, dict[int, Any]]:
    """Of the attributes of a module or an optimizer, the dicts of hooks that are not empty."""
    return {
        name: table
        for name, table in attributes.items()
        if name[0] == "_" and "_hooks" in name and isinstance(table, dict) and table
        if all(type(number) is int for number in table)
    }


def _hooks_in_order(attributes: dict[str, Any]) -> dict[str, Any]:
    """A hook's own number counts all the hooks that the process has made, so its rank stands for it."""
    tables = hook_tables(attributes)
    numbers = sorted({number for table in tables.values() for number in table})
    return {name: [(numbers.index(number), hook) for number, hook in table.items()] for name, table in tables.items()}
