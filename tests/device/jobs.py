"""Random jobs whose tasks do all that a task may with streams, and the check that a pool gives what a loop gives."""

import random

import torch
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only

from gpupool import share
from tests.support.fake_cuda import kernels
from tests.support.fake_cuda.kernels import side_stream
from tests.support.tasks import LARGE, SMALL, kept

# In a block, but too small to be copied beside a task.
MIDDLE = 20_000
IN_A_BLOCK = 64 << 10


def plain(x):
    return x + 1


def in_place(x):
    return x.mul_(2)


def unchanged(x):
    return x


def reduced(x):
    return x[-SMALL:] + x[:SMALL]


def to_number(x):
    return x[-1].item()


def grown(x):
    return x[-1:].expand(LARGE) + 1


def with_gaps(x):
    return (x + 1)[::8]


def with_scratch(x):
    """Its scratch memory is free again long before its kernels have run."""
    return (x + 1) + (x + 2)


def on_side_stream(x):
    with side_stream(after_current=True):
        return x + 1


def read_on_side_stream(x):
    """An argument in a block is whole on any stream. A smaller one is only on the current stream."""
    with side_stream("reader", after_current=x.nbytes < IN_A_BLOCK):
        return x + 1


def into_static_buffer(x):
    """The next such task overwrites the result, on a stream that waits for nothing of this one's."""
    turn = kept()["turn"] = 1 - kept().get("turn", 0)
    with side_stream(f"static {turn}", after_current=x.nbytes < IN_A_BLOCK):
        if (key := ("static", x.numel())) not in kept():
            kept()[key] = torch.empty_like(x)
        return kept()[key].copy_(x)


def leaving_its_stream_current(x):
    result = x + 1
    kernels.switch_stream("left")
    return result


def with_host_tensor(x):
    return x + 1, torch.arange(float(x.numel()))


STEPS = [
    plain,
    in_place,
    unchanged,
    reduced,
    to_number,
    grown,
    with_gaps,
    with_scratch,
    on_side_stream,
    read_on_side_stream,
    into_static_buffer,
    leaving_its_stream_current,
    with_host_tensor,
]
_FOR_ONE_TENSOR = into_static_buffer, leaving_its_stream_current


def run(step, value):
    """`step` is a name, so that a call with one tensor needs no pickle."""
    return tree_map_only(torch.Tensor, globals()[step], value)


class Job:
    """Items for `run`, no two of whose tensors are alike."""

    def __init__(self, seed, count=12):
        self.random = random.Random(seed)
        self._sizes = self.random.choice([[SMALL, MIDDLE], [LARGE], [LARGE], [SMALL, MIDDLE, LARGE, LARGE + MIDDLE]])
        self._steps = [plain, *self.random.sample(STEPS, 3)]
        self._shared = [share(self._tensor()) for _ in range(2)]
        self.items = [self._item() for _ in range(count)]

    def _tensor(self):
        return torch.arange(float(self.random.choice(self._sizes))) + self.random.randrange(1 << 20)

    def _item(self):
        step = self.random.choice(self._steps)
        forms = ["tensor"] * 4
        if step is not in_place:
            forms += ["shared", "part of shared"]
        if step not in _FOR_ONE_TENSOR:
            forms += ["tuple", "dict"]
        match self.random.choice(forms):
            case "tensor":
                value = self._tensor()
            case "shared":
                value = self.random.choice(self._shared)
            case "part of shared":
                value = self.random.choice(self._shared)[self.random.randrange(1, 4) :]
            case "tuple":
                value = self._tensor(), "text", self._tensor()
            case "dict":
                value = {"one": self._tensor(), "many": [torch.full((SMALL,), self.random.random()) for _ in range(3)]}
        return step.__name__, value

    def expected(self):
        return [_copy(run(step, _copy(value))) for step, value in self.items]

    def results(self, executor):
        """By one of the ways to run it."""
        steps, values = zip(*self.items, strict=True)
        way = self.random.choice(["submit", 1, 1, 3, 5, 12])
        if way != "submit":
            return list(executor.map(run, steps, values, chunksize=way))
        return [future.result() for future in [executor.submit(run, *item) for item in self.items]]


def _copy(value):
    return tree_map_only(torch.Tensor, torch.clone, value)


def are_equal(got, expected):
    return tree_flatten(got)[1] == tree_flatten(expected)[1] and all(
        torch.equal(one, other) if isinstance(other, torch.Tensor) else one == other
        for one, other in zip(tree_leaves(got), tree_leaves(expected), strict=True)
    )


def problems(executor, seed, retries=None):
    """What goes wrong in that seed's job: races, and items that differ from a plain loop's."""
    executor.submit(kernels.reseed, seed).result()
    job = Job(seed)
    view = executor.options(retries=retries) if retries else executor
    compared = zip(job.items, job.results(view), job.expected(), strict=True)
    wrong = [f"a wrong result of {step}" for (step, _), got, expected in compared if not are_equal(got, expected)]
    return wrong + executor.take_races()
