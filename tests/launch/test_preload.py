"""`preload`, and the imports of CPU workers: made once, where workers are forked."""

import os
import sys

import psutil
import pytest
import torch

from gpupool import BrokenPoolError, GPUPoolExecutor
from tests.support.skips import needs_fork_server

NOTING = "import os; importer = os.getpid()"
INITIALISING = """
    import torch

    if torch.cuda.is_available():
        torch.cuda.init()
    else:
        torch.cuda.is_initialized = lambda: True
"""


def importer_of(name):
    return sys.modules[name].importer, os.getpid()


@pytest.mark.contract
def test_every_worker_and_replacement_has_the_modules_and_other_pools_do_not(new_pool, new_module, solo):
    name = new_module(NOTING).name
    executor = new_pool(preload=[name], max_tasks_per_child=1)
    assert len({worker for _, worker in executor.map(importer_of, [name] * 2)}) == 2
    assert name not in sys.modules
    assert not solo.submit(lambda: name in sys.modules).result()


@needs_fork_server
def test_one_server_imports_them_for_all_and_is_replaced_if_it_dies(new_pool, new_module):
    name = new_module(NOTING).name
    executor = new_pool(2, preload=[name], retries=1)
    (server,) = {importer for importer, _ in executor.run_all(importer_of, name)}
    doomed = [psutil.Process(server), *psutil.Process(server).children()]
    doomed[0].kill()
    psutil.wait_procs(doomed)
    assert executor.submit(importer_of, name).result()[0] != server


@pytest.mark.contract
@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import no_such_module", "No module named 'no_such_module'"),
        (
            INITIALISING,
            "initialises CUDA",
        ),
    ],
)
def test_a_module_that_cannot_be_preloaded_is_a_clear_error(new_module, source, message):
    with (
        GPUPoolExecutor(1, preload=[new_module(source).name]) as executor,
        pytest.raises(BrokenPoolError, match=message),
    ):
        executor.submit(int).result()


@pytest.mark.gpu
def test_asking_whether_there_is_a_gpu_is_allowed(new_pool, new_module):
    executor = new_pool(devices=[0], preload=[new_module("import torch; assert torch.cuda.is_available()").name])
    assert executor.submit(torch.neg, torch.ones(1)).result() == -1


@pytest.mark.parametrize("preload", ["json", [os], ["a b"], None])
def test_anything_but_a_list_of_names_is_refused(preload):
    with pytest.raises(TypeError, match="preload"):
        GPUPoolExecutor(preload=preload)


@needs_fork_server
def test_cpu_workers_have_the_libraries_that_they_need_before_they_start(new_pool):
    def was_imported(_):
        before = "wave" in sys.modules
        import wave

        return before and bool(wave)

    assert all(new_pool().map_batches(torch.Tensor.tolist, range(2), preprocess=was_imported))
