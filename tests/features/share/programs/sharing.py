"""A caller that keeps its own tensors on the GPU, and shares and streams them."""

import itertools

import torch

from gpupool import GPUPoolExecutor, current_worker, share
from tests.support.checks import check
from tests.support.tasks import LARGE

executor = GPUPoolExecutor(2)


@check
def two_workers_and_the_caller_have_one_cuda_embedding():
    def write(model):
        if current_worker().rank == 0:
            with torch.no_grad():
                model.weight[0, 0] = 99

    original = torch.nn.Embedding(2, 5).cuda()
    weights, model = original.weight.tolist(), share(original, writable=True)
    assert executor.run_all(lambda model: (model.weight.is_cuda, model.weight.tolist()), model) == [(True, weights)] * 2
    executor.run_all(write, model)
    assert executor.run_all(lambda model: model.weight[0, 0].item(), model) == [99, 99]
    assert model.weight[0, 0].item() == 99
    assert original.weight.is_cuda and original.weight.tolist() == weights


@check
def a_snapshot_waits_for_a_cuda_tensor_and_leaves_it_alone():
    x = torch.zeros(LARGE, device="cuda")
    torch.cuda._sleep(40_000_000)
    shared = share(x.add_(1))
    x.add_(1)
    assert executor.run_all(lambda x: (x.is_cuda, x.unique().tolist()), shared) == [(True, [1])] * 2
    assert x.is_cuda and x.unique().tolist() == [2]


@check
def a_snapshot_of_a_cuda_module_gives_its_results():
    model, batches = torch.nn.Linear(4, 2).cuda(), torch.rand(3, 5, 4)
    results = torch.stack(list(executor.map(share(model), batches)))
    torch.testing.assert_close(results, model(batches.cuda()).detach().cpu())


@check
def an_endless_producer_and_its_reader_both_default_to_cuda():
    def produce():
        torch.set_default_device("cuda")
        while True:
            ones = torch.ones(1, 30)
            yield ones.is_cuda, ones

    torch.set_default_device("cuda")
    stream = executor.stream(produce)
    items = [(made_on_gpu, item.is_cuda, item.tolist()) for made_on_gpu, item in itertools.islice(stream, 50)]
    stream.close()
    assert items == [(True, False, [[1] * 30])] * 50


@check
def sharing_works_when_the_caller_defaults_to_cuda():
    torch.set_default_device("cuda")
    for writable in (False, True):
        assert executor.submit(torch.sum, share(torch.ones(30), writable=writable)).result().item() == 30


executor.shutdown()
