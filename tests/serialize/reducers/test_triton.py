"""A script's Triton kernels compile in a worker, and run there on a GPU."""

import pytest
import torch

from gpupool._code.caller.pickler import PickledCall

pytest.importorskip("triton")

KERNELS = """
import torch, triton, triton.language as tl
from triton.language import constexpr

SCALE = tl.constexpr(3)
SHIFT = tl.constexpr(1)

@triton.jit
def scaled(x, shift: constexpr = SHIFT):
    return x * SCALE + shift

@triton.jit
def kernel(data, BLOCK: tl.constexpr):
    where = data + tl.arange(0, BLOCK)
    tl.store(where, scaled(tl.load(where)))

@triton.autotune([triton.Config({}, num_warps=count) for count in (1, 2)], key=[], restore_value=["data"])
@triton.heuristics({"BLOCK": lambda args: args["data"].numel()})
@triton.jit
def tuned(data, BLOCK: tl.constexpr):
    kernel(data, BLOCK)

def compile_globals():
    return lower(kernel), lower(tuned.fn.fn)

def lower(function):
    from triton.backends.compiler import GPUTarget
    source = triton.compiler.ASTSource(function, {"data": "*fp32", "BLOCK": "constexpr"}, {"BLOCK": 4})
    return triton.compile(source, target=GPUTarget("cuda", 80, 32)).asm["ttir"]

def launch(data):
    kernel[(1,)](data, 4)
    tuned[(1,)](data)
    return data.tolist()
"""


@pytest.fixture
def script(cell):
    pytest.importorskip("triton", "3.3", reason="older ones spell `ASTSource` otherwise")
    cell(KERNELS)
    return cell


def test_kernels_compile_with_the_functions_and_constants_that_they_name(on_cpu, script):
    for code in on_cpu.submit(script.compile_globals).result():
        assert "dense<3.0" in code and "dense<1.0" in code


def test_a_kernel_goes_both_ways(on_cpu, script):
    got = on_cpu.submit(lambda kernel: kernel, script.tuned).result()
    assert (len(got.configs), got.fn.fn.cache_key) == (2, script.tuned.fn.fn.cache_key)


def test_a_modules_kernel_goes_by_name(on_cpu, new_module):
    module = new_module(KERNELS).load()
    kernel, tuned = on_cpu.submit(lambda *kernels: kernels, module.kernel, module.tuned).result()
    assert kernel is module.kernel
    assert tuned.fn.fn.src == module.tuned.fn.fn.src


def test_a_kernel_is_not_sent_again_for_having_been_used(script):
    before = PickledCall(script.kernel, "it").data
    assert script.kernel.cache_key
    assert PickledCall(script.kernel, "it").data == before


@pytest.mark.gpu
def test_kernels_run(solo, script):
    for _ in range(2):
        assert solo.submit(script.launch, torch.ones(4)).result() == [13] * 4
