"""A request that kills its worker, and named tuples from several processes."""

import collections
import os

import torch

from gpupool import WorkerCrashedError

Observation = collections.namedtuple("Observation", "value")


def test_with_retries_a_request_that_kills_its_worker_fails_alone(new_pool):
    def policy(batch):
        return os._exit(1) if 2 in batch else batch

    with new_pool(retries=2).batched(policy, max_batch_size=6, batch_timeout=30) as predict:
        futures = [predict.submit(number) for number in range(6)]
        assert isinstance(futures.pop(2).exception(), WorkerCrashedError)
        assert [future.result().item() for future in futures] == [0, 1, 3, 4, 5]


def test_named_tuples_are_of_their_own_class_on_both_sides(solo):
    with solo.batched(lambda batch: ([type(batch) is Observation], batch, batch.value.max(1))) as predict:
        was_own, back, largest = predict(Observation(torch.tensor([1, 5])))
    assert (was_own, type(back), largest.values.item()) == (True, Observation, 5)
