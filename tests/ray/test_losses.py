"""A lost worker, actor or node costs only the tasks that had started there."""

import os

import pytest
import torch

from gpupool import WorkerCrashedError, current_worker
from tests.ray.nodes import host_of, raylet, raylet_of
from tests.support.faults import segfault, wait_until_gone
from tests.support.gates import eventually
from tests.support.tasks import LARGE

COUNT = 40


@pytest.fixture
def kill_a_node(nodes):
    """Kills the second node. There is another by the end of the test."""

    def kill():
        node, nodes.other = nodes.other, None
        nodes.kill(node)

    yield kill
    nodes.other = nodes.other or nodes.add()


def held_map(executor, gates):
    """A map that has stopped part-way, with a task running on each worker and others sent ahead."""
    middle, starts = gates(), gates()

    def finished():
        return sum(worker.tasks for worker in executor.stats())

    before = finished()

    def task(x):
        starts.arrive()
        if x[0] >= 10:
            middle.hold()
        return -x

    results = executor.map(task, [torch.full((LARGE,), float(i)) for i in range(COUNT)], return_exceptions=True)
    pids = middle.wait_for(2)
    eventually(lambda: finished() - before == len(starts.arrivals()) - 2, "the results so far")
    eventually(lambda: all(worker.state == "running" for worker in executor.stats()), "each node's report")
    return results, pids, middle, starts


def failures_among(results):
    results = list(results)
    assert len(results) == COUNT
    assert all(isinstance(got, Exception) or torch.all(got == -i) for i, got in enumerate(results))
    return [got for got in results if isinstance(got, Exception)]


@pytest.mark.smoke
def test_a_crashed_worker_is_replaced_by_the_same_host(pool):
    before = {host_of(pid).pid for pid in pool.run_all(os.getpid)}
    error = pool.submit(segfault).exception()
    assert isinstance(error, WorkerCrashedError)
    assert "SIGSEGV" in str(error) and "in segfault" in error.stack
    assert {host_of(pid).pid for pid in pool.run_all(os.getpid)} == before


@pytest.mark.smoke
def test_a_killed_actor_costs_its_running_task_and_takes_its_worker_along(pool, gates):
    results, pids, middle, starts = held_map(pool, gates)
    host_of(pids[0]).kill()
    wait_until_gone(pids[0])
    middle.open()
    (error,) = failures_among(results)
    assert isinstance(error, WorkerCrashedError) and "Ray actor or node" in str(error)
    assert len(starts.arrivals()) == COUNT
    assert len(set(pool.run_all(os.getpid)) - set(pids)) == 1


def test_an_actor_killed_while_idle_costs_nothing(pool):
    pids = pool.run_all(os.getpid)
    host_of(pids[0]).kill()
    assert list(pool.map(abs, range(-50, 0))) == list(range(50, 0, -1))
    assert len(set(pool.run_all(os.getpid)) - set(pids)) == 1


@pytest.mark.smoke
def test_a_killed_node_costs_its_running_task_and_is_replaced_when_there_is_room(
    new_pool, pretend_gpus, gates, nodes, kill_a_node, notices
):
    executor = new_pool(2, devices="cuda")
    executor.run_all(int)
    results, _, middle, starts = held_map(executor, gates)
    kill_a_node()
    middle.open()
    (error,) = failures_among(results)
    assert isinstance(error, WorkerCrashedError) and "Ray actor or node" in str(error)
    assert len(starts.arrivals()) == COUNT
    eventually(lambda: notices("waiting for a GPU"), "the report")
    nodes.other = nodes.add()
    assert set(map(raylet_of, executor.run_all(os.getpid))) == {raylet(nodes.head), raylet(nodes.other)}
    assert executor.run_all(lambda: current_worker().rank) == [0, 1]


def test_with_retries_a_killed_node_costs_nothing_and_shutdown_does_not_wait_for_room(
    new_pool, pretend_gpus, gates, kill_a_node, notices, shut_down_without_room
):
    executor = new_pool(2, devices="cuda", retries=1)
    executor.run_all(int)
    results, _, middle, starts = held_map(executor, gates)
    kill_a_node()
    middle.open()
    assert failures_among(results) == []
    assert len(starts.arrivals()) == COUNT + 1
    eventually(lambda: "waiting for room" in [worker.state for worker in executor.stats()], "the report")
    shut_down_without_room(executor)


def test_a_node_killed_at_full_speed_loses_and_mixes_up_no_result(new_pool, kill_a_node):
    executor = new_pool(2, retries=1)
    assert len(set(map(raylet_of, executor.run_all(os.getpid)))) == 2
    items = (torch.full((LARGE if i % 8 == 0 else 4,), float(i)) for i in range(2000))
    for i, got in enumerate(executor.map(torch.neg, items, buffersize=64)):
        assert torch.all(got == -i)
        if i == 500:
            kill_a_node()
    assert i == 1999
