"""A call carries the caller's settings, and nothing that a task sets outlives it."""

import contextlib
import functools
import gc
import importlib.util
import os
import sys
import threading
import types
import warnings

import numpy as np
import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from gpupool import per_worker
from gpupool._code import settings
from gpupool._code.settings.table import LIBRARIES
from gpupool._code.settings.watcher import watch
from tests.support.scripts import run_script
from tests.support.skips import not_on_windows
from tests.support.tasks import throw

pytestmark = pytest.mark.contract

# Each is a way to read a mode, a way to set it, and a value that is not torch's default.
MODES = {
    "grad": (lambda: torch.is_grad_enabled(), lambda on: torch.set_grad_enabled(on), False),
    "autocast": (
        lambda: torch.is_autocast_enabled("cpu"),
        lambda on: torch.set_autocast_enabled("cpu", on),
        True,
    ),
    "dtype": (lambda: torch.ones(1).dtype, lambda dtype: torch.set_default_dtype(dtype), torch.float64),
    "matmul": (torch.get_float32_matmul_precision, torch.set_float32_matmul_precision, "medium"),
    "determinism": (torch.are_deterministic_algorithms_enabled, torch.use_deterministic_algorithms, True),
}


def setting(module, read, write, unusual):
    """From an expression, and a statement that sets `value`. Both call the module `m`, and import it when they run."""
    return pytest.param(
        lambda: eval(read, {"m": library(module)}),
        lambda value: exec(write, {"m": library(module), "value": value}),
        unusual,
        id=f"{module}: {read}",
        marks=pytest.mark.skipif(not importlib.util.find_spec(module.partition(".")[0]), reason=f"needs {module}"),
    )


def library(name):
    return importlib.import_module(name)


def attribute(module, name, unusual):
    return setting(module, f"m.{name}", f"m.{name} = value", unusual)


SETTINGS = [
    *[pytest.param(*row, id=name) for name, row in MODES.items()],
    setting("torch.backends.cuda", "m.flash_sdp_enabled()", "m.enable_flash_sdp(value)", False),
    setting("torch.backends.mha", "m.get_fastpath_enabled()", "m.set_fastpath_enabled(value)", False),
    attribute("torch.backends.cuda", "matmul.allow_bf16_reduced_precision_reduction", False),
    attribute("torch.backends.cuda", "matmul.allow_tf32", True),
    attribute("torch.utils.deterministic", "fill_uninitialized_memory", False),
    attribute("torch.backends.cudnn", "benchmark", True),
    attribute("torch.backends.cudnn", "enabled", False),
    attribute("torch.backends.cudnn", "allow_tf32", False),
    attribute("torch.backends.mkldnn", "enabled", False),
    setting("torch", "len(str(m.tensor(0.5))) - 10", "m.set_printoptions(precision=value)", 2),
    setting("numpy", "m.geterr()['divide']", "m.seterr(divide=value)", "raise"),
    setting("numpy", "m.get_printoptions()['precision']", "m.set_printoptions(precision=value)", 2),
    setting("sklearn", "m.get_config()['transform_output']", "m.set_config(transform_output=value)", "pandas"),
    attribute("pandas", "options.display.precision", 2),
    attribute("pandas", "options.mode.string_storage", "python"),
    attribute("PIL.Image", "MAX_IMAGE_PIXELS", None),
    attribute("PIL.ImageFile", "LOAD_TRUNCATED_IMAGES", True),
    setting("jax", "m.config.jax_enable_x64", "m.config.update('jax_enable_x64', value)", True),
    setting("jax", "m.config.jax_debug_nans", "m.config.update('jax_debug_nans', value)", True),
]
modes = pytest.mark.parametrize(("read", "write", "unusual"), SETTINGS)


@pytest.fixture(autouse=True)
def settings_put_back():
    before = watch.snapshot()
    yield
    watch.write(before.values)


@contextlib.contextmanager
def mode(read, write, value):
    before = read()
    write(value)
    try:
        yield
    finally:
        write(before)


@modes
def test_a_call_carries_the_mode_that_it_was_made_in(solo, read, write, unusual):
    with mode(read, write, unusual):
        inside = solo.submit(read)
        lazy = solo.map(lambda _: read(), range(4), buffersize=1)
    outside = solo.submit(read)
    assert [inside.result(), *lazy] == [unusual] * 5
    assert outside.result() == read() != unusual


