"""State that code is not given: its items' globals, caches, modules' containers, random generators."""

import sys

import numpy as np
import pytest

from gpupool._code import reachable

pytestmark = pytest.mark.also_ray

JOBS = {
    "instances": "[Job() for _ in range(6)]",
    "nested, and late in the list": "[*[lambda: SETTINGS and LR * Job.sign] * 5, partial(apply, {'a': [Job()]})]",
    "bound methods": "tuple(Job().__call__ for _ in range(6))",
    "an array": "numpy.array([Job() for _ in range(6)])",
    "arrays in a list": "[partial(apply, {'a': part, 'b': []}) for part in numpy.array([[Job()]] * 6)]",
    "plain records with a cycle": "[partial(apply, (loop := {'a': [Job()]}).update(loop=loop) or loop)] * 6",
    "a library's subclass": "[abc.ABCMeta('Made', (Job,), {'__module__': 'abc'})()] * 6",
}


@pytest.mark.parametrize("change", ["LR = {}", "SETTINGS['lr'] = {}", "Job.sign = {}"])
@pytest.mark.parametrize("jobs", JOBS.values(), ids=JOBS)
def test_a_maps_items_see_the_globals_of_the_call(solo, cell, gate, jobs, change):
    cell("""
        import abc, numpy
        from functools import partial
        LR, SETTINGS = 1, {"lr": 1}
        class Job:
            sign = 1
            def __call__(self): return LR * SETTINGS["lr"] * self.sign
        def apply(holder): return holder["a"][0]()
        def run(job): return job()
    """)
    cell(f"jobs = {jobs}")
    solo.submit(gate.hold)
    maps, expected = [], []
    for value in (1, 2, 3):
        cell(change.format(value))
        maps.append(solo.map(cell.run, cell.jobs))
        expected.append([job() for job in cell.jobs])
    gate.open()
    assert [list(results) for results in maps] == expected


def test_code_is_found_behind_plain_data_that_is_shared_deep_or_circular():
    def function():
        pass

    circular, deep, shared = [], [function], [[[0]]] * 1000
    circular += circular, circular
    for _ in range(50):
        deep = [{"key": deep}]
    for roots in ([circular, deep], [shared] * 1000 + [(deep,)], [{"key": np.array([function])}]):
        assert list(reachable.code_in(roots, reachable.members)) == [function]


def test_items_whose_code_will_not_pickle_each_fail_and_the_others_run(solo, cell):
    cell("""
        import threading
        lock, LR = threading.Lock(), 5
        class Bad:
            def __call__(self): return LR, lock
        class Good:
            def __call__(self): return LR
    """)
    jobs = [cell.Bad(), cell.Good(), cell.Bad()]
    first, second, third = solo.map(lambda job: job(), jobs, return_exceptions=True)
    assert second == 5 and "the global 'lock'" in str(first) and "the global 'lock'" in str(third)


CACHED = {
    "directly": ("return LR", "LR = 2"),
    "through a helper": ("return helper()", "SETTINGS['lr'] = 2"),
    "in a class": ("return Config.lr", "Config.lr = 2"),
}


@pytest.mark.parametrize(("body", "change"), CACHED.values(), ids=CACHED)
def test_a_cache_lasts_until_the_caller_changes_what_its_function_reads(solo, cell, gate, body, change):
    cell(
        f"""
        import functools
        LR, SETTINGS, OTHER = 1, {{"lr": 1}}, 0
        class Config: lr = 1
        def helper(): return SETTINGS["lr"]
        @functools.lru_cache
        def rate():
            gate.arrive()
            {body}
        def task(settings): return rate() + 0 * OTHER
        """,
        gate=gate,
    )
    for other in range(3):
        cell(f"OTHER = {other}")
        assert solo.submit(cell.task, cell.SETTINGS).result() == 1
    assert len(gate.arrivals()) == 1
    cell(change)
    assert solo.submit(cell.task, cell.SETTINGS).result() == 2


PACKAGE = """
    import torch
    outputs, calls, DEFAULTS = {}, [], {"scale": 1}
    def remember(name, output): outputs[name] = output
    def hook(module, inputs, output):
        remember("last", output)
        calls.append(1)
    def make():
        model = torch.nn.Identity()
        model.register_forward_hook(hook)
        model.outputs, model.calls = outputs, calls
        return model
    class Scaler:
        def __init__(self): self.settings = DEFAULTS
        def __call__(self, x): return x * self.settings["scale"]
"""


