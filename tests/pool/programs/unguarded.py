"""A user's script: everything here lives in `__main__`, and there is no main guard."""

import copyreg
import dataclasses
import enum
import functools
import multiprocessing
import os
import pickle
import random
import signal
import threading
from multiprocessing.reduction import ForkingPickler
from pathlib import Path

import numpy as np
import psutil
import torch

from tests.support.checks import check
from tests.support.forms import WINDOWS
from tests.support.gates import PATIENCE

with open("runs.txt", "a") as runs:
    runs.write("once\n")

forks = []
if not WINDOWS:
    os.register_at_fork(before=lambda: forks.append(1))


def global_state():
    return {
        "start method": multiprocessing.get_start_method(allow_none=True),
        "picklers": (dict(copyreg.dispatch_table), dict(ForkingPickler._extra_reducers)),
        "signal handlers": {number: signal.getsignal(number) for number in signal.valid_signals()},
        "blocked signals": None if WINDOWS else signal.pthread_sigmask(signal.SIG_BLOCK, []),
        "environment": dict(os.environ),
        "threads": torch.get_num_threads(),
        "random": (random.getstate(), pickle.dumps(np.random.get_state()), torch.get_rng_state().tolist()),
        "cuda": torch.cuda.is_initialized(),
        "forks": len(forks),
    }


before = global_state()
# On Windows, a console is a child of the process that it was made for.
consoles = psutil.Process().children() if WINDOWS else []

from gpupool import GPUPoolExecutor  # noqa: E402


@check
def importing_starts_nothing():
    assert psutil.Process().children() == consoles
    assert threading.active_count() == 1


def load(name):
    global model
    model = name


model = None
executor = GPUPoolExecutor(1, initializer=load, initargs=("loaded",))


def run(function, *arguments):
    return executor.submit(function, *arguments).result(PATIENCE)


@check
def the_caller_stays_clean():
    assert run(lambda x: x + 1, torch.ones(1_000_000)).sum() == 2_000_000
    assert [row.item() for row in executor.map(torch.sum, torch.ones(3, 2))] == [2, 2, 2]
    assert [name for name, value in global_state().items() if value != before[name]] == []


@check
def a_global_set_by_the_initializer_lasts():
    assert [run(lambda: model), run(lambda: model), model] == ["loaded", "loaded", None]


cache = {}


def remember(key):
    cache[key] = True
    return sorted(cache)


@check
def a_cache_lasts_until_the_caller_changes_it():
    assert [run(remember, "a"), run(remember, "b"), cache] == [["a"], ["a", "b"], {}]
    cache["caller"] = True
    assert run(remember, "c") == ["c", "caller"]


scale = 1
weights = torch.zeros(100_000)


def helper(x):
    return x * scale


def uses_helper(x):
    return helper(x)


@check
def submit_sees_globals_as_they_are_at_each_call():
    global scale, helper
    futures = []
    for value in (1, 2, 3):
        scale = value
        futures.append(executor.submit(uses_helper, 10))
    helper = str
    futures.append(executor.submit(uses_helper, 10))
    assert [future.result() for future in futures] == [10, 20, 30, "10"]


@check
def a_global_tensor_changed_in_place_is_sent_again():
    assert run(lambda: weights.sum().item()) == 0
    weights.numpy()[54_321] = 5
    assert run(lambda: weights.sum().item()) == 5


@check
def map_looks_at_globals_once():
    global scale
    scale = 2
    results = executor.map(lambda x: x * scale, range(4), buffersize=1)
    scale = 100
    assert next(results) == 0
    assert run(lambda: scale) == 100
    assert list(results) == [2, 4, 6]


class Colour(enum.Enum):
    RED = 1
    BLUE = 2


@dataclasses.dataclass
class Sample:
    values: torch.Tensor
    colour: Colour = Colour.RED

    def scaled(self):
        return self.values * scale


class Refused(Exception):
    def __init__(self, who, why):
        super().__init__(f"{who}: {why}")
        self.why = why


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gain = torch.nn.Parameter(torch.tensor(3.0))

    def forward(self, x):
        return x * self.gain


@check
def instances_come_back_as_the_callers_class():
    got = run(lambda sample: dataclasses.replace(sample, colour=Colour.BLUE), Sample(torch.ones(2)))
    assert (type(got), got.colour, got.values.tolist()) == (Sample, Colour.BLUE, [1, 1])
    assert run(lambda sample: isinstance(sample, Sample) and sample.colour is Colour.BLUE, got)
    assert type(run(Net)) is Net
    assert run(Net(), torch.ones(1)).item() == 3


@check
def a_trip_leaves_the_callers_class_alone():
    global scale
    method = Sample.scaled
    got = run(Sample, torch.ones(1))
    scale = 7
    assert Sample.scaled is method
    assert got.scaled().item() == run(Sample.scaled, got).item() == 7


def refuse():
    raise Refused("worker", "no reason")


@check
def an_exception_comes_back_as_the_callers_class_with_its_source():
    error = executor.submit(refuse).exception()
    assert (type(error), str(error), error.why) == (Refused, "worker: no reason", "no reason")
    assert 'raise Refused("worker", "no reason")' in str(error.__cause__)


@functools.lru_cache(maxsize=100)
def fibonacci(n):
    return n if n < 2 else fibonacci(n - 1) + fibonacci(n - 2)


@torch.no_grad()
def grad_enabled():
    return torch.is_grad_enabled()


@torch.jit.script
def scripted(x: torch.Tensor) -> torch.Tensor:
    return x * 2 + 1


@check
def a_function_under_lru_cache_works():
    assert run(fibonacci, 80) == run(lambda: fibonacci(80)) == 23_416_728_348_467_685


@check
def a_function_under_no_grad_works():
    assert run(grad_enabled) is False


@check
def a_scripted_function_works():
    assert run(scripted, torch.ones(1)).item() == run(lambda x: scripted(x), torch.ones(1)).item() == 3


@check
def main_ran_once():
    executor.shutdown()
    assert Path("runs.txt").read_text() == "once\n"
