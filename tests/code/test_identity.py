"""What is one object in a script is one object in the worker, and what the initializer loaded stays loaded."""

import pytest

pytestmark = pytest.mark.also_ray

SAME = {
    "sentinel": "MISSING = object()\ndef task(x=MISSING): return x is MISSING",
    "function": "def act(): pass\nTABLE = {act: 1}\ndef task(): return act in TABLE",
    "generator": """
        from random import Random, random
        def task(): __import__("random").seed(0); return random() == Random(0).random()
    """,
    "enum": """
        import enum
        class Planet(enum.Enum):
            EARTH = 1, 2
            def __init__(self, mass, radius): self.mass = mass
        def task(): return Planet.EARTH.mass == 1
    """,
    "subclass hook": """
        NAMES = []
        class Base:
            def __init_subclass__(cls, name): NAMES.append(name)
        class Sub(Base, name="sub"): pass
        def task(): return Sub() and NAMES == ["sub"]
    """,
    "annotations": """
        import typing
        Id, P = typing.NewType("Id", int), typing.ParamSpec("P")
        def task(*args: P.args, n: Id = 1): return Id(n) == 1
    """,
    "dispatch": """
        import functools
        @functools.singledispatch
        def is_int(x): return False
        is_int.register(int, lambda x: True)
        def task(): return is_int(1) and not is_int("")
    """,
    "slots": """
        import typing
        class Slim: __slots__ = ("a",)
        class Pair(typing.NamedTuple): a: int
        def task(): return not hasattr(Slim(), "__dict__") and Pair(1).a == 1
    """,
    "operator": "import torch\nrelu = torch.ops.aten.relu\ndef task(): return relu(torch.tensor(-1)).item() == 0",
    "hook": """
        import torch
        weight = torch.nn.Parameter(torch.ones(()))
        weight.register_hook(lambda grad: grad * 5)
        def task(): weight.backward(); return weight.grad.item() == 5
    """,
}


@pytest.mark.parametrize("source", SAME.values(), ids=SAME)
def test_code_means_in_a_worker_what_it_means_in_the_script(solo, cell, source):
    cell(source)
    assert solo.submit(cell.task).result() is True


def test_a_mapped_optimizer_trains_the_global_model(solo, cell):
    cell("""
        import torch
        net = torch.nn.Linear(1, 1)
        def step(optimizer):
            before = net.bias.item()
            net.bias.sum().backward()
            optimizer.step()
            return round(before - net.bias.item(), 3)
        optimizers = [torch.optim.SGD(net.parameters(), lr=rate) for rate in (1.0, 2.0)]
    """)
    assert list(solo.map(cell.step, cell.optimizers)) == [1, 2]


def test_a_global_given_to_the_initializer_keeps_what_that_did_to_it(new_pool, cell):
    cell("""
        import torch
        net = torch.nn.Linear(1, 1)
        def setup(given):
            global net
            net = given.double()
        def task(): return net.weight.dtype is torch.float64
    """)
    assert new_pool(initializer=cell.setup, initargs=(cell.net,)).submit(cell.task).result()


def test_a_loaded_value_outlasts_tasks_that_tie_its_holder_to_other_things(new_pool, cell):
    cell("""
        config = {"size": 1}
        STATE = {"config": config}
        class Holder: model = None
        def setup(): STATE["model"] = Holder.model = "loaded"
        def as_global(): return config and (STATE["model"], Holder.model)
        def as_argument(config, holder): return STATE["model"], holder.model
    """)
    executor = new_pool(initializer=cell.setup)
    for _ in range(2):
        assert executor.submit(cell.as_global).result() == ("loaded", "loaded")
        assert executor.submit(cell.as_argument, cell.config, cell.Holder()).result() == ("loaded", "loaded")


def test_a_write_to_an_argument_that_is_also_a_global_ends_with_its_task(solo, cell):
    cell("""
        import torch
        x = torch.zeros(1)
        def bump(given): given += 1; return x.item()
        def read(): return x.item(), x.device.type
    """)
    for _ in range(2):
        assert solo.submit(cell.bump, cell.x).result() == 1
        assert solo.submit(cell.read).result() == (0, "cpu")


def test_an_attribute_deleted_from_a_class_is_gone(solo, cell):
    cell("class C: x = 1\ndef task(): return hasattr(C, 'x')")
    assert solo.submit(cell.task).result()
    del cell.C.x
    assert not solo.submit(cell.task).result()


def test_a_loader_follows_a_module_that_it_imports_itself(solo, cell, new_module):
    module = new_module("def value(): return 1")
    module.load()
    cell(f"from gpupool import per_worker\n@per_worker\ndef load():\n import {module.name} as m; return m.value()")
    assert solo.submit(cell.load).result() == 1
    module.reload("def value(): return 2")
    assert solo.submit(cell.load).result() == 2