@modes
def test_what_a_task_sets_ends_with_it(solo, read, write, unusual):
    def set_and_fail():
        write(unusual)
        throw(KeyError())

    assert list(solo.map(lambda _: (read(), write(unusual))[0], range(4))) == [read()] * 4
    assert isinstance(solo.submit(set_and_fail).exception(), KeyError)
    assert solo.submit(read).result() == read()


def test_what_the_initializer_sets_stays(new_pool):
    reads, writes, unusual = zip(*MODES.values(), strict=True)
    usual = [read() for read in reads]

    def write_all(values):
        for write, value in zip(writes, values, strict=True):
            write(value)

    executor = new_pool(initializer=functools.partial(write_all, unusual))
    for _ in range(2):
        assert executor.submit(lambda: tuple(read() for read in reads)).result() == unusual
        executor.submit(write_all, usual).result()


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_no_graph_is_built_where_the_caller_builds_none(solo, context):
    with context():
        results = solo.map(lambda x: (x * 2).requires_grad, [torch.ones(1, requires_grad=True)])
    assert list(results) == [False]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_carries_its_dtype(solo, dtype):
    with torch.autocast("cpu", dtype=dtype):
        future = solo.submit(lambda: torch.ones(2, 2) @ torch.ones(2, 2))
    assert future.result().dtype == dtype


def test_autocast_does_not_remember_the_weights_of_an_earlier_task(solo):
    def task(_):
        output = torch.nn.functional.linear(torch.ones(1, 1), weight).item()
        weight.data += 1
        return output

    weight = torch.nn.Parameter(torch.ones(1, 1))
    with torch.autocast("cpu"):
        assert list(solo.map(task, range(3))) == [1, 2, 3]


def test_seeds_do_not_travel(solo):
    draws = set()
    for _ in range(2):
        torch.manual_seed(0)
        draws.add(tuple(solo.submit(torch.rand, 4).result().tolist()))
    assert len(draws | {tuple(torch.rand(4).tolist())}) == 3


def test_the_default_device_does_not_travel(solo):
    x = torch.arange(6).view(2, 3).T
    with torch.device("meta"):
        device, got = solo.submit(lambda x: (torch.ones(1).device.type, x), x).result()
    assert device == "cpu"
    assert torch.equal(got, x)


def other_value(name, default):
    by_ending = {
        "default_dtype": torch.float64,
        "cuda_dtype": torch.bfloat16,
        "cpu_dtype": torch.float16,
        "float32_matmul_precision": "high",
        "_reduction": (False, True) if isinstance(default, tuple) else not default,
        "priority": (0, 1, 2, 3, 4),
        "depthwise_kernel": "native",
        "engine": 2,
        "strategy": "greedy",
        "linalg_library": "Cusolver",
        "blas_library": "Cublaslt" if default == "Cublas" else "Cublas",
    }
    known = [value for ending, value in by_ending.items() if name.endswith(ending)]
    if known or isinstance(default, str):
        return known[0] if known else "ieee"
    return not default if isinstance(default, bool | None) else default + 1


@pytest.mark.not_on_ray("the node may have another build of torch")
@not_on_windows("its builds refuse some of these values")
def test_every_switch_of_torch_is_noticed_travels_and_is_put_back(solo):
    def read_then_write(name, value):
        from gpupool._code.settings.watcher import watch

        found = watch.switches[name].read()
        watch.switches[name].write(value)
        return found

    before = watch.snapshot().values
    names = [name for name in before if name.startswith("torch.") and name != "torch.inference_mode"]
    assert len(names) > 30
    for name in names:
        switch = watch.switches[name]
        unusual = other_value(name, switch.default)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", UserWarning)  # some are experimental
            switch.write(unusual)
            inside = solo.submit(read_then_write, name, unusual)
            watch.write(before)
            after = [solo.submit(read_then_write, name, unusual) for _ in range(2)]
            assert (name, [future.result() for future in (inside, *after)]) == (name, [unusual, *[before[name]] * 2])


