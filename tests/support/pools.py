"""Pools that belong to one test."""

import contextlib

import pytest

from gpupool import GPUPoolExecutor


# Autouse puts it before `gates`, so the gates open before these pools are waited for.
@pytest.fixture(autouse=True)
def new_pool():
    """Makes pools, on the CPU unless told otherwise, and shuts them down at the end."""
    with contextlib.ExitStack() as stack:

        def make(max_workers=1, *, devices="cpu", **options):
            executor = GPUPoolExecutor(max_workers, devices=devices, **options)
            stack.callback(executor.shutdown, cancel_futures=True)
            return executor

        yield make
