"""Random kills, cancels and interrupts: every value is right, and every loss has a cause."""

import concurrent.futures as cf
import contextlib
import functools
import gc
import os
import random
import signal
import time

import psutil
import pytest
import torch

from gpupool import TaskInterruptedError, WorkerCrashedError
from tests.support import leaks
from tests.support.checks import stored_results
from tests.support.faults import segfault, wait_until_gone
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


def one_round_of_batches(executor, chance, checkpoint):
    """Kill workers of both kinds during a `map_batches` that has bad items. Returns the results, by item."""
    count = 20 * TASKS
    crashing, *corrupt = chance.sample(range(count), 8)
    size = chance.choice([SMALL, LARGE // 8])

    def decode(number):
        if number in corrupt:
            raise ValueError(number)
        if number == crashing:
            segfault()
        return torch.full((size,), number)

    results = executor.map_batches(
        lambda x: (x.mul_(2), [os.getpid()] * len(x)),
        range(count),
        batch_size=4,
        preprocess=decode,
        postprocess=lambda number, row: (number, *row, os.getpid()),
        cpu_workers=4,
        return_exceptions=True,
        checkpoint=checkpoint,
    )
    moments = sorted(chance.sample(range(count // 2), 4))
    outputs = {}
    for number, got in enumerate(results):
        if number in corrupt:
            assert (type(got), got.args) == (ValueError, (number,))
        elif number == crashing:
            assert type(got) is WorkerCrashedError
        else:
            item, outputs[number], *pids = got
            assert item == number
            victim = pids[len(moments) % 2]  # a GPU worker and a CPU worker in turn
            if moments and number >= moments[0] and victim in leaks.workers():
                moments.pop(0)
                with contextlib.suppress(psutil.NoSuchProcess):
                    psutil.Process(victim).kill()
                wait_until_gone(victim)
    assert (number, moments) == (count - 1, [])
    return outputs


@pytest.mark.parametrize("seed", range(2))
def test_chaos_in_map_batches(new_pool, tmp_path, seed):
    chance = random.Random(seed)
    workers, memory = leaks.workers(), leaks.shared_memory()
    with new_pool(2, devices=None, retries=2) as executor:
        rounds = [one_round_of_batches(executor, chance, checkpoint) for checkpoint in (None, tmp_path / "job.db")]
    assert all(bool((got == 2 * number).all()) for outputs in rounds for number, got in outputs.items())
    assert stored_results(tmp_path / "job.db") == len(rounds[1])
    del rounds
    gc.collect()
    eventually(lambda: leaks.workers() <= workers, "the workers to end", patience=20)
    eventually(lambda: leaks.shared_memory() <= memory, "the memory to be freed", patience=20)


@pytest.mark.slow
@pytest.mark.parametrize("form", [[], ["--batches"]], ids=["map", "map_batches"])
def test_the_long_form_passes_when_shrunk(form):
    done = run_python(ROOT / "benchmarks" / "chaos.py", "--tasks", 1500, "--kills", 10, "--workers", 2, *form)
    assert "1,500 tasks, 10 kills" in done.stdout
