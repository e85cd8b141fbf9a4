"""`share(obj)`: read-only, and held once."""

import collections
import copy
import dataclasses
import functools
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch.utils.data import TensorDataset

from gpupool import GPUPoolError, WorkerCrashedError, current_worker, share
from tests.support import leaks
from tests.support.faults import die
from tests.support.memory import backing, holders, wait_until_freed
from tests.support.tasks import LARGE, SMALL, identity, kept
from tests.support.tensors import assert_identical, layout, noise

pytestmark = [pytest.mark.also_portable, pytest.mark.also_ray, pytest.mark.also_windows]
same_pages = pytest.mark.not_on_ray("it expects the caller's own pages, and a node has a copy of them")
writable_too = pytest.param(True, marks=pytest.mark.not_on_ray("writable sharing belongs to one machine"))

Pair = collections.namedtuple("Pair", "first second")


@dataclasses.dataclass(frozen=True)
class Batch:
    values: torch.Tensor
    name: str = "batch"


# How to put a tensor in an object, and how to get it out.
HOLDERS = {
    "tensor": (identity, identity),
    "array": (torch.Tensor.numpy, identity),
    "parameter": (torch.nn.Parameter, identity),
    "nested": (lambda x: {"a": [1, (x,)]}, lambda held: held["a"][1][0]),
    "namedtuple": (lambda x: Pair("text", x.numpy()), lambda held: held.second),
    "dataclass": (Batch, lambda held: held.values),
    "module": (torch.nn.Embedding.from_pretrained, lambda held: held.weight),
    "dataset": (TensorDataset, lambda held: held.tensors[0]),
}

VIEWS = {
    "rows": lambda x: x[100:200],
    "one row": lambda x: x[7],
    "transposed and stepped": lambda x: x.T[1::3, 5:],
    "expanded": lambda x: x[3].expand(4, -1),
    "another dtype": lambda x: x.view(torch.int16)[9:],
    "detached": lambda x: x.detach()[1:],
    "as an array": lambda x: x.numpy()[::-2, 1:],
}


def table():
    return torch.arange(float(LARGE)).reshape(600, -1)


@pytest.mark.smoke
@same_pages
@pytest.mark.parametrize("name", HOLDERS)
def test_it_is_a_snapshot_of_the_same_kind_that_travels_as_a_handle(on_cpu, name):
    wrap, unwrap = HOLDERS[name]
    original = wrap(source := table())
    shared = share(original)
    assert type(shared) is type(original) and type(unwrap(shared)) is type(unwrap(original))
    assert backing(unwrap(original)) is None
    source.zero_()
    where, values = on_cpu.submit(lambda held: (backing(unwrap(held)), unwrap(held)), shared).result()
    assert where == backing(unwrap(shared)) is not None
    assert values.tolist() == unwrap(shared).tolist() == table().tolist()


@same_pages
@pytest.mark.parametrize("name", VIEWS)
def test_any_view_travels_as_a_handle(on_cpu, solo, name):
    view = VIEWS[name](share(table()))
    assert on_cpu.submit(backing, view).result() == backing(view) is not None
    assert solo.submit(identity, view).result().tolist() == VIEWS[name](table()).tolist()


@pytest.mark.smoke
@pytest.mark.parametrize(
    "make",
    [
        lambda: noise(LARGE, torch.bfloat16),
        lambda: noise(SMALL, torch.float8_e4m3fn),
        lambda: noise(3, torch.bool),
        lambda: torch.tensor([1 + 2j]).conj(),
        lambda: torch.tensor(2.5),
        lambda: torch.empty(0, 3),
        lambda: torch.rand(2, 3, 4, 5).to(memory_format=torch.channels_last),
        lambda: torch.ones(2, requires_grad=True) * 2,
        torch.inference_mode()(lambda: torch.ones(2)),
    ],
    ids=["bfloat16", "float8", "bool", "conjugate", "scalar", "empty", "channels last", "non-leaf", "inference"],
)
def test_values_and_layouts_are_kept(solo, make):
    original = make()
    _, got = solo.submit(identity, share([torch.ones(1, dtype=torch.int8), original])).result()
    assert_identical(got, original)
    assert layout(got) == layout(original)


def test_views_of_one_tensor_are_held_once():
    whole = table()
    shared, again, row = share([whole, whole, whole[2]])
    assert shared is again and row.data_ptr() == shared[2].data_ptr()


@pytest.mark.parametrize("writable", [False, True])
@pytest.mark.parametrize("nothing", [3, "text", [], {"a": [1.0]}, torch.nn.ReLU()], ids=repr)
def test_with_nothing_to_share_it_is_a_type_error(nothing, writable):
    with pytest.raises(TypeError, match="share"):
        share(nothing, writable=writable)


@same_pages
def test_a_handle_works_as_a_global_a_closure_a_partial_and_an_initializers_argument(new_pool, cell):
    shared = share(table())
    cell("def look(): return backing(data)", data=shared, backing=backing)
    executor = new_pool(initializer=lambda data: kept().update(data=data), initargs=[shared], max_tasks_per_child=3)
    tasks = [cell.look, lambda: backing(shared), functools.partial(backing, shared), lambda: backing(kept()["data"])]
    assert [executor.submit(task).result() for task in tasks] == [backing(shared)] * 4


def test_it_lands_where_any_tensor_would(solo):
    shared = share(table())

    def task(whole, view, dataset):
        devices = {whole.device, view.device}
        return devices == {current_worker().device}, dataset[0][0].device.type

    assert solo.submit(task, shared, shared[1:3], TensorDataset(share(table()))).result() == (True, "cpu")
    assert solo.submit(lambda: shared.device.type).result() == "cpu"


