"""Running a job against a store, without a pool."""

import contextlib
import uuid

from gpupool._checkpoint.job import Initializer, Job
from gpupool._checkpoint.store import Store


def opened(path, function=abs, constants=(), initializer=None, initargs=(), watched=(), **more_functions):
    job = Job({"function": function, **more_functions}, constants, Initializer(initializer, initargs), dict(watched))
    return contextlib.closing(Store(path, job))


def resume(path, items, compute=lambda item: uuid.uuid4().hex, **job):
    """Each item's result. By default that is random, so an equal one is a reused one."""
    with opened(path, **job) as store:
        results = []
        for item, entry in zip(items, store.find(items), strict=True):
            if entry.row is None:
                results.append(compute(item))
                store.write([entry], results[-1:])
            else:
                results += store.read([entry])
        return results
