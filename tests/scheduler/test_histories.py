"""The simulator checks its invariants at every instruction and each time that it settles. This gives it histories."""

import math
import operator
import random

from gpupool._scheduler.lifecycle import Lifecycle
from gpupool._scheduler.lifecycle.table import TRANSITIONS
from gpupool._scheduler.model import DurationEstimate
from tests.scheduler.simulator import FOR_EVER, LONGEST_OWN_TIMEOUT, QUICK, SLOW, UNTIL_SIGNALLED, Simulator, Task

HISTORIES, STEPS = 2000, 70


def submit_some(rng, sim, kinds, options_share):
    seconds, estimate = rng.choice(kinds)
    for _ in range(rng.choice([1, 1, 2, 6])):
        rank = rng.randrange(len(sim.devices)) if rng.random() < 0.15 else None
        nbytes, retries = rng.choice([0, 0, 1 << 20, 1 << 30]), rng.choice([0, 1, 2])
        hangs = rng.choice([UNTIL_SIGNALLED, FOR_EVER]) if rng.random() < 0.1 else None
        task = Task(estimate, seconds, nbytes, retries, rank, rng.random() < 0.1, hangs)
        task.is_expendable = rng.random() < 0.3
        if rank is None and not task.opens_stream and rng.random() < options_share:
            timeout = rng.choice([None, None, 0.25, LONGEST_OWN_TIMEOUT, math.inf])
            task.with_options(rng.choice([-1, 0, 0, 1, 2]), is_fresh=rng.random() < 0.4, timeout=timeout)
        sim.submit(task, at_once=rng.random() < 0.2)


def disturb(rng, sim, worker):
    choice = rng.random()
    if choice < 0.2 and sim.unfinished:
        sim.cancel(rng.choice(sorted(sim.unfinished, key=operator.attrgetter("number"))))
    elif choice < 0.4:
        sim.interrupt(worker, is_awaited=rng.random() < 0.5)
    elif choice < 0.5:
        sim.disconnect(worker)
    elif choice < 0.6 and worker.running:
        sim.lose_context(worker)
    elif choice < 0.6 and not worker.ready:
        sim.find_no_room(worker)
    elif choice < 0.75 and not worker.ready and not worker.is_frozen():
        sim.find_gpu_full(worker, in_initializer=rng.random() < 0.5)
    elif choice < 0.61:
        sim.taken.add(worker.rank)
    elif choice < 0.62:
        sim.unlaunchable.add(worker.rank)
    elif choice < 0.67:
        worker.lingers = True
    elif choice < 0.7:
        sim.dismiss(worker)
    elif choice < 0.78:
        sim.suspend(worker)
    else:
        sim.die(worker, final=rng.random() < 0.1, loses_reports=rng.random() < 0.3)


def launch_ahead(rng, sim, worker):
    """The overlap is short, so the trouble that only it can have comes at once."""
    sim.leave_computing(worker)
    while (step := sim.next_step(worker)) in (sim.claim, sim.start):
        step(worker)
    for _ in range(rng.randint(0, 2) if worker.running else 0):
        if rng.random() < 0.5 and not worker.computing.outcome:
            sim.interrupt_kernels(worker, grace=rng.choice([0.5, 2.0, 30.0]))
        else:
            sim.interrupt(worker, is_awaited=rng.random() < 0.5)
    if rng.random() < 0.2:
        rng.choice([sim.lose_context, sim.disconnect])(worker)


def go_on(rng, sim, worker, scarcity):
    is_free = worker.ready and not (worker.ending or worker.running or worker.claimed or worker.is_in_batch)
    is_free = is_free and not worker.computing
    task = worker.running
    if worker.is_frozen() and not worker.killed:
        if rng.random() < 0.2:
            sim.resume(worker)
    elif task and not (worker.computing or task.hangs or task.peers) and sim.may_overlap(task) and rng.random() < 0.8:
        launch_ahead(rng, sim, worker)
    elif worker.unreported and rng.random() < 0.6:
        sim.report(worker, out_of_memory=rng.random() < scarcity, is_downloading=rng.random() < 0.3)
    elif worker.downloading and rng.random() < 0.3:
        sim.finish_download(worker)
    elif worker.streams and rng.random() < 0.3:
        sim.close_stream(worker)
    elif sim.serves_clients(worker) and is_free and rng.random() < 0.3:
        sim.start_batch(worker)
    else:
        for _ in range(rng.randint(1, 4)):
            if sim.workers.get(worker.rank) is worker and (step := sim.next_step(worker)):
                step(worker)


def live_through(rng, simulator=Simulator, submit_some=submit_some):
    gpus = rng.randint(1, 3)
    devices = [f"cuda:{rank % gpus}" for rank in range(rng.choice([1, 2, 2, 3, 4, 7]))]
    lifetime, timeout = rng.choice([None, None, 1, 2, 5]), rng.choice([None, 0.25, 3.0])
    sim = simulator(
        devices, lifetime, timeout, has_clients=rng.random() < 0.2, idle_timeout=rng.choice([None, None, None, 2.0])
    )
    kinds = [(seconds, DurationEstimate()) for seconds in (QUICK, 1e-3, SLOW)]
    demand, trouble, scarcity = rng.choice([0.05, 0.2]), rng.choice([0.02, 0.1, 0.4]), rng.choice([0.3, 0.8])
    options_share = rng.choice([0, 0.2, 0.8])
    for _ in range(STEPS):
        worker = rng.choice(list(sim.workers.values())) if sim.workers else None
        if worker is None and sim.room_pauses:
            sim.wait(1.0)
        elif worker is None or rng.random() < demand:
            submit_some(rng, sim, kinds, options_share)
        elif rng.random() < trouble:
            disturb(rng, sim, worker)
        elif rng.random() < 0.15:
            sim.wait(rng.choice([0.125, 0.25, 1.0, 4.0]))
        else:
            go_on(rng, sim, worker, scarcity)
        # The supervisor may read several events before it plans.
        if rng.random() < 0.7:
            sim.settle()
    shut_down(rng, sim)


def shut_down(rng, sim):
    if rng.random() < 0.15:
        sim.terminate(kill=rng.random() < 0.5)
    sim.closing = True
    sim.drain()
    while sim.unfinished and (streaming := [worker for worker in sim.workers.values() if worker.streams]):
        are_fresh = all(task.is_fresh for task in sim.unfinished)
        assert are_fresh or any(task.ranks for task in sim.unfinished), "a task waits for a stream to close"
        sim.close_stream(streaming[0])
        sim.drain()
    assert not sim.unfinished, "a task never ended"
    for worker in sim.workers.values():
        sim.dismiss(worker)
    sim.drain()
    assert not sim.workers, "a worker never ended"


def test_the_invariants_hold_in_every_history_and_the_histories_cover_the_table(monkeypatch):
    find, taken = Lifecycle._find_transition, set()

    def find_and_note(lifecycle, event):
        row = find(lifecycle, event)
        taken.add(id(row))
        return row

    monkeypatch.setattr(Lifecycle, "_find_transition", find_and_note)
    for seed in range(HISTORIES):
        try:
            live_through(random.Random(seed))
        except Exception as error:
            raise AssertionError(f"in the history with seed {seed}") from error
    missed = [row.condition.__name__ for row in TRANSITIONS if id(row) not in taken]
    assert missed == ["always_dies_idle"]  # it takes a longer history, which `test_lifecycle` has
