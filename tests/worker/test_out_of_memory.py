"""A task that runs out of memory costs nothing that its worker had loaded."""

import weakref

import torch

from tests.support.tasks import kept


def test_out_of_memory_frees_the_tasks_memory_and_keeps_the_worker(solo):
    def task(argument):
        scratch = torch.ones(10)
        kept().update(model="loaded", watched=[weakref.ref(argument), weakref.ref(scratch)])
        raise torch.OutOfMemoryError("full")

    error = solo.submit(task, torch.ones(10)).exception()
    assert type(error) is torch.OutOfMemoryError
    after = solo.submit(lambda: (kept().pop("model"), [ref() for ref in kept().pop("watched")]))
    assert after.result() == ("loaded", [None, None])
