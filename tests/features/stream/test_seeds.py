"""A stream's random numbers are its own, whatever else runs on its worker."""

import random

import numpy as np
import pytest
import torch

from gpupool import current_worker


def seed(number):
    random.seed(number)
    np.random.seed(number)
    torch.manual_seed(number)


def draw():
    on_device = torch.rand(1, device=current_worker().device)
    return random.gauss(0, 1), np.random.randn(), torch.rand(1).item(), on_device.item()


def produce(number=None):
    if number is not None:
        seed(number)
    for _ in range(6):
        yield draw()


def are_all_different(draws):
    return all(len(set(column)) == len(column) for column in zip(*draws, strict=True))


@pytest.mark.contract
@pytest.mark.parametrize("between", [int, draw, lambda: seed(9)], ids=["idle", "draws", "seeds"])
def test_seeded_streams_each_get_the_numbers_that_they_would_alone(solo, between):
    alone = [solo.submit(lambda number: list(produce(number)), number).result() for number in (1, 2)]
    streams = [solo.stream(produce, number, buffersize=1) for number in (1, 2)]
    together = [(solo.submit(between).result(), pair)[1] for pair in zip(*streams, strict=True)]
    assert together == list(zip(*alone, strict=True))


def test_streams_and_tasks_on_a_seeded_worker_never_repeat_each_others_numbers(solo):
    solo.submit(seed, 0).result()
    draws = []
    for pair in zip(*[solo.stream(produce, buffersize=1) for _ in range(2)], strict=True):
        draws += [*pair, solo.submit(draw).result()]
    draws.append(solo.submit(draw).result())
    assert len(draws) == 19 and are_all_different(draws)


def test_a_stream_alone_goes_on_from_its_workers_seed(solo):
    expected = solo.submit(lambda: list(produce(3))).result()
    solo.submit(seed, 3).result()
    assert list(solo.stream(produce)) == expected


def test_a_stream_that_draws_nothing_leaves_the_tasks_their_sequence(solo):
    expected = solo.submit(lambda: list(produce(4))).result()
    solo.submit(seed, 4).result()
    assert [solo.submit(draw).result() for _ in solo.stream(range, 6, buffersize=1)] == expected
