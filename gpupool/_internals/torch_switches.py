"""How to read and write each of torch's settings. The public ways cost several times as much, for every task.

They have run on torch 2.13. None of them initialises CUDA, and those that this torch lacks are left out.
"""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from gpupool._internals import torch_setters
from gpupool._internals.switches import Library, Probe, Switch, entry, probe

_torch: Any = torch
_C = _torch._C

INFERENCE_MODE = "torch.inference_mode"
_TF32_VARIABLE = "TORCH_ALLOW_TF32_CUBLAS_OVERRIDE"
_HAS_FINER_PRECISIONS = hasattr(_C, "_get_fp32_precision_getter")

# A switch, and the probe that notices its change, unless another's does.
_Row = tuple[Switch, Probe | None]


def _row(
    name: str, default: Any, read: Callable[..., Any], write: Callable[..., object], *key: str, **more: Any
) -> _Row:
    switch = Switch(f"torch.{name}", default, functools.partial(read, *key), functools.partial(write, *key), **more)
    return switch, probe(read, *key)


def _thread_modes() -> Iterator[_Row]:
    row = functools.partial(_row, is_mode=True, is_per_thread=True)
    yield row("inference_mode", False, torch.is_inference_mode_enabled, lambda on: None)  # it can only be entered
    yield row("grad_enabled", True, torch.is_grad_enabled, _C._set_grad_enabled)
    for kind, dtype in ("cuda", torch.float16), ("cpu", torch.bfloat16):
        switch, its_probe = row(f"autocast.{kind}", False, torch.is_autocast_enabled, torch.set_autocast_enabled, kind)
        yield switch, probe(torch.is_autocast_enabled) if kind == "cuda" else its_probe  # quicker with no argument
        yield row(f"autocast.{kind}_dtype", dtype, torch.get_autocast_dtype, torch.set_autocast_dtype, kind)
    cache = torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled
    yield row("autocast.cache", True, *cache, decides_results=False)


def _process_modes() -> Iterator[_Row]:
    is_on, only_warns = _C._get_deterministic_algorithms, _C._get_deterministic_algorithms_warn_only
    write = _C._set_deterministic_algorithms
    row = functools.partial(_row, is_mode=True)
    yield row("default_dtype", torch.float32, torch.get_default_dtype, torch.set_default_dtype)
    yield row("deterministic", False, is_on, lambda on: write(on, warn_only=only_warns()))
    row = functools.partial(row, decides_results=False)
    yield row("deterministic.warn_only", False, only_warns, lambda on: write(is_on(), warn_only=on))
    yield row("detect_anomaly", False, torch.is_anomaly_enabled, torch.set_anomaly_enabled)


def _cudnn_modes() -> Iterator[_Row]:
    row = functools.partial(_row, is_mode=True)
    yield row("cudnn.deterministic", False, _C._get_cudnn_deterministic, _C._set_cudnn_deterministic)
    yield row("cudnn.benchmark", False, _C._get_cudnn_benchmark, _C._set_cudnn_benchmark, decides_results=False)


def _older_precision(name: str, default: Any, read: Callable[[], Any], write: Callable[[Any], object]) -> _Row:
    """It refuses to be read once the finer switches contradict it. Writing it moves them, so their probes serve."""

    def tolerant_read() -> Any:
        try:
            return read()
        except RuntimeError:
            return None

    def tolerant_write(value: Any) -> None:
        if value is not None:
            write(value)

    switch = Switch(f"torch.{name}", default, tolerant_read, tolerant_write, is_mode=True, variable=_TF32_VARIABLE)
    return switch, None if _HAS_FINER_PRECISIONS else probe(read)


def _precisions() -> Iterator[_Row]:
    """From the coarsest, since each moves those below it."""
    matmul = _C._get_float32_matmul_precision, _C._set_float32_matmul_precision
    yield _older_precision("float32_matmul_precision", "highest", *matmul)
    yield _older_precision("cudnn.allow_tf32", True, _C._get_cudnn_allow_tf32, _C._set_cudnn_allow_tf32)
    if not _HAS_FINER_PRECISIONS:
        return
    finer = _C._get_fp32_precision_getter, _C._set_fp32_precision_setter
    for key in ("generic", "all"), *itertools.product(("cuda", "mkldnn"), ("all", "matmul", "conv", "rnn")):
        default = "tf32" if key in (("cuda", "conv"), ("cuda", "rnn")) else "none"
        name = ".".join(["fp32_precision", *key])
        alike = ("ieee",) if default == "none" else ()
        switch, its_probe = _row(name, default, *finer, *key, is_mode=True, variable=_TF32_VARIABLE, like_default=alike)
        yield switch, None if "all" in key else its_probe  # an operation's switch shows what it inherits


# A name, the default, and what follows `_get_` in `torch._C`.
_BACKEND_FLAGS = [
    ("sdp.flash", True, "flash_sdp_enabled"),
    ("sdp.mem_efficient", True, "mem_efficient_sdp_enabled"),
    ("sdp.math", True, "math_sdp_enabled"),
    ("sdp.cudnn", True, "cudnn_sdp_enabled"),
    ("sdp.overrideable", True, "overrideable_sdp_enabled"),
    ("sdp.math_reduction", False, "math_sdp_allow_fp16_bf16_reduction"),
    ("matmul.fp16_accumulation", False, "cublas_allow_fp16_accumulation"),
    ("cudnn.enabled", True, "cudnn_enabled"),
    ("cudnn.depthwise_kernel", "auto", "cudnn_depthwise_kernel"),
    ("miopen.immediate", False, "miopen_immediate"),
    ("mkldnn.enabled", True, "mkldnn_enabled"),
    ("mkldnn.deterministic", False, "mkldnn_deterministic"),
    ("nnpack.enabled", True, "nnpack_enabled"),
    ("deterministic.fill_memory", True, "deterministic_fill_uninitialized_memory"),
]


