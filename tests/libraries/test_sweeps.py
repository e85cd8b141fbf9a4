"""Sweeps with the real libraries: the pruning recipe, runs that catch an interrupt, and runs that repeat."""

import importlib.util
import itertools
import json
import re
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from gpupool import GPUPoolExecutor, TaskInterruptedError, current_worker, report
from tests.support.scripts import ROOT, run_python

RECIPE = ROOT / "examples/recipes/pruning.py"
ENDLESS = 10**6


@pytest.fixture(scope="module")
def with_libraries():
    for library in ("lightning", "transformers", "accelerate", "optuna"):
        if library not in sys.modules and not importlib.util.find_spec(library):
            pytest.skip(f"needs {library}")
    with GPUPoolExecutor(1) as executor:
        yield executor


def recipe():
    """In a worker, so that the tests' process imports none of its libraries."""
    sys.path.insert(0, str(RECIPE.parent))
    sys.modules["mpi4py"] = None  # or Lightning starts MPI
    return importlib.import_module(RECIPE.stem)


def interrupt_after_a_report(future):
    first = next(future.reports(), None) or future.result()
    assert future.interrupt(grace=60)
    assert isinstance(future.exception(), TaskInterruptedError) and "killed" not in str(future.exception())
    return first["step"]


def step_in(checkpoint):
    if checkpoint.is_dir():
        assert {"model.safetensors", "optimizer.pt"} <= {path.name for path in checkpoint.iterdir()}
        return json.loads((checkpoint / "trainer_state.json").read_text())["global_step"]
    return torch.load(checkpoint, map_location="cpu", weights_only=False)["global_step"]


@pytest.mark.slow
@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_a_run_of_the_recipe_stops_after_its_step_and_saves(with_libraries, tmp_path, library):
    future = with_libraries.submit(lambda: recipe().LIBRARIES[library][0](0.01, ENDLESS, tmp_path))
    reported = interrupt_after_a_report(future)
    assert future.exception().__cause__ is None
    steps = [step_in(checkpoint) for checkpoint in tmp_path.glob("checkpoint-*")]
    assert reported <= list(future.reports())[-1]["step"] <= max(steps) < ENDLESS


@pytest.mark.slow
def test_lightning_that_is_left_to_itself_saves_and_leaves_its_worker_interruptible(with_libraries, tmp_path, gate):
    def train():
        module = recipe()
        save = module.lightning.pytorch.callbacks.OnExceptionCheckpoint(tmp_path)
        trainer = module.lightning.Trainer(max_steps=ENDLESS, logger=False, callbacks=[save], default_root_dir=tmp_path)
        trainer.fit(module.Sine(0.01), torch.utils.data.DataLoader(torch.rand(1 << 16, 1), num_workers=1))

    future = with_libraries.submit(train)
    reported = interrupt_after_a_report(future)
    assert "SystemExit" in str(future.exception().__cause__)
    assert step_in(tmp_path / "on_exception.ckpt") >= reported - 1
    interrupt_after_a_report(with_libraries.submit(lambda: report(step=0) or gate.hold()))  # it had ignored SIGINT


@pytest.mark.slow
@pytest.mark.parametrize("library", ["lightning", "transformers"])
def test_the_recipe_prunes_and_every_trial_has_its_checkpoint_and_log(with_libraries, tmp_path, library):
    output = run_python(RECIPE, library, "--trials", 3, cwd=tmp_path).stdout
    trials = re.findall(r"(trial-\d): (\w+), .* saved (\S+)", output)
    assert len(trials) == 3 and {state for _, state, _ in trials} == {"complete", "pruned"}
    for name, state, checkpoint in trials:
        assert (step_in(tmp_path / "runs" / name / checkpoint) < 300) == (state == "pruned")
        assert (tmp_path / "runs" / f"{name}.log").stat().st_size


# It uses every generator, and is both a task and a program of its own.
RUN = """
import random
import numpy as np, torch

def train(seed, lr):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.set_num_threads(1)
    for set_seed in (random.seed, np.random.seed, torch.manual_seed):
        set_seed(seed)
    layers = torch.nn.Linear(16, 64), torch.nn.ReLU(), torch.nn.Dropout(0.2), torch.nn.Linear(64, 1)
    model = torch.nn.Sequential(*layers).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)
    losses = []
    for step in range(30):
        x = torch.randn(32, 16, device=device) * random.uniform(0.5, 1.5) + float(np.random.normal())
        loss = (model(x) - x.sin().mean(1, keepdim=True)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
        report(step=step, loss=loss)
    # This would change the next run in the same process.
    torch.set_default_dtype(torch.float64)
    torch.nn.ReLU = torch.nn.Tanh
    return losses, [weight.tolist() for weight in model.parameters()]
"""


@pytest.mark.parametrize(
    "devices", [pytest.param("cuda", marks=pytest.mark.gpu), pytest.param("cpu", marks=pytest.mark.slow)]
)
def test_each_of_twelve_runs_on_two_workers_equals_the_same_run_made_alone(new_pool, tmp_path, devices):
    def run(seed, lr):
        namespace = {"report": report}
        exec(RUN, namespace)
        return namespace["train"](seed, lr), current_worker().rank

    def alone(config):
        program = f"report = dict\n{RUN}\nimport json\nprint(json.dumps(train{config}))"
        hidden = {"CUDA_VISIBLE_DEVICES": ""} if devices == "cpu" else {}
        return json.loads(run_python("-c", program, **hidden).stdout)

    configs = list(itertools.product(range(4), [0.001, 0.003, 0.01]))
    sweep = new_pool(2, devices=devices).options(fresh=True, log_dir=tmp_path)
    futures = [sweep.options(name=f"run-{number}").submit(run, *config) for number, config in enumerate(configs)]
    results, ranks = zip(*(future.result() for future in futures), strict=True)
    with ThreadPoolExecutor(4 if devices == "cuda" else 1) as threads:  # each is a new interpreter, without gpupool
        assert [list(result) for result in results] == list(threads.map(alone, configs))
    for future, (losses, _) in zip(futures, results, strict=True):
        assert [values["loss"].item() for values in future.reports()] == losses
    assert len({losses[-1] for losses, _ in results}) == len(list(tmp_path.glob("run-*.log"))) == 12
    assert set(ranks) == {0, 1}


@pytest.mark.slow
def test_the_benchmark_of_a_fresh_tasks_start(with_libraries, tmp_path):
    output = run_python(ROOT / "benchmarks/fresh.py", "--repeats", 1, cwd=tmp_path).stdout
    assert len(re.findall(r"\d s$", output, re.MULTILINE)) == 7
