"""A process group and the libraries that remember one: it is seen during its call, and in no other task."""

import importlib.util
import logging
import os
import warnings

import pytest
import torch

from gpupool import GPUPoolExecutor
from tests.support.skips import not_on_windows

pytestmark = not_on_windows("torch's builds for it have no transport for gloo")
# As under `sbatch -n1`.
SLURM = {"SLURM_NTASKS": "1", "SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NODEID": "0", "SLURM_JOB_NAME": "job"}
SLURM["PMI_SIZE"] = "1"  # `srun` adds it


@pytest.fixture(scope="module")
def pair():
    with pytest.MonkeyPatch.context() as patch:
        for name, value in SLURM.items():
            patch.setenv(name, value)
        executor = GPUPoolExecutor(2, devices="cpu")
    with executor:
        yield executor


def needs(package):
    if importlib.util.find_spec(package) is None:
        pytest.skip(f"{package} is not installed")


def accelerated():
    from accelerate import Accelerator

    accelerator = Accelerator()
    loader = accelerator.prepare(torch.utils.data.DataLoader(range(4)))
    return accelerator.num_processes, [batch.item() for batch in loader]


def test_accelerate_sees_a_group_during_its_call_whatever_came_before_and_not_after(pair):
    needs("accelerate")
    variables = pair.run_all(lambda: dict(os.environ))
    for _ in range(2):
        assert pair.run_all(accelerated, process_group=True) == [(2, [0, 2]), (2, [1, 3])]
        assert pair.run_all(accelerated) == [(1, [0, 1, 2, 3])] * 2
    for before, after in zip(variables, pair.run_all(lambda: dict(os.environ)), strict=True):
        assert before.items() <= after.items() and not {"RANK", "MASTER_PORT", "ACCELERATE_USE_CPU"} & after.keys()


def test_an_accelerator_from_before_a_group_works_after_it(pair):
    needs("accelerate")

    def keep():
        import accelerate

        accelerate.kept_by_a_test = accelerate.Accelerator(gradient_accumulation_steps=3)

    def use():
        import accelerate

        kept = vars(accelerate).pop("kept_by_a_test")
        return kept.num_processes, kept.gradient_accumulation_steps

    pair.run_all(keep)
    pair.run_all(accelerated, process_group=True)
    assert pair.run_all(use) == [(1, 3)] * 2


def fit(package, folder, options):
    """Returns whether this process wrote metrics, the weight that it ended with, and gpupool's warnings."""
    lightning = importlib.import_module(package)

    class Line(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(torch.zeros(()))

        def training_step(self, x):
            self.log("x", x.sum())
            return -self.weight * x.sum()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=1)

    folder = folder / str(os.getpid())
    logger = lightning.loggers.CSVLogger(folder, version=0)
    quiet = {"enable_progress_bar": False, "enable_checkpointing": False, "enable_model_summary": False}
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = lightning.Trainer(max_epochs=1, logger=logger, log_every_n_steps=1, **quiet, **options)
        trainer.fit(model := Line(), torch.utils.data.DataLoader(torch.tensor([1.0, 3.0])))
    ours = [str(one.message) for one in caught if "a model of its own" in str(one.message)]
    return any(folder.rglob("metrics.csv")), model.weight.item(), ours


@pytest.mark.slow
@pytest.mark.parametrize("package", ["lightning.pytorch", "pytorch_lightning"])
def test_lightning_warns_with_the_spelling_that_trains_one_model_and_forgets_its_rank(pair, tmp_path, package):
    needs(package.partition(".")[0])
    for _, weight, (warning,) in pair.run_all(fit, package, tmp_path / "default", {}, process_group=True):
        assert weight == 4 and 'Trainer(strategy="ddp", devices=1, num_nodes=2)' in warning
    assert pair.run_all(fit, package, tmp_path / "after", {}) == [(True, 4, [])] * 2
    together = {"strategy": "ddp", "devices": 1, "num_nodes": 2}
    assert pair.run_all(fit, package, tmp_path / "ddp", together, process_group=True) == [(True, 2, []), (False, 2, [])]
    assert pair.run_all(fit, package, tmp_path / "last", {}) == [(True, 4, [])] * 2


def test_lightnings_rank_is_the_groups_only_during_the_call(pair):
    needs("lightning_utilities")

    def rank():
        from lightning_utilities.core.rank_zero import rank_zero_only

        return vars(rank_zero_only).setdefault("rank", int(os.getenv("RANK", "0")))  # as Lightning's import does

    for _ in range(2):
        assert pair.run_all(rank, process_group=True) == [0, 1]
        assert pair.run_all(rank) == [0, 0]


@pytest.mark.slow
def test_hugging_faces_trainer_sees_a_group_during_its_call_and_keeps_its_log_level(pair, tmp_path):
    needs("transformers")

    def make_trainer():
        import transformers

        arguments = transformers.TrainingArguments(tmp_path, report_to=[], log_on_each_node=False)
        trainer = transformers.Trainer(torch.nn.Linear(1, 1), arguments)
        return arguments.world_size, trainer.accelerator.num_processes, transformers.logging.get_verbosity()

    pair.run_all(lambda: importlib.import_module("transformers").logging.set_verbosity_error())
    for _ in range(2):
        assert pair.run_all(make_trainer) == [(1, 1, logging.ERROR)] * 2
        assert pair.run_all(make_trainer, process_group=True) == [(2, 2, logging.ERROR), (2, 2, logging.WARNING)]
