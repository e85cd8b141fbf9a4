"""Hydra applications, run from the command line with `hydra/launcher=gpupool`. `.ci/hydra` installs Hydra for them."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from tests.ranks.tasks import needs_ranks
from tests.support.gates import PATIENCE, eventually
from tests.support.leaks import is_alive
from tests.support.scripts import APART, environment, run_python, write_script
from tests.support.skips import not_on_windows

pytest.importorskip("hydra")

TRAIN = Path(__file__).parent / "programs/train.py"
ON_GPUPOOL = "hydra/launcher=gpupool"
CALLBACK = "+hydra.callbacks.marker._target_=__main__.Marker"


def sweep(folder, *overrides, program=(TRAIN,), into="sweep", status=0):
    return run_python(*program, "-m", f"hydra.sweep.dir={into}", *overrides, cwd=folder, status=status)


def read(path):
    return json.loads(path.read_text())


def files_in(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())


def without_times(text):
    return re.sub(r"\[\d{4}-[^]]*\]", "", text)


@pytest.mark.smoke
def test_each_job_has_a_new_process_and_all_that_hydras_own_launcher_gives(tmp_path):
    overrides = "lr=0.1,0.01,0.5", "hydra.job.chdir=true", "+hydra.job.env_set.RUN='run-${hydra:job.num}'", CALLBACK
    sweep(tmp_path, *overrides, into="plain")
    printed = sweep(tmp_path, *overrides, ON_GPUPOOL, "hydra.launcher.max_workers=2").stdout
    ours, plain = tmp_path / "sweep", tmp_path / "plain"
    assert read(ours / "1/seen.json") == {
        "job": ["train", "1", 1, ["lr=0.01"]],
        "config": [0.01, 0.02, True, True],
        "classes": [True, True],
        "model": ["Model", 4],
        "in_own_folder": True,
        "began_in": str(tmp_path),
        "variable": "run-1",
    }
    assert without_times((ours / "1/train.log").read_text()) == "[__main__][INFO] - training with 0.01\n"
    assert files_in(ours) == files_in(plain)
    for job in "012":
        for name in ("seen.json", "train.log", "started", "ended", ".hydra/config.yaml", ".hydra/overrides.yaml"):
            assert without_times((ours / job / name).read_text()) == without_times((plain / job / name).read_text())
    pids, are_marked = zip(*(read(ours / job / "process.json") for job in "012"), strict=True)
    assert len(set(pids)) == 3 and not any(are_marked)
    assert printed.count("training with 0.01\n") == 1
    assert re.search(r"#2\W+printed by 2", printed)


def test_a_job_that_fails_in_any_way_is_reported_and_loses_no_other(tmp_path):
    fates = "fate=raises,crashes,exits4,exits0,full_once,returns"
    done = sweep(tmp_path, fates, CALLBACK, ON_GPUPOOL, "hydra.launcher.retries=1", status=1)
    failures = dict(re.findall(r"#(\d) failed: (.*)", done.stdout))
    assert failures.pop("0") == "Diverged: diverged at step 7"
    assert re.match("WorkerCrashedError: .* exited with code 3", failures.pop("1"))
    assert failures == {"2": "RuntimeError: the job ended with SystemExit(4)"}
    ended = {path.parent.name: path.read_text() for path in tmp_path.glob("sweep/*/ended")}
    assert ended == {"0": "FAILED", "2": "FAILED", "3": "COMPLETED", "4": "COMPLETED", "5": "COMPLETED"}
    assert done.stderr.count("Error executing job with overrides: ['fate=raises']") == 1
    assert "raise Diverged(step=7)" in done.stderr


def test_a_job_that_hangs_is_stopped_at_its_time_out(tmp_path):
    done = sweep(tmp_path, "fate=hangs", ON_GPUPOOL, "hydra.launcher.task_timeout=1", status=1)
    assert "#0 failed: TaskTimeoutError" in done.stdout
    assert "Error executing job with overrides: ['fate=hangs']" in done.stderr


@not_on_windows("it sends SIGINT")
def test_ctrl_c_ends_the_sweep_and_its_jobs(tmp_path):
    command = [sys.executable, TRAIN, "-m", "hydra.sweep.dir=sweep", "fate=hangs,returns", ON_GPUPOOL]
    with subprocess.Popen([*command, "hydra.launcher.max_workers=1"], cwd=tmp_path, env=environment(), **APART) as run:
        mark = tmp_path / "sweep/0/pid"
        pid = int(eventually(lambda: mark.exists() and mark.read_text()))
        run.send_signal(signal.SIGINT)
        assert run.wait(PATIENCE) == -signal.SIGINT
    assert not is_alive(pid) and not (tmp_path / "sweep/1").exists()


def test_optunas_sweeper_finds_what_it_finds_with_hydras_own_launcher(tmp_path):
    pytest.importorskip("hydra_plugins.hydra_optuna_sweeper")
    search = "hydra/sweeper=optuna", "hydra/sweeper/sampler=random", "hydra.sweeper.sampler.seed=1", "lr=interval(0,1)"
    batches = "hydra.sweeper.n_trials=5", "hydra.sweeper.n_jobs=2"
    sweep(tmp_path, *search, *batches, into="plain")
    printed = sweep(tmp_path, *search, *batches, ON_GPUPOOL, "hydra.launcher.max_workers=2").stdout
    assert re.findall(r"Launching (\d) jobs with gpupool", printed) == ["2", "2", "1"]
    for name in ["optimization_results.yaml", *(f"{job}/seen.json" for job in range(5))]:
        assert (tmp_path / "sweep" / name).read_text() == (tmp_path / "plain" / name).read_text()


def test_an_application_in_a_package_with_files_for_its_config_and_its_launcher(tmp_path):
    (tmp_path / "app/conf/model").mkdir(parents=True)
    (tmp_path / "app/__init__.py").touch()
    for name, width in (("small", 2), ("large", 3)):
        (tmp_path / f"app/conf/model/{name}.yaml").write_text(f"_target_: torch.nn.Linear\nin_features: {width}")
    config = """
        defaults: [_self_, model: small, override hydra/launcher: gpupool]
        hydra:
          launcher:
            devices: [cpu, cpu]
            preload: [colorsys]
            log_dir: ${hydra.sweep.dir}/output
    """
    write_script(tmp_path / "app/conf", config, "config.yaml")
    (tmp_path / "app/conf/__init__.py").touch()
    train = """
        import sys
        import hydra

        @hydra.main(version_base="1.3", config_path="conf", config_name="config")
        def main(cfg):
            import gpupool
            model = hydra.utils.instantiate(cfg.model, out_features=1)
            print("result", model.in_features, gpupool.current_worker().world_size, "colorsys" in sys.modules)
    """
    write_script(tmp_path / "app", train, "train.py")
    script = write_script(tmp_path, "from app.train import main\nmain()")
    done = run_python(script, "-m", "model=small,large", cwd=tmp_path)
    (folder,) = tmp_path.glob("multirun/*/*")
    logs = "".join(path.read_text() for path in folder.glob("output/*.log"))
    assert sorted(re.findall("result.*", logs)) == ["result 2 2 True", "result 3 2 True"]
    assert "result" not in done.stdout


@needs_ranks
def test_with_ranks_each_job_is_a_group_whose_first_rank_gives_its_value(tmp_path):
    program = """
        import hydra
        import torch
        import torch.distributed as dist
        from hydra_plugins.gpupool_launcher._jobs import Sweep

        @hydra.main(version_base="1.3")
        def main(cfg):
            dist.init_process_group("gloo")
            dist.all_reduce(total := torch.tensor(cfg.size))
            return dist.get_rank(), int(total)

        run_batch = Sweep.run_batch
        Sweep.run_batch = lambda *args, **more: show(run_batch(*args, **more))

        def show(jobs):
            print("values", [job.return_value for job in jobs])
            return jobs

        main()
    """
    options = "hydra.launcher.ranks=2", "hydra.launcher.max_workers=2"
    done = sweep(tmp_path, "+size=2,3", ON_GPUPOOL, *options, program=[write_script(tmp_path, program)])
    assert "values [(0, 4), (0, 6)]" in done.stdout


@pytest.mark.parametrize(
    ("option", "words"),
    [("max_workers=0", "max_workers must be greater than 0"), ("gpus_per_worker=99", "needs 99 GPUs")],
)
def test_a_bad_option_is_refused_before_any_job_starts(tmp_path, option, words):
    done = sweep(tmp_path, "lr=1,2", ON_GPUPOOL, f"hydra.launcher.{option}", status=1)
    assert words in done.stderr
    assert files_in(tmp_path / "sweep") == ["multirun.yaml"]


def test_with_another_launcher_neither_gpupool_nor_torch_is_imported(tmp_path):
    program = """
        import sys
        import hydra

        @hydra.main(version_base="1.3")
        def main(cfg):
            print(sorted(name for name in sys.modules if "gpupool" in name or name == "torch"))

        main()
    """
    printed = sweep(tmp_path, program=[write_script(tmp_path, program)]).stdout
    assert printed.splitlines()[-1] == "['hydra_plugins.gpupool_launcher']"


@pytest.mark.gpu
def test_each_job_has_one_gpu(tmp_path):
    program = """
        import hydra
        import torch

        @hydra.main(version_base="1.3")
        def main(cfg):
            total = torch.ones(cfg.size, device="cuda").sum()
            print("result", total.device, torch.cuda.device_count(), int(total))
            return total

        main()
        print("started CUDA:", torch.cuda.is_initialized())
    """
    printed = sweep(tmp_path, "+size=2,3", ON_GPUPOOL, program=[write_script(tmp_path, program)]).stdout
    assert sorted(re.findall("result.*", printed)) == ["result cuda:0 1 2", "result cuda:0 1 3"]
    assert "started CUDA: False" in printed
