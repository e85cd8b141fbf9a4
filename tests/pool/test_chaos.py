"""Random kills, cancels and interrupts: every value is right, and every loss has a cause."""

import concurrent.futures as cf
import contextlib
import functools
import gc
import os
import random
import signal
import time

import pytest
import torch

from gpupool import TaskInterruptedError, WorkerCrashedError
from tests.support import leaks
from tests.support.faults import wait_until_gone
from tests.support.gates import PATIENCE, eventually
from tests.support.scripts import ROOT, run_python
from tests.support.tasks import LARGE, SMALL

TASKS = 24


def outcome(future):
    try:
        return future.result(PATIENCE)
    except (cf.CancelledError, TaskInterruptedError, WorkerCrashedError) as error:
        return error


def one_round(executor, chance, log, action):
    """Disturb a mix of submitted and mapped tasks once. Returns the inputs and results that got through."""

    def task(log, number, x):
        with open(log, "a") as file:
            file.write(f"{number} {os.getpid()}\n")
        time.sleep(0.002)
        return x.mul_(2)

    def starts():
        return [tuple(map(int, line.split())) for line in log.read_text().split("\n")[:-1]]

    log.touch()
    inputs = [torch.full((chance.choice([SMALL, LARGE]),), chance.random()) for _ in range(2 * TASKS)]
    futures = [executor.submit(task, log, number, inputs[number]) for number in range(TASKS)]
    numbers = range(TASKS, 2 * TASKS)
    mapped = executor.map(functools.partial(task, log), numbers, inputs[TASKS:], return_exceptions=True)
    moment = chance.randrange(1, TASKS if action == "cancel" else 2 * TASKS)
    eventually(lambda: len(starts()) >= moment, "tasks to start")

    if action == "kill":
        _, victim = starts()[moment - 1]
        os.kill(victim, signal.SIGKILL)
        wait_until_gone(victim)
    elif action == "cancel":
        for future in chance.sample(futures, TASKS // 2):
            future.cancel()
    else:
        executor.interrupt()

    outcomes = [outcome(future) for future in futures]
    with contextlib.suppress(cf.CancelledError, TaskInterruptedError):
        for got in mapped:
            outcomes.append(got)
    assert len(outcomes) == 2 * TASKS or action == "interrupt"

    errors = [type(got) for got in outcomes if not isinstance(got, torch.Tensor)]
    allowed = {
        "kill": {WorkerCrashedError},
        "cancel": {cf.CancelledError},
        "interrupt": {cf.CancelledError, TaskInterruptedError},
    }
    assert set(errors) <= allowed[action]
    assert errors.count(WorkerCrashedError) <= 2
    started = [number for number, _ in starts()]
    assert len(started) == len(set(started))
    assert not any(futures[number].cancelled() for number in started if number < TASKS)
    return [pair for pair in zip(inputs, outcomes, strict=False) if isinstance(pair[1], torch.Tensor)]


@pytest.mark.parametrize("seed", range(2))
def test_chaos(new_pool, tmp_path, seed):
    chance, survivors = random.Random(seed), []
    actions = ["kill", "kill", "cancel", "interrupt"] * 3
    chance.shuffle(actions)
    workers, memory = leaks.workers(), leaks.shared_memory()
    with new_pool(3, devices=None) as executor:
        for number, action in enumerate(actions):
            pairs = one_round(executor, chance, tmp_path / f"starts{number}", action)
            assert all(torch.equal(got, x * 2) for x, got in pairs)
            survivors += pairs[::8]
    assert all(torch.equal(got, x * 2) for x, got in survivors)
    del pairs, survivors
    gc.collect()
    assert leaks.workers() <= workers
    eventually(lambda: leaks.shared_memory() <= memory, "the memory to be freed", patience=20)


def test_the_long_form_passes_when_shrunk():
    done = run_python(ROOT / "benchmarks" / "chaos.py", "--tasks", 1500, "--kills", 10, "--workers", 2)
    assert "1,500 tasks, 10 kills" in done.stdout
