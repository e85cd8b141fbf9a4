"""Groups in the simulator: they neither starve nor deadlock, whatever else happens."""

import random

import pytest

from gpupool._scheduler.model import DurationEstimate
from tests.scheduler.group_simulator import GroupSimulator, new_group
from tests.scheduler.simulator import FOR_EVER, QUICK, SLOW, UNTIL_SIGNALLED, submit_many
from tests.scheduler.test_histories import live_through, submit_some

HISTORIES = 400


def submit_with_groups(rng, sim, kinds, options_share):
    seconds, estimate = rng.choice(kinds)
    choice = rng.random()
    if choice < 0.45:
        hangs = rng.choice([UNTIL_SIGNALLED, FOR_EVER]) if rng.random() < 0.1 else None
        ranks, priority, timeout = rng.randint(1, len(sim.devices)), rng.choice([-1, 0, 0, 1]), rng.choice([None, 0.25])
        sim.submit(new_group(estimate, seconds, ranks, priority, timeout, retries=rng.choice([0, 1]), hangs=hangs))
    elif choice < 0.6:
        sim.run_all(estimate, seconds)
    else:
        submit_some(rng, sim, kinds, options_share)


def test_the_invariants_hold_in_every_history():
    simulators = []

    def simulator(*args, **options):
        simulators.append(GroupSimulator(*args, **options))
        return simulators[-1]

    for seed in range(HISTORIES):
        try:
            live_through(random.Random(seed), simulator, submit_with_groups)
        except Exception as error:
            raise AssertionError(f"in the history with seed {seed}") from error
    assert sum(sim.formed for sim in simulators) > HISTORIES


def warm(devices):
    sim = GroupSimulator(devices)
    sim.drain()
    return sim


def submit_groups(sim, count, ranks):
    groups = [sim.submit(new_group(DurationEstimate(), SLOW, ranks)) for _ in range(count)]
    sim.settle()
    return groups


@pytest.mark.parametrize("seconds", [QUICK, SLOW])
def test_an_endless_supply_of_small_tasks_does_not_starve_a_group(seconds):
    sim = warm([f"cuda:{rank}" for rank in range(4)])
    submit_many(sim, 20, seconds)
    (group,) = submit_groups(sim, 1, ranks=4)
    later = []
    for turn in range(60):  # the workers never come free at the same moment by themselves
        later += submit_many(sim, 2, seconds)
        sim.work(sim.workers[turn % 4])
        sim.settle()
        assert group.outcome or not any(task.starts for task in later)
    assert group.outcome == "done" and later[0].outcome == "done"


def test_eight_gpus_run_four_pairs_side_by_side():
    sim = warm([f"cuda:{rank}" for rank in range(8)])
    groups = submit_groups(sim, 6, ranks=2)
    assert list(sim.held.values()) == [[0, 1], [2, 3], [4, 5], [6, 7]]
    sim.drain()
    assert [group.outcome for group in groups] == ["done"] * 6


def test_a_group_waits_for_another_gpu_rather_than_share_one_or_take_the_cpu():
    sim = warm(["cuda:0", "cuda:1", "cpu", "cuda:0"])
    submit_many(sim, 1, SLOW, rank=1)
    (group,) = submit_groups(sim, 1, ranks=2)
    assert not sim.held
    sim.work(sim.workers[1])
    sim.settle()
    assert sim.held == {group: [0, 1]}