@same_pages
def test_a_map_over_slices_reads_each_in_place(on_cpu, pool):
    slices = share(table()).split(256)
    assert list(on_cpu.map(backing, slices)) == [backing(one) for one in slices]
    assert list(on_cpu.map(backing, slices[2])) == [backing(row) for row in slices[2]]
    assert torch.equal(torch.cat(list(pool.map(torch.neg, slices))), -table())


def test_a_shared_model_runs_in_the_caller_and_in_a_map(pool):
    model = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.BatchNorm1d(3)).eval()
    shared, batches = share(model), torch.rand(5, 2, 4)
    expected = [model(batch).detach() for batch in batches]
    torch.testing.assert_close(list(pool.map(shared, batches)), expected)
    torch.testing.assert_close(shared(batches[0]), expected[0])


@same_pages
def test_it_outlives_workers_and_pools_and_serves_several_at_once(new_pool, on_cpu):
    shared, executor = share(table()), new_pool()
    assert isinstance(executor.submit(lambda _: die(), shared).exception(), WorkerCrashedError)
    assert {one.submit(backing, shared).result() for one in (executor, on_cpu)} == {backing(shared)}
    executor.shutdown()
    assert torch.equal(new_pool().submit(identity, shared).result(), table())


def test_a_queued_task_keeps_the_memory_alive(solo, gate):
    solo.submit(gate.hold)
    futures = [solo.submit(torch.amax, share(torch.full((LARGE,), i))[1:]) for i in range(20)]
    gate.open()
    assert [future.result().item() for future in futures] == list(range(20))


@pytest.mark.parametrize("writable", [False, writable_too])
def test_the_memory_is_freed_when_the_caller_is_last_to_let_go(pool, writable):
    shared = share(table(), writable=writable)
    inode, _ = backing(shared)
    pool.run_all(len, shared)
    view = shared[-1]
    del shared
    assert holders(inode) and pool.submit(torch.amax, view).result() == LARGE - 1
    del view
    wait_until_freed(inode)


@pytest.mark.smoke
@pytest.mark.parametrize("writable", [pytest.param(False, marks=same_pages), writable_too])
def test_the_memory_is_freed_when_a_worker_is_last_to_let_go(on_cpu, writable):
    shared = share(table(), writable=writable)
    inode, _ = backing(shared)
    on_cpu.submit(lambda view: kept().update(view=view), shared[300:]).result()
    del shared
    on_cpu.submit(len, share(torch.zeros(LARGE), writable=writable)).result()
    assert holders(inode) and on_cpu.submit(lambda: torch.equal(kept().pop("view"), table()[300:])).result()
    wait_until_freed(inode)


def test_a_container_of_many_tensors_needs_no_descriptor_for_each(on_cpu):
    before = len(leaks.descriptors())
    shared = share([torch.full((2000,), i) for i in range(500)])
    assert on_cpu.submit(lambda many: [x[-1].item() for x in many], shared).result() == list(range(500))
    assert len(leaks.descriptors()) - before < 20


def test_threads_may_share_and_submit_at_once(pool):
    with ThreadPoolExecutor(4) as threads:
        results = threads.map(lambda i: pool.submit(torch.amax, share(torch.full((SMALL,), i))).result(), range(40))
    assert [result.item() for result in results] == list(range(40))


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()))


@pytest.mark.parametrize("how", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x)), saved_and_loaded, "result"])
def test_a_copy_or_a_result_is_an_ordinary_tensor(solo, how):
    shared = share(table())
    own = solo.submit(identity, shared).result() if how == "result" else how(shared)
    assert torch.equal(solo.submit(identity, own.neg_()).result(), -table())
    assert torch.equal(solo.submit(identity, shared).result(), table())


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_write_by_the_caller_is_an_error_until_it_shares_again(solo, size):
    shared = share(torch.zeros(size))
    solo.submit(len, shared).result()
    shared[:2].add_(1)
    for passed in (shared, shared[1:]):
        error = solo.submit(len, passed).exception()
        assert isinstance(error, GPUPoolError) and "share" in str(error)
    assert solo.submit(torch.sum, share(shared)).result() == 2


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("route", ["argument", "captured", "module"])
def test_a_write_by_a_task_is_an_error_and_reaches_nobody(solo, size, route):
    model = share(torch.nn.Embedding.from_pretrained(torch.zeros(size, 1)))
    weight = model.weight
    call = {
        "argument": (lambda x: x.add_(1).numel(), weight),
        "captured": (lambda: weight.add_(1).numel(),),
        "module": (lambda model: model.weight.add_(1).numel(), model),
    }[route]
    error = solo.submit(*call).exception()
    assert isinstance(error, GPUPoolError) and "writable=True" in str(error)
    assert not weight.any() and not solo.submit(torch.any, weight).result()


def test_a_write_that_goes_unnoticed_reaches_no_other_process(new_pool, on_cpu):
    shared = share(torch.zeros(LARGE))
    new_pool().submit(lambda x: x.data.add_(1).numel(), shared).exception()
    assert not shared.any()
    on_cpu.submit(lambda x: kept().update(x=x), shared).result()
    shared.data.add_(1)
    assert not on_cpu.submit(lambda: kept().pop("x").any()).result()


def test_an_array_is_read_only_everywhere(solo):
    shared = share(np.zeros(LARGE))
    assert not shared.flags.writeable
    assert "read-only" in str(solo.submit(lambda array: array.fill(1), shared[5:]).exception())
