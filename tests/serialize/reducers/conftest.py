"""The three ways in which a value crosses between the caller and a worker."""

import pytest


@pytest.fixture(params=["argument", "global", "result"])
def arrive(request, on_cpu, cell):
    """`arrive(make, use)` is `use(make())`, with a trip between the two."""

    def run(make, use):
        if request.param == "argument":
            return on_cpu.submit(use, make()).result()
        if request.param == "result":
            return use(on_cpu.submit(make).result())
        cell("def task(use): return use(value)", value=make())
        return on_cpu.submit(cell.task, use).result()

    return run