def test_torch_keeps_no_setter_of_a_flag_that_would_go_unnoticed():
    watch.snapshot()
    setters = [value.__wrapped__ for value in vars(torch._C).values() if hasattr(value, "__wrapped__")]
    assert torch._C._set_sdp_use_flash.__wrapped__ in setters
    holders = set(map(id, gc.get_referrers(*setters)))
    modules = [module for module in list(sys.modules.values()) if type(module) is types.ModuleType]
    assert [module.__name__ for module in modules if id(vars(module)) in holders] == []


@pytest.mark.skipif(torch.__version__ < "2.7", reason="older compilers refuse sdpa_kernel")
def test_a_function_that_sets_flags_compiles_whole(on_cpu):
    def attend(x):
        with sdpa_kernel(SDPBackend.MATH):
            return torch.nn.functional.scaled_dot_product_attention(x, x, x)

    x = torch.rand(1, 2, 4, 8)
    compiled = on_cpu.submit(lambda: torch.compile(attend, backend="eager", fullgraph=True)(x))
    assert torch.equal(compiled.result(), attend(x))


def test_an_attention_back_end_goes_there_and_back(solo):
    assert solo.submit(lambda backend: [backend, SDPBackend], SDPBackend.MATH).result() == [SDPBackend.MATH, SDPBackend]


def test_sdpa_kernel_chooses_the_tasks_kernel(solo):
    def kernels():
        cuda = torch.backends.cuda
        return cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled(), cuda.math_sdp_enabled()

    with sdpa_kernel(SDPBackend.MATH):
        assert solo.submit(kernels).result() == (False, False, True)
    assert solo.submit(kernels).result() == (True, True, True)


@pytest.mark.gpu
def test_the_order_that_torch_gives_its_attention_kernels_stays(new_pool):
    def attend():
        x = torch.ones(1, 2, 64, 64, dtype=torch.float16, device="cuda")
        torch.nn.functional.scaled_dot_product_attention(x, x, x)
        return torch._C._get_sdp_priority_order()

    executor = new_pool(devices=None)
    first = executor.submit(attend).result()
    with sdpa_kernel([SDPBackend.MATH, SDPBackend.FLASH_ATTENTION], set_priority=True):
        assert executor.submit(attend).result()[0] == int(SDPBackend.MATH)
    assert executor.submit(attend).result() == first


def test_jax_computes_as_in_the_callers_block_and_a_stream_keeps_its_own(solo):
    jax = pytest.importorskip("jax", "0.8")

    def dtype():
        with jax.default_device(jax.devices("cpu")[0]):
            return jax.numpy.ones(1).dtype.name

    def produce():
        with jax.enable_x64(True):
            yield dtype()
            yield dtype()
        yield dtype()

    solo.submit(lambda: jax.config.update("jax_platforms", "cpu")).result()
    with jax.enable_x64(True), jax.default_matmul_precision("highest"):
        future = solo.submit(lambda: (dtype(), jax.config.jax_default_matmul_precision))
    assert future.result() == ("float64", "highest")
    seen = [(item, solo.submit(dtype).result()) for item in solo.stream(produce, buffersize=1)]
    assert seen == [("float64", "float32"), ("float64", "float32"), ("float32", "float32")]


def test_a_function_in_a_setting_travels_and_one_that_cannot_gets_a_warning(solo, notices):
    lock = threading.Lock()
    with np.printoptions(formatter={"int": lambda number: "x"}, linewidth=20):
        assert solo.submit(lambda: str(np.arange(2))).result() == "[x x]"
    with np.printoptions(formatter={"int": lambda number: str(lock)}):
        assert [solo.submit(lambda: str(np.arange(2))).result() for _ in range(2)] == ["[0 1]"] * 2
    assert len(notices("numpy.print.formatter", "initializer")) == 1


def test_a_library_is_not_imported_for_its_settings_and_gets_them_when_a_task_imports_it(new_pool, monkeypatch):
    monkeypatch.setattr(pytest.importorskip("PIL.Image"), "MAX_IMAGE_PIXELS", 7)

    def task():
        was_imported = "PIL.Image" in sys.modules
        from PIL import Image, ImageFile

        found = was_imported, Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES
        Image.MAX_IMAGE_PIXELS, ImageFile.LOAD_TRUNCATED_IMAGES = 8, True
        return found

    executor = new_pool()
    assert [executor.submit(task).result() for _ in range(2)] == [(False, 7, False), (True, 7, False)]


