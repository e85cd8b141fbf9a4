"""The joblib backend, with the real joblib and scikit-learn."""

import concurrent.futures as cf
import contextlib
import gc
import multiprocessing
import os
import threading

import numpy as np
import pytest
import torch

from gpupool import TaskTimeoutError, WorkerCrashedError, current_worker
from tests.support.faults import die, wait_until_gone
from tests.support.gates import PATIENCE, eventually
from tests.support.tasks import identity, throw, whereabouts

joblib = pytest.importorskip("joblib")
pytest.importorskip("gpupool.joblib")
Parallel, delayed = joblib.Parallel, joblib.delayed


def backend(**options):
    return joblib.parallel_config(backend="gpupool", **options)


def one(function, *args, **options):
    return Parallel(**options)([delayed(function)(*args)])[0]


@pytest.mark.parametrize("n_jobs", [None, -1, -5, 1])
def test_a_single_device_is_not_bypassed(n_jobs):
    with backend(devices="cpu"):
        pid, worker = one(whereabouts, n_jobs=n_jobs)
        assert joblib.effective_n_jobs(n_jobs) == 1
    assert pid != os.getpid() and worker.world_size == 1


@pytest.mark.parametrize(
    ("options", "n_jobs", "workers"),
    [
        ({"devices": ["cpu"] * 3}, None, 3),
        ({"devices": ["cpu"] * 3}, -2, 2),
        ({"devices": "cpu"}, 2, 2),
        ({"devices": "cpu", "workers_per_device": 2}, 5, 2),
    ],
)
def test_how_many_workers_run_at_once(gate, options, n_jobs, workers):
    with backend(**options):
        assert len(set(Parallel(n_jobs)(delayed(gate.meet)(workers) for _ in range(workers)))) == workers
        assert one(current_worker, n_jobs=n_jobs).world_size == workers


@pytest.mark.skipif(not hasattr(joblib.parallel.ParallelBackendBase, "submit"), reason="needs joblib 1.5")
def test_parallel_itself_takes_the_backend_and_its_options():
    assert one(current_worker, backend="gpupool", devices=["cpu"] * 2).world_size == 2


def test_a_block_keeps_its_workers_and_they_end_with_it():
    gc.disable()
    try:
        with backend():
            pid = one(os.getpid, n_jobs=1)
            assert one(os.getpid, n_jobs=1) == pid
        wait_until_gone(pid)
    finally:
        gc.enable()
    eventually(lambda: all(thread.name != "gpupool-joblib" for thread in threading.enumerate()), "the thread to end")


def test_bad_options_are_refused(solo):
    with pytest.raises(TypeError, match=r"'device'.*devices"):
        backend(device="cpu")
    with pytest.raises(TypeError, match="GPUPoolExecutor"):
        backend(executor=2)
    with pytest.raises(ValueError, match="retries"):
        backend(executor=solo, retries=1)
    with backend(), pytest.raises(ValueError, match="n_jobs == 0"):
        one(int, n_jobs=0)


@pytest.mark.parametrize("options", [{}, {"batch_size": 7}, {"pre_dispatch": "all"}, {"return_as": "generator"}])
def test_results_come_in_order(pool, options):
    with backend(executor=pool):
        assert list(Parallel(**options)(delayed(pow)(i, exp=2) for i in range(300))) == [i * i for i in range(300)]


def test_unordered_results_come_as_they_finish(pool, gate):
    with backend(executor=pool):
        results = Parallel(return_as="generator_unordered")([delayed(gate.hold)("slow"), delayed(identity)("quick")])
        assert next(results) == "quick"
        gate.open()
        assert list(results) == ["slow"]


def test_one_call_can_feed_another(pool):
    with backend(executor=pool):
        first = Parallel(return_as="generator", batch_size=1)(delayed(abs)(-i) for i in range(40))
        assert Parallel(batch_size=1)(delayed(str)(i) for i in first) == list(map(str, range(40)))


@pytest.mark.parametrize("options", [{}, {"to_device": True}])
def test_arguments_move_only_when_asked_to(options):
    def look(tensor, array):
        return tensor.device.type, type(array), current_worker().device.type

    with backend(**options):
        landed, kind, device = one(look, torch.ones(2), np.ones(2))
    assert (landed, kind) == (device if options else "cpu", np.ndarray)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu", torch.float16)])
def test_late_tasks_carry_the_callers_modes_too(pool, mode):
    def modes():
        autocast = torch.is_autocast_enabled("cpu"), torch.get_autocast_dtype("cpu")
        return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast

    with backend(executor=pool), Parallel(batch_size=1, pre_dispatch=1) as parallel:
        for context in (mode, contextlib.nullcontext):
            with context():
                assert set(parallel(delayed(modes)() for _ in range(12))) == {modes()}


def test_late_tasks_carry_other_libraries_settings_too(pool):
    sklearn = pytest.importorskip("sklearn")
    read = delayed(lambda: (sklearn.get_config()["working_memory"], np.geterr()["under"]))
    with backend(executor=pool), sklearn.config_context(working_memory=77), np.errstate(under="raise"):
        assert set(Parallel(batch_size=1, pre_dispatch=1)(read() for _ in range(12))) == {(77, "raise")}


