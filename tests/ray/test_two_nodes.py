"""Tensors, shared data, modules and process groups, between the caller and two nodes."""

import gc
import importlib
import os
import sys
import textwrap
import threading
import time
from pathlib import Path

import psutil
import pytest
import torch
import torch.distributed as dist

from gpupool import GPUPoolError, WorkerCrashedError, current_worker, share
from tests.ray.nodes import SMALL_STORE, descriptors, host_of, raylet_of, stored_bytes
from tests.support.faults import OnPickle
from tests.support.gates import eventually
from tests.support.tasks import LARGE, identity, kept

MB = 1 << 20


def test_cpu_workers_go_one_to_a_node_and_see_no_gpu(pool):
    assert len(set(map(raylet_of, pool.run_all(os.getpid)))) == 2
    assert pool.run_all(os.getenv, "CUDA_VISIBLE_DEVICES") == ["", ""]
    assert pool.run_all(lambda: "ray" in sys.modules) == [False, False]


@pytest.mark.smoke
def test_large_tensors_go_through_the_store_and_not_in_pickles(pool, gate, monkeypatch):
    from gpupool._ray.caller.channel import RemoteChannel
    from gpupool._ray.caller.process import RemoteProcess

    pool.run_all(int)
    pickled, arrays, tell, arrive = [], [], RemoteProcess._tell, RemoteChannel.arrive

    def telling(self, method, *arguments):
        pickled.extend(len(delivery.messages) for delivery in arguments if method == "send")
        return tell(self, method, *arguments)

    def arriving(self, data, buffers, offset):
        pickled.append(len(data))
        arrays.extend(buffer.nbytes for buffer in buffers)
        arrive(self, data, buffers, offset)

    monkeypatch.setattr(RemoteProcess, "_tell", telling)
    monkeypatch.setattr(RemoteChannel, "arrive", arriving)
    x = torch.rand(4 * MB)
    future = pool.submit(lambda x: gate.hold(-x), x)
    gate.wait_for()
    eventually(lambda: stored_bytes() >= x.nbytes, "the argument to show in the store")
    gate.open()
    assert torch.equal(future.result(), -x)
    assert arrays == [x.nbytes]
    assert 0 < sum(pickled) < 64 << 10
    eventually(lambda: stored_bytes() < MB, "the store to empty")


def test_the_caller_never_waits_for_a_result_inside_ray_get(pool, monkeypatch):
    import ray

    pool.run_all(int)
    get, were_here = ray.get, []

    def getting(reference, timeout=None):
        if timeout is None or timeout >= 1:
            were_here.append(bool(ray.wait([reference], timeout=0)[0]))
        return get(reference, timeout=timeout)

    monkeypatch.setattr(ray, "get", getting)
    assert [x.sum() for x in pool.run_all(torch.ones, 4 * MB)] == [4 * MB] * 2
    assert set(were_here) == {True}


def test_a_value_of_many_large_tensors_keeps_each_in_its_place(pool):
    value = {i: torch.full((20_000 + i,), float(i)) for i in range(50)}
    for got in pool.run_all(identity, value):
        assert all(torch.equal(got[i], value[i]) for i in value)


