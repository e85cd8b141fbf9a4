"""Agents, and the owner of their predictor, that leave CUDA to the workers."""

import ctypes
import multiprocessing

import torch

from gpupool import GPUPoolExecutor
from tests.support.checks import check
from tests.support.tasks import LARGE, SMALL

CUDA_ERROR_NOT_INITIALIZED = 3


def play(predict):
    for size in (SMALL, LARGE):
        answer, was_on_gpu = predict(torch.ones(size))
        assert was_on_gpu and not answer.is_cuda and (answer.numpy() == 2).all()
    count = ctypes.c_int()
    assert ctypes.CDLL("libcuda.so.1").cuDeviceGetCount(ctypes.byref(count)) == CUDA_ERROR_NOT_INITIALIZED


executor = GPUPoolExecutor(devices=[0])
predict = executor.batched(lambda batch: (batch + 1, [batch.is_cuda] * len(batch)))


@check
def a_forked_agent():
    agent = multiprocessing.get_context("fork").Process(target=play, args=(predict,), daemon=True)
    agent.start()
    agent.join(60)
    assert agent.exitcode == 0


@check
def a_task_of_another_pool():
    with GPUPoolExecutor(devices="cpu") as others:
        others.submit(play, predict).result()


@check
def the_owner():
    play(predict)


executor.shutdown()
