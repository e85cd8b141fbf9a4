"""Which GPUs each worker is given on a simulated machine, and its check that it got them."""

import os
import subprocess
import sys
import types

import pytest
import torch

from gpupool import GPUPoolError
from gpupool._distributed import torchrun
from gpupool._launch import discovery, identity
from gpupool._os import platform
from gpupool._worker_main.own_device import check_gpus
from tests.machines.simulated import CUDA, Driver
from tests.support.skips import not_on_windows


def visible(backend):
    return [setup.environment[CUDA] for setup in backend.setups]


def start_each(machine, backend):
    """Each worker's check, of what the driver would show it."""
    for setup in backend.setups:
        seen = identity.identify_all(Driver(machine.seen_under(setup.environment[CUDA])))
        check_gpus(setup.gpu_uuids, [one.uuid for one in seen])


@pytest.mark.parametrize(
    ("arguments", "expected"),
    [
        ({}, "0 1 2 3 4 5 6 7"),
        ({"gpus_per_worker": 2}, "0,1 2,3 4,5 6,7"),
        ({"gpus_per_worker": 3}, "0,1,2 3,4,5"),
        ({"gpus_per_worker": 8, "workers_per_device": 2}, "0,1,2,3,4,5,6,7 0,1,2,3,4,5,6,7"),
        ({"gpus_per_worker": 4, "max_workers": 3}, "0,1,2,3 4,5,6,7 0,1,2,3"),
        ({"gpus_per_worker": 2, "devices": [7, "cuda:5", torch.device("cuda", 1), 2]}, "7,5 1,2"),
        ({"gpus_per_worker": 2, "devices": [[0, 1], (3, 2)]}, "0,1 3,2"),
        ({"devices": [range(4), ["cuda:4", 5], 6]}, "0,1,2,3 4,5 6"),
        ({"devices": [["cuda"]]}, "0,1,2,3,4,5,6,7"),
        ({"devices": torch.arange(4).view(2, 2)}, "0,1 2,3"),
    ],
    ids=str,
)
def test_each_worker_sees_its_own_gpus(machine, plan, arguments, expected):
    backend = plan(**arguments)
    assert visible(backend) == expected.split()
    assert backend.devices == [f"cuda:{indices}" for indices in expected.split()]
    start_each(machine, backend)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({"gpus_per_worker": 0}, "greater than 0"),
        ({"gpus_per_worker": 9}, "needs 9 GPUs, and 8 can be seen"),
        ({"gpus_per_worker": 2, "devices": [0, 1, 2]}, "does not divide"),
        ({"gpus_per_worker": 2, "devices": "cpu"}, "asks for the CPU"),
        ({"devices": [[0, "cpu"]]}, "Only GPUs"),
        ({"gpus_per_worker": 2, "devices": [[0, 1, 2]]}, "only one of them"),
        ({"devices": [[0, 0]]}, "same GPU twice"),
        ({"devices": [[]]}, "Only GPUs"),
        ({"devices": [[0, 8]]}, "no GPU 8"),
        ({"devices": [[0, 1], [1, 2]]}, "none in common"),
        ({"devices": [[0, 1], 0]}, "none in common"),
        ({"devices": [[[0]]]}, "is no device"),
        ({"devices": ["free", "free"]}, "cannot be in a list"),
    ],
    ids=str,
)
def test_what_cannot_be_given_is_refused(machine, plan, arguments, words):
    with pytest.raises((ValueError, TypeError), match=words):
        plan(**arguments)


def test_several_gpus_never_fall_back_to_the_cpu(machine, plan, monkeypatch):
    monkeypatch.setenv(CUDA, "")
    with pytest.raises(ValueError, match=f"needs 2 GPUs, and there is no GPU: {CUDA} is ''"):
        plan(gpus_per_worker=2)


def test_indices_count_within_the_visible_gpus(machine, plan, monkeypatch):
    monkeypatch.setenv(CUDA, f"6, {machine.cards[1].name},3,2,9,0")
    backend = plan(gpus_per_worker=2)
    assert visible(backend) == [f"6,{machine.cards[1].name}", "3,2"]
    assert backend.devices == ["cuda:0,1", "cuda:2,3"]
    start_each(machine, backend)


def test_a_real_pool_gives_its_workers_their_gpus(machine, new_pool):
    executor = new_pool(None, devices=None, gpus_per_worker=4)
    assert executor.run_all(os.getenv, CUDA) == ["0,1,2,3", "4,5,6,7"]
    assert [worker.device for worker in executor.stats()] == ["cuda:0,1,2,3", "cuda:4,5,6,7"]