def test_a_dict_that_a_packages_hook_fills_is_the_one_that_its_model_holds(solo, cell, new_module):
    package = new_module(PACKAGE).load()
    cell(
        """
        from functools import partial
        model = package.make()
        model(-1)
        bare = package.make()
        del bare.outputs
        outputs = package.outputs
        def given(model, x): model(x); return model.outputs["last"]
        def as_global(x): return given(model, x)
        def imported(x): found = outputs; bare(x); return found["last"]
        """,
        package=package,
    )
    for function in (cell.imported, cell.as_global, cell.partial(cell.given, cell.model)):
        assert list(solo.map(function, range(3))) == [0, 1, 2]
    assert solo.submit(cell.given, cell.model, 7).result() == 7
    assert solo.submit(lambda model: (model.outputs, model.calls), cell.model).result() == ({"last": -1}, [1])


def test_so_is_a_dict_of_one_of_the_packages_classes(solo, new_module):
    package = new_module("""
        class Store: outputs = {}
        class Model:
            def __init__(self): self.outputs = Store.outputs
            def __call__(self, x):
                Store.outputs["last"] = x
                return self.outputs["last"]
    """).load()
    model = package.Model()
    model(-1)
    assert list(solo.map(model, range(3))) == [0, 1, 2]


def test_a_dict_that_a_package_only_reads_is_copied(solo, new_module):
    package = new_module(PACKAGE).load()
    maps = []
    for scale in (2, 3):
        package.DEFAULTS["scale"] = scale
        maps.append(solo.map(package.Scaler(), [1] * 4, buffersize=1))
    assert list(zip(*maps, strict=True)) == [(2, 3)] * 4
    assert solo.submit(lambda name: sys.modules[name].DEFAULTS, package.__name__).result() == {"scale": 1}


PRELUDE = "import functools, random, numpy as np, torch\n"
# The name that the warning gives, and a script with a `task`.
DRAWS = {
    "rng": "rng = np.random.default_rng(0)\ndef task(i): return rng.random()",
    "legacy": "legacy = np.random.RandomState(0)\ndef task(i): torch.manual_seed(i); return legacy.rand()",
    "g": "g = torch.Generator()\ndef task(i): return torch.rand(1, generator=g)",
    "closed": "def make(closed): return lambda i: closed.random()\ntask = make(random.Random(0))",
    "source": "task = functools.partial(lambda i, source: source.random(), source=random.Random(0))",
    "Noise.own": """class Noise:
        def __init__(self): self.own, self.seed = np.random.default_rng(0), 0
        def __call__(self, i): return self.own.random() + self.seed\ntask = Noise()""",
    "table['noise']": "table = {'noise': random.Random(0)}\ndef task(i): return table['noise'].random()",
}


@pytest.mark.parametrize("how", ["map", "submit"])
@pytest.mark.parametrize("name", DRAWS)
def test_a_captured_generator_that_tasks_advance_gets_one_warning(new_pool, cell, notices, name, how):
    cell(PRELUDE + DRAWS[name])
    executor = new_pool(2)
    if how == "map":
        list(executor.map(cell.task, range(6)))
    else:
        for item in range(6):
            executor.submit(cell.task, item).result()
    assert len(notices("random generator")) == len(notices(f"`{name}`", "Seed each item")) == 1


NO_DRAWS = {
    "unused": "rng = random.Random(0)\ndef task(i): return rng.getstate()[0]",
    "seeded": "g = torch.Generator()\ndef task(i): g.manual_seed(i); return torch.rand(1, generator=g)",
    "replaced": "rng = random.Random(0)\ndef task(i):\n global rng\n rng = random.Random(i); return rng.random()",
    "the default": "draw = random.random\ndef task(i): return draw(), np.random.rand()",
}


@pytest.mark.parametrize("source", NO_DRAWS.values(), ids=NO_DRAWS)
def test_a_generator_that_repeats_no_numbers_gets_no_warning(pool, cell, notices, source):
    cell(PRELUDE + source)
    for item in range(4):
        pool.submit(cell.task, item).result()
    cell(PRELUDE + source)
    list(pool.map(cell.task, range(6)))
    assert notices("random generator") == []


def test_one_stream_may_draw_from_a_global_generator(solo, cell, notices):
    cell(PRELUDE + "rng = random.Random(0)\ndef numbers(): yield from (rng.random() for _ in range(9))")
    assert list(solo.stream(cell.numbers)) == list(cell.numbers())
    assert notices("random generator") == []


def test_a_generator_for_each_task_gets_no_warning(pool, cell, notices):
    cell(PRELUDE + "def draw(rng): return rng.random()\ndef task(): return own.random()")
    list(pool.map(cell.draw, [cell.np.random.default_rng(seed) for seed in range(4)]))
    for _ in range(4):
        cell("own = random.Random(0)")
        pool.submit(cell.task).result()
        pool.submit(cell.functools.partial(cell.draw, cell.random.Random(0))).result()
    assert notices("random generator") == []