@pytest.mark.parametrize("options", [{"n_jobs": 2}, {"backend": "gpupool"}])
def test_a_nested_call_stays_in_its_worker(solo, options):
    with backend(executor=solo):
        outer, inner = one(lambda: (os.getpid(), Parallel(**options)([delayed(os.getpid)()] * 3)))
    assert inner == [outer] * 3


def test_an_error_stops_its_own_call_and_no_other(new_pool, gates):
    executor, ours, theirs = new_pool(3), gates(), gates()
    with backend(executor=executor), Parallel() as parallel:
        other = Parallel(return_as="generator")([delayed(theirs.hold)("other")])
        theirs.wait_for()
        with pytest.raises(KeyError, match="mine"):
            parallel([delayed(ours.hold)(), delayed(lambda: ours.wait_for() and throw(KeyError("mine")))()])
        meeting = gates()
        assert len(set(parallel([delayed(meeting.meet)(2)] * 2))) == 2
        theirs.open()
        assert list(other) == ["other"]


def test_failures_after_the_first_get_no_warning(new_pool, notices):
    with new_pool(2) as executor, backend(executor=executor):
        results = Parallel(return_as="generator")([delayed(identity)(threading.Lock())] * 3)
        with pytest.raises(Exception, match="lock"):
            list(results)
    assert notices("nobody read") == []


def test_a_crash_names_the_users_function_and_spares_the_pool():
    with backend(devices="cpu"):
        with pytest.raises(WorkerCrashedError, match="running die"):
            one(die)
        assert one(abs, -1) == 1


def test_a_pool_that_closes_part_way_is_an_error_not_a_hang(new_pool):
    def calls():
        yield from [delayed(int)()] * 8
        executor.shutdown(wait=False)
        yield delayed(int)()

    with backend(executor=(executor := new_pool())), pytest.raises(RuntimeError, match="after shutdown"):
        Parallel(batch_size=1, timeout=PATIENCE)(calls())


def test_tasks_cancelled_behind_joblibs_back_are_an_error_not_a_hang(new_pool, gate):
    executor = new_pool()
    executor.submit(gate.hold)
    with backend(executor=executor):
        results = Parallel(return_as="generator", timeout=PATIENCE)([delayed(int)()])
    executor.shutdown(wait=False, cancel_futures=True)
    with pytest.raises(cf.CancelledError):
        next(results)


def test_joblibs_timeout_frees_the_worker(solo, gate):
    with backend(executor=solo):
        results = Parallel(timeout=0.05, return_as="generator")([delayed(gate.hold)()])
        (pid,) = gate.wait_for()
        with pytest.raises(multiprocessing.TimeoutError):
            next(results)
        assert one(os.getpid, timeout=PATIENCE / 2) == pid


def test_the_pools_own_timeout(gate):
    with backend(devices="cpu", task_timeout=0.1), pytest.raises(TaskTimeoutError):
        one(gate.hold)


def test_closing_a_generator_stops_its_tasks(solo, gate):
    with backend(executor=solo):
        results = Parallel(return_as="generator")([delayed(gate.hold)()] * 3)
        gate.wait_for()
        with pytest.warns(UserWarning, match="cancelled"):
            results.close()
        assert one(abs, -1, timeout=PATIENCE / 2) == 1
    assert len(gate.arrivals()) == 1


def test_scikit_learn_gets_the_scores_of_a_serial_run_and_its_config():
    sklearn = pytest.importorskip("sklearn")
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.model_selection import GridSearchCV, cross_val_score

    class Ridge(RegressorMixin, BaseEstimator):
        def __init__(self, alpha=1.0):
            self.alpha = alpha

        def fit(self, X, y):
            device = current_worker().device if current_worker() else "cpu"
            X, y = torch.as_tensor(X, device=device), torch.as_tensor(y, device=device)
            self.weights_ = ((X * y[:, None]).sum(0) / (X.square().sum(0) + self.alpha)).cpu().numpy()
            return self

        def predict(self, X):
            return np.asarray(X) @ self.weights_

    def is_configured_worker(estimator, X, y):
        return float(current_worker() is not None and sklearn.get_config()["working_memory"] == 77)

    def scores():
        search = GridSearchCV(Ridge(), {"alpha": [0.1, 10, 1000]}, error_score="raise").fit(X, y)
        of_tensors = cross_val_score(Ridge(), torch.tensor(X), y, error_score="raise")
        return [*search.cv_results_["mean_test_score"], *of_tensors]

    X = np.random.default_rng(0).normal(size=(100, 3))
    y = X @ [1, 2, 3]
    serial = scores()
    with backend(n_jobs=2), sklearn.config_context(working_memory=77):
        assert scores() == pytest.approx(serial)
        assert cross_val_score(Ridge(), X, y, scoring=is_configured_worker, cv=10).tolist() == [1] * 10