def test_each_listed_mig_instance_gets_a_worker(machine, plan, monkeypatch):
    names = [instance.name for instance in machine.split(0, 2) + machine.split(5, 1)]
    monkeypatch.setenv(CUDA, ",".join([*names, "MIG-gone", names[0]]))
    backend = plan()
    assert visible(backend) == names
    assert [gpu.identity.is_mig for place in backend.places for gpu in place.gpus] == [True] * 3
    start_each(machine, backend)
    with pytest.raises(GPUPoolError, match="sees 1 GPUs, and should see 3"):
        start_each(machine, plan(gpus_per_worker=3))


def test_groups_on_mig_instances_do_not_ask_nccl_for_what_it_refuses(machine, plan, new_pool, monkeypatch):
    monkeypatch.setenv(CUDA, ",".join(instance.name for instance in machine.split(0, 2)))
    setups = torchrun.setups_for(plan().setups, 1, torchrun.Tries(0, 0))
    assert len({setup.environment["NCCL_HOSTID"] for setup in setups}) == 2
    monkeypatch.setattr(torch.distributed, "is_nccl_available", lambda: True)
    executor = new_pool(None, devices="cuda")
    assert executor.run_all(torch.distributed.get_backend, process_group=True) == ["gloo"] * 2


def test_a_worker_notices_that_the_gpus_have_been_renumbered(machine, plan):
    backend = plan([2])
    lost = machine.cards.pop(2)
    with pytest.raises(GPUPoolError, match=f"was given {lost.name}, and sees {machine.cards[2].name}"):
        start_each(machine, backend)


def test_a_worker_notices_that_it_sees_every_gpu():
    with pytest.raises(GPUPoolError, match="sees 8 GPUs, and should see 1"):
        check_gpus(("",), ["ab"] * 8)


def test_a_caller_that_has_initialised_cuda_keeps_its_entries_unless_they_have_changed_meaning(
    machine, plan, monkeypatch
):
    cards = [types.SimpleNamespace(name="H200", uuid=machine.cards[index].uuid) for index in (7, 2)]
    monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(cards))
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: cards[index])
    monkeypatch.setenv(CUDA, "7,2")
    assert visible(plan()) == ["7", "2"]
    monkeypatch.setenv(CUDA, "2,7")
    assert visible(plan()) == [machine.cards[7].name, machine.cards[2].name]
    start_each(machine, plan())
    (instance,) = machine.split(0, 1)
    cards = [types.SimpleNamespace(name="H200 MIG 1g", uuid=instance.uuid)]
    assert visible(plan()) == [instance.name]


def test_the_probe_runs_with_nothing_but_the_standard_library():
    command = [sys.executable, "-I", "-S", identity.__file__, "no-such-driver", "12"]
    assert "no-such-driver" in subprocess.run(command, capture_output=True, text=True).stderr.splitlines()[-1]


@not_on_windows("WSL2 is Linux")
def test_the_gpu_of_wsl2_is_noticed_by_a_torch_without_cuda(plan, monkeypatch, notices):
    monkeypatch.delenv(CUDA, raising=False)
    monkeypatch.setattr(torch.version, "cuda", None)
    monkeypatch.setattr(platform.glob, "glob", lambda path: [path] * (path == "/usr/lib/wsl/lib/libcuda.so.1"))
    assert plan().devices == ["cpu"]
    assert notices("a GPU that torch cannot use", "built without CUDA")


@pytest.mark.gpu
@pytest.mark.timeout(90)
def test_the_real_driver_names_the_gpu_as_torch_does(solo, plan):
    (gpu,) = plan(max_workers=1).places[0].gpus
    assert gpu.identity.uuid == solo.submit(lambda: str(torch.cuda.get_device_properties(0).uuid)).result()
    assert not gpu.identity.is_mig and gpu.identity.bus_id.count(":") == 2


@pytest.mark.gpu
@pytest.mark.timeout(90)
def test_a_real_worker_refuses_another_gpu_than_it_was_given(new_pool, monkeypatch):
    found = discovery.find_gpus
    wrong = [identity.Identity("other", "other")]
    monkeypatch.setattr(discovery, "find_gpus", lambda launcher: discovery.GPUs(found(launcher).entries[:1], "", wrong))
    with pytest.raises(GPUPoolError, match="was given GPU-other, and sees GPU-"):
        new_pool(devices=[0]).submit(int).result()