def test_the_initializers_setting_stands_until_the_caller_chooses_another(new_pool):
    with np.errstate(divide="raise"):
        executor = new_pool(initializer=lambda: np.seterr(divide="ignore"))
        assert executor.submit(np.geterr).result()["divide"] == "ignore"
    with np.errstate(divide="print"):
        assert executor.submit(np.geterr).result()["divide"] == "print"
    assert executor.submit(np.geterr).result()["divide"] == "ignore"


def test_what_runs_once_in_a_worker_sets_it_for_every_task(new_pool, new_module):
    name = new_module("import numpy, torch; numpy.seterr(divide='ignore'); torch.set_grad_enabled(False)").name
    load = per_worker(lambda: torch.backends.cuda.enable_flash_sdp(False))

    def task():
        was_grad_enabled, under = torch.is_grad_enabled(), np.seterr(under="raise")["under"]
        importlib.import_module(name)
        load()
        return was_grad_enabled, under, np.geterr()["divide"], torch.backends.cuda.flash_sdp_enabled()

    executor = new_pool()
    assert [executor.submit(task).result() for _ in range(2)] == [(True, "ignore", "ignore", False)] * 2


def test_importing_the_callers_module_does_not_bring_back_a_setting_that_the_caller_has_undone(solo, new_module):
    source = "import numpy\nnumpy.seterr(divide='ignore')\ndef read(): return numpy.geterr()['divide']"
    with np.errstate():
        module = new_module(source).load()
    assert [solo.submit(module.read).result() for _ in range(2)] == ["warn"] * 2


def test_non_default_names_what_decides_a_result():
    before = settings.non_default()
    torch.set_default_dtype(torch.float64)
    torch.backends.cuda.enable_flash_sdp(False)
    torch.backends.cudnn.benchmark = True
    torch.set_float32_matmul_precision("highest")
    np.set_printoptions(precision=1)
    assert settings.non_default() == {**before, "torch.default_dtype": "torch.float64", "torch.sdp.flash": False}


def test_a_new_process_has_the_tables_defaults_and_reading_them_leaves_cuda_alone(tmp_path):
    installed = [name for name in LIBRARIES if importlib.util.find_spec(name.partition(".")[0])]
    source = f"""
        import importlib, torch
        from gpupool._code.settings.watcher import watch

        for name in {installed}:
            importlib.import_module(name)
        print([name for name, value in watch.snapshot().values.items() if value != watch.switches[name].default])
        print(torch.cuda.is_initialized())
    """
    done = run_script(tmp_path, source)
    assert done.stdout.splitlines() == ["[]", "False"]
    assert "gpupool cannot read" not in done.stderr


@not_on_windows("a working directory cannot be deleted")
def test_relative_paths_fail_when_the_callers_folder_has_been_deleted(solo, new_pool, tmp_path, monkeypatch):
    def task():
        found = [name for name in ("tmp", "../tmp") if os.path.exists(name)]
        os.chdir("/")
        return found

    def produce():
        yield os.path.exists("tmp")
        yield os.path.exists("tmp")

    (tmp_path / "gone").mkdir()
    monkeypatch.chdir(tmp_path / "gone")
    (tmp_path / "gone").rmdir()
    for executor in solo, new_pool(initializer=int):
        assert [executor.submit(task).result() for _ in range(2)] == [[], []]
        assert list(executor.stream(produce)) == [False, False]
        assert isinstance(executor.submit(open, "new", "w").exception(), FileNotFoundError)
        assert isinstance(executor.submit(os.getcwd).exception(), FileNotFoundError)
    monkeypatch.chdir(tmp_path)
    assert solo.submit(os.getcwd).result() == os.getcwd()


@not_on_windows("a working directory cannot be deleted")
def test_a_programs_first_pool_starts_from_a_folder_that_has_been_deleted(tmp_path):
    source = """
        import os, sys, torch
        from gpupool import GPUPoolExecutor

        sys.path.insert(0, "")  # as in a notebook
        os.mkdir("gone")
        os.chdir("gone")
        os.rmdir("../gone")
        with GPUPoolExecutor(1, devices="cpu") as executor:
            print(executor.submit(abs, -3).result())
    """
    assert run_script(tmp_path, source).stdout == "3\n"