def _backends() -> Iterator[_Row]:
    for name, default, getter in _BACKEND_FLAGS:
        kernel = getter.removesuffix("_sdp_enabled")
        setter = getter if kernel == getter else f"sdp_use_{kernel}"
        if hasattr(_C, f"_get_{getter}"):
            yield _row(name, default, getattr(_C, f"_get_{getter}"), getattr(_C, f"_set_{setter}"))
    yield _reduction("fp16")
    yield _reduction("bf16")

    x86, onednn, none = 4, 3, 0
    engine = next((engine for engine in (x86, onednn) if engine in _C._supported_qengines()), none)
    yield _row("quantized.engine", engine, _C._get_qengine, lambda engine: engine == none or _C._set_qengine(engine))


def _attention() -> Iterator[_Row]:
    if hasattr(_C, "_get_sdp_priority_order"):
        order = _AttentionOrder()
        yield Switch("torch.sdp.priority", None, order.read, order.write), probe(_C._get_sdp_priority_order)
    mha = vars(torch.backends.mha)
    yield entry("torch.mha.fastpath", True, mha, "_is_fastpath_enabled"), probe(mha.get, "_is_fastpath_enabled")


def _reduction(dtype: str) -> _Row:
    """Newer versions have a pair in place of the flag. Its second half allows split-K."""
    read = getattr(_C, f"_get_cublas_allow_{dtype}_reduced_precision_reduction")
    write = getattr(_C, f"_set_cublas_allow_{dtype}_reduced_precision_reduction")
    if isinstance(read(), tuple):
        return _row(f"matmul.{dtype}_reduction", (True, True), read, lambda pair: write(*pair))
    return _row(f"matmul.{dtype}_reduction", True, read, write)


class _AttentionOrder:
    """The priority of the attention kernels, or None where it is torch's own choice.

    From Hopper on, torch puts cuDNN first at a process's first attention. That is nobody's setting, and must stay.
    """

    def __init__(self) -> None:
        self._torchs_choice = [1, 2, 0, 3, 4]

    def read(self) -> tuple[int, ...] | None:
        order = _C._get_sdp_priority_order()
        is_reordered = order[:4] == [3, 1, 2, 0] and _torch.cuda.is_initialized()
        if order[:4] == [1, 2, 0, 3] or (is_reordered and torch.cuda.get_device_capability() >= (9, 0)):
            self._torchs_choice = order
            return None
        return tuple(order)

    def write(self, order: tuple[int, ...] | None) -> None:
        _C._set_sdp_priority_order(list(order or self._torchs_choice))


def _cuda_backends() -> Iterator[_Row]:
    if hasattr(_C, "_cuda_get_cudnn_benchmark_limit"):
        limit = _C._cuda_get_cudnn_benchmark_limit, _C._cuda_set_cudnn_benchmark_limit
        yield _row("cudnn.benchmark_limit", 10, *limit, decides_results=False)
    if torch.version.cuda or torch.version.hip:
        yield _preferred("linalg", "Default", "TORCH_LINALG_PREFER_CUSOLVER")
    if torch.version.cuda:  # on ROCm, reading it starts the GPU's runtime
        default = _C._get_blas_default_backend().name if hasattr(_C, "_get_blas_default_backend") else "Cublas"
        yield _preferred("blas", default, "TORCH_BLAS_PREFER_CUBLASLT")


def _preferred(kind: str, default: str, variable: str) -> _Row:
    read = getattr(_C, f"_get_{kind}_preferred_backend")
    write = getattr(_C, f"_set_{kind}_preferred_backend")
    members = type(read()).__members__
    name = f"torch.preferred_{kind}_library"
    switch = Switch(name, default, lambda: read().name, lambda name: write(members[name]), variable=variable)
    return switch, probe(read)


def _probes_of(rows: list[_Row]) -> list[Probe]:
    return [its_probe for _, its_probe in rows if its_probe is not None]


def of_torch(module: Any) -> Library:
    torch_setters.wrap_all()
    polled = [*_thread_modes(), *_process_modes(), *_attention()]
    flags = [*_cudnn_modes(), *_precisions(), *_backends(), *_cuda_backends()]
    printing = _torch._tensor_str.PRINT_OPTS
    # The dataclass has its defaults as class attributes.
    print_options = [
        entry(f"torch.print.{key}", getattr(type(printing), key), vars(printing), key, decides_results=False)
        for key in vars(printing)
    ]
    switches = [switch for switch, _ in polled + flags] + print_options
    probes = [*_probes_of(polled), torch_setters.after_each_set(_probes_of(flags))]
    return Library(switches, probes, [itertools.repeat(vars(printing))])


def of_opt_einsum(module: Any) -> Library:
    """The module wraps another. Its `flags()` sets the inner one's globals, and an assignment hides those."""
    outer, inner = vars(module), vars(module.m)

    def write(key: str, value: Any) -> None:
        outer.pop(key, None)
        inner[key] = value

    defaults = {"enabled": True, "strategy": "auto"} if module.is_available() else {}
    switches = []
    for key, default in defaults.items():
        access = functools.partial(getattr, module, key), functools.partial(write, key)
        switches.append(Switch(f"torch.opt_einsum.{key}", default, *access))
    return Library(switches, [probe(holder.get, key) for key in defaults for holder in (outer, inner)])