def test_a_tensor_larger_than_a_store_goes_there_and_back(pool):
    x = torch.arange(SMALL_STORE // 4 + MB, dtype=torch.int32)
    assert all(torch.equal(got, x) for got in pool.run_all(identity, x))


def test_an_argument_that_ray_cannot_give_fails_only_its_task(pool, monkeypatch):
    import ray

    @ray.remote(num_cpus=0)
    def lose():
        raise KeyError("gone")

    with monkeypatch.context() as patch:
        patch.setattr(ray, "put", lambda value: lose.remote())
        lost = pool.submit(identity, [torch.ones(LARGE), torch.ones(LARGE)])
    assert "gone" in str(lost.exception(60))
    assert [x.sum() for x in pool.run_all(identity, torch.ones(LARGE))] == [LARGE] * 2


def test_a_delivery_that_ray_fails_costs_a_host_and_no_task(pool, monkeypatch):
    from gpupool._ray.caller.process import RemoteProcess

    pool.run_all(int)
    tell = RemoteProcess._tell

    def fail_once(self, method, *arguments):
        if method != "send" or not arguments[0].tickets:
            return tell(self, method, *arguments)
        monkeypatch.undo()
        return self._actor.tell.remote([], method)  # a list is no key

    monkeypatch.setattr(RemoteProcess, "_tell", fail_once)
    assert pool.run_all(abs, -1) == [1, 1]


def inode_under(tensor):
    for line in Path("/proc/self/maps").read_text().splitlines():
        start, end = (int(bound, 16) for bound in line.split()[0].split("-"))
        if start <= tensor.data_ptr() < end:
            assert "memfd:gpupool" in line
            return int(line.split()[4])


@pytest.mark.smoke
def test_shared_data_is_held_once_on_each_node(pool, new_pool):
    def look(x):
        return os.getpid(), inode_under(x), x.sum().item()

    def inodes_by_node():
        found = {}
        for pid, inode, total in [*pool.run_all(look, data), *other.run_all(look, data[1:])]:
            assert total == 4 * MB - 1
            found.setdefault(raylet_of(pid), set()).add(inode)
        return found

    data, other = share(torch.arange(4 * MB).clamp(max=1).float()), new_pool(2)
    before = inodes_by_node()
    assert [len(inodes) for inodes in before.values()] == [1, 1]
    inodes = set.union(*before.values(), {inode_under(data)})
    assert len(inodes) == 3
    assert isinstance(pool.submit(os._exit, 1).exception(), WorkerCrashedError)
    assert inodes_by_node() == before

    pids = [*pool.run_all(os.getpid), *other.run_all(os.getpid)]
    pids += [host_of(pid).pid for pid in pids]

    def mapped():
        gc.collect()
        return {int(line.split()[4]) for pid in pids for line in Path(f"/proc/{pid}/maps").read_text().splitlines()}

    data = None
    eventually(lambda: not mapped() & inodes and stored_bytes() < MB, "the nodes to let go")


@pytest.mark.smoke
def test_what_belongs_to_one_machine_says_so(pool):
    with pytest.raises(GPUPoolError, match="one machine"):
        pool.batched(torch.neg)
    live = share(torch.ones(4), writable=True)
    with pytest.raises(GPUPoolError, match="one machine"):
        pool.submit(identity, live).result()
    with pytest.raises(GPUPoolError, match="one machine"):
        list(pool.map(identity, [live]))
    with pytest.raises(GPUPoolError, match="one machine"):
        pool.submit(lambda: share(torch.ones(4), writable=True)).result()


@pytest.mark.smoke
def test_a_process_group_spans_the_nodes(pool):
    def task():
        dist.all_reduce(total := torch.full((LARGE,), current_worker().rank + 1.0))
        return total.unique().item(), dist.get_world_size()

    for _ in range(2):
        assert pool.run_all(task, process_group=True) == [(3, 2), (3, 2)]


def test_a_process_groups_store_listens_on_one_address_and_only_during_the_call(pool):
    import ray

    def listening(pid):
        return {one.laddr for one in psutil.Process(pid).net_connections() if one.status == psutil.CONN_LISTEN}

    before = listening(os.getpid())
    (address,) = pool.run_all(listening, os.getpid(), process_group=True)[0] - before
    assert address.ip == ray.util.get_node_ip_address()
    eventually(lambda: listening(os.getpid()) == before, "the store to close")


def test_a_task_can_be_cancelled_until_it_starts(pool, gates):
    gate, never = gates(), gates()
    running = [pool.submit(gate.hold, 1) for _ in range(2)]
    gate.wait_for(2)
    waiting = [pool.submit(never.arrive) for _ in range(8)]
    assert [future.cancel() for future in running + waiting] == [False] * 2 + [True] * 8
    assert [future.running() for future in running] == [True, True]
    gate.open()
    assert pool.run_all(abs, -3) == [3, 3]
    assert never.arrivals() == []


def test_the_time_that_a_result_takes_to_leave_is_no_running_time(new_pool):
    def task():
        time.sleep(0.2)  # long enough to be reported as running
        return OnPickle(lambda: time.sleep(3))

    assert new_pool(task_timeout=2).submit(task).result() == 0


@pytest.fixture
def write(tmp_path, monkeypatch):
    """Writes modules that only this process can read, since their path leads through one of its descriptors."""
    opened = os.open(tmp_path, os.O_RDONLY)
    folder = f"/proc/self/fd/{os.dup2(opened, 900, inheritable=False)}"
    os.close(opened)
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def write(name, source=""):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(textwrap.dedent(source), "utf-8")
        importlib.invalidate_caches()

    yield write
    for name in [name for name in sys.modules if name.startswith("own_")]:
        del sys.modules[name]
    os.close(900)


@pytest.mark.smoke
def test_a_package_reaches_nodes_that_cannot_read_it(pool, write):
    write("own_package/__init__.py", "from .work import run")
    write("own_package/inner/__init__.py")
    write("own_package/inner/late.py", "word = 'caf\N{LATIN SMALL LETTER E WITH ACUTE}'")
    write(
        "own_package/work.py",
        """
        import os

        def run():
            from .inner import late
            return late.word, os.path.exists(__file__)
        """,
    )
    import own_package

    assert own_package.run.__module__ == "own_package.work"
    assert pool.run_all(own_package.run) == [("caf\N{LATIN SMALL LETTER E WITH ACUTE}", False)] * 2
    assert "own_package.inner" not in sys.modules


def test_a_task_and_its_threads_and_forks_import_what_the_caller_never_has(pool, write):
    for name in ("own_main", "own_thread", "own_fork", "own_bare/deeper/leaf"):
        write(f"{name}.py", "value = __name__")

    def value_of(name):
        return importlib.import_module(name).value

    def task():
        thread = threading.Thread(target=lambda: kept().update(found=value_of("own_thread")))
        thread.start()
        thread.join()
        loader = torch.utils.data.DataLoader(["own_fork"], num_workers=1, collate_fn=lambda names: value_of(*names))
        return value_of("own_main"), kept()["found"], *loader, value_of("own_bare.deeper.leaf")

    assert pool.submit(task).result() == ("own_main", "own_thread", "own_fork", "own_bare.deeper.leaf")
    assert [name for name in sys.modules if name.startswith("own_")] == []
    with pytest.raises(ModuleNotFoundError, match="own_missing"):
        pool.submit(value_of, "own_missing").result()


def test_a_reload_reaches_the_nodes_and_tracebacks_quote_the_new_source(pool, write):
    write("own_edited.py", "def run():\n    raise KeyError('first')")
    import own_edited

    for word in ("first", "the second"):
        for _ in range(2):
            error = pool.submit(own_edited.run).exception()
            assert error.args == (word,)
            assert f"raise KeyError({word!r})" in str(error.__cause__)
        write("own_edited.py", "def run():\n    raise KeyError('the second')")
        importlib.reload(own_edited)


def test_a_long_map_leaves_the_caller_and_the_hosts_as_it_found_them(pool):
    import ray

    def work(rounds):
        for _ in range(rounds):
            assert sum(pool.map(abs, range(10_000))) == sum(range(10_000))
            items = (torch.full((LARGE,), float(i)) for i in range(100))
            assert [x[-1] for x in pool.map(torch.neg, items, buffersize=8)] == [-i for i in range(100)]

    def heap(process):
        """Without shared memory, of which Ray's store maps more and more."""
        memory = process.memory_info()
        return memory.rss - memory.shared

    hosts = list(map(host_of, pool.run_all(os.getpid)))
    processes = [psutil.Process(), *hosts]
    work(1)
    heaps, files, ours = list(map(heap, processes)), [host.num_fds() for host in hosts], descriptors()
    work(3)
    assert max(heap(process) - before for process, before in zip(processes, heaps, strict=True)) < 30 * MB
    assert max(host.num_fds() - before for host, before in zip(hosts, files, strict=True)) < 8
    assert descriptors() <= ours
    eventually(lambda: stored_bytes() < MB, "the store to empty")
    assert len(ray._private.worker.global_worker.core_worker.get_all_reference_counts()) < 50


def test_a_node_that_does_not_see_the_callers_log_dir_says_so(new_pool, gate, tmp_path):
    executor = new_pool()
    executor.submit(gate.hold)
    future = executor.options(log_dir=tmp_path / "logs").submit(print, "lost")
    # The node has a folder of that path, but it is another.
    (tmp_path / "logs").rename(tmp_path / "the caller's")
    (tmp_path / "logs").mkdir()
    gate.open()
    with pytest.raises(GPUPoolError, match="does not see the caller's log_dir"):
        future.result()
    assert os.listdir(tmp_path / "logs") == []
