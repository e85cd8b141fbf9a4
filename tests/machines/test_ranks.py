"""Which GPUs the ranks of a group see on a simulated machine, and what they are told."""

import os

import pytest

from gpupool._distributed.torchrun import Tries, setups_for
from tests.machines.simulated import CUDA
from tests.ranks.tasks import needs_ranks

PLACE = CUDA, "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK"


def group_of(backend, *ranks):
    return setups_for([backend.setups[rank] for rank in ranks], port=1, tries=Tries(0, 0))


def places(setups):
    return [tuple(setup.environment[name] for name in PLACE) for setup in setups]


@needs_ranks
def test_a_map_runs_four_pairs_side_by_side_on_eight_gpus(machine, new_pool, gate):
    def task(_):
        gate.meet(8)
        return tuple(os.environ[name] for name in PLACE)

    results = new_pool(None, devices="cuda").options(ranks=2).map(task, range(4))
    pairs = ["0,1", "2,3", "4,5", "6,7"]
    assert sorted(results) == [[(pair, "0", "2", "0"), (pair, "1", "2", "0")] for pair in pairs]


def test_the_gpu_that_a_rank_opens_is_its_workers_and_is_the_one_at_its_local_rank(machine, plan, monkeypatch):
    monkeypatch.setenv(CUDA, "7,2,5,4")
    backend = plan()
    for rank, setup in zip((1, 2, 3), group_of(backend, 1, 2, 3), strict=True):
        seen = machine.seen_under(setup.environment[CUDA])
        assert [str(card.uuid) for card in seen] == list(setup.gpu_uuids)
        assert setup.own_gpu == int(setup.environment["LOCAL_RANK"])
        assert seen[setup.own_gpu] is machine.cards[(7, 2, 5, 4)[rank]]
        assert setup.cores == backend.setups[rank].cores
        assert not {"NCCL_HOSTID", "ACCELERATE_USE_CPU"} & setup.environment.keys()


def test_ranks_that_share_a_gpu_are_each_a_node_and_a_machine_to_nccl(machine, plan):
    setups = group_of(plan([3, 4], max_workers=3), 0, 1, 2)
    assert places(setups) == [("3", "0", "1", "0"), ("4", "0", "1", "1"), ("3", "0", "1", "2")]
    assert len({setup.environment["NCCL_HOSTID"] for setup in setups}) == 3
    assert {(setup.own_gpu, len(setup.gpu_uuids)) for setup in setups} == {(0, 1)}


@pytest.mark.parametrize(
    ("options", "visible"), [({"gpus_per_worker": 2}, ["0,1", "2,3"]), ({"devices": [[0], [1, 2]]}, ["0", "1,2"])]
)
def test_ranks_with_several_gpus_are_each_a_node_that_sees_its_own(machine, plan, options, visible):
    setups = group_of(plan(**options), 0, 1)
    assert places(setups) == [(visible[0], "0", "1", "0"), (visible[1], "0", "1", "1")]
    assert "NCCL_HOSTID" not in setups[0].environment


def test_mig_instances_are_each_a_node(machine, plan, monkeypatch):
    names = [instance.name for instance in machine.split(0, 1) + machine.split(1, 1)]
    monkeypatch.setenv(CUDA, ",".join(names))
    assert places(group_of(plan(), 0, 1)) == [(names[0], "0", "1", "0"), (names[1], "0", "1", "1")]
