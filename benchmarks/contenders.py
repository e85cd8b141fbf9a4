"""The contenders, each with one warm worker and used as well as it ordinarily is."""

import collections
import concurrent.futures
import functools
import itertools
import multiprocessing
import os
import secrets
import shutil
import warnings
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

import isolation
import torch
import torch.multiprocessing
from jobs import JOBS, Job, wake
from timing import Run

IN_FLIGHT = 4


def rounds(inputs: list[Any], count: int) -> list[Any]:
    return list(itertools.islice(itertools.cycle(inputs), count))


def windowed(start: Callable[[Any], Callable[[], Any]], items: Iterable[Any]) -> Iterator[Any]:
    """Results in order, with a few tasks in flight. `start` returns the call that waits for a result."""
    waiting: collections.deque[Callable[[], Any]] = collections.deque()
    for item in items:
        waiting.append(start(item))
        if len(waiting) == IN_FLIGHT:
            yield waiting.popleft()()
    while waiting:
        yield waiting.popleft()()


def by_hand(name: str, device: str, item: Any) -> Any:
    """A task with the moves that gpupool makes for its user. An array comes back as an array."""
    task = JOBS[name].task
    if isinstance(item, int):
        return task(item)
    if isinstance(item, torch.Tensor):
        return task(item.to(device)).cpu()
    return task(torch.from_numpy(item).to(device)).cpu().numpy()


def through_arrays(send: Callable[[Iterable[Any]], Iterable[Any]], inputs: list[torch.Tensor]) -> Run:
    arrays = [x.numpy() for x in inputs]
    return lambda count: map(torch.from_numpy, send(rounds(arrays, count)))


class Contender:
    title: str
    needs: str | None = None  # a package that may not be installed
    remark: str = ""  # on how the job last bound is run, where that is unusual

    def __init__(self, device: str, folder: Path) -> None:
        self.device, self.folder = device, folder

    @classmethod
    def enters(cls, job: Job, device: str) -> bool:
        return True

    def start(self) -> None:
        wake(self.device)

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        raise NotImplementedError

    def close(self) -> None:
        pass


class Limit(Contender):
    title = "limit (link, or resident data)"

    @classmethod
    def enters(cls, job: Job, device: str) -> bool:
        return not job.tiny and (job.name != "roundtrip" or device == "cuda")

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        resident = [x.to(self.device) for x in inputs]
        if job.name == "roundtrip":
            return self.link(inputs, [job.task(x) for x in resident])

        def run(count: int) -> Iterator[Any]:
            yield from map(job.task, rounds(resident, count))
            if self.device == "cuda":
                torch.cuda.synchronize()

        return run

    @staticmethod
    def link(inputs: list[torch.Tensor], answers: list[torch.Tensor]) -> Run:
        """Copies both ways at once between page-locked memory and the GPU, with no work between."""
        sources = [x.pin_memory() for x in inputs]
        targets = [torch.zeros(x.shape, dtype=x.dtype, pin_memory=True) for x in answers]
        landing = torch.empty_like(answers[0])
        up, down = torch.cuda.Stream(), torch.cuda.Stream()
        torch.cuda.synchronize()

        def run(count: int) -> list[torch.Tensor]:
            for index in rounds(list(range(len(sources))), count):
                with torch.cuda.stream(up):
                    landing.copy_(sources[index], non_blocking=True)
                with torch.cuda.stream(down):
                    targets[index].copy_(answers[index], non_blocking=True)
            torch.cuda.synchronize()
            return rounds(targets, count)

        return run


class GPUPool(Contender):
    title = "gpupool"

    def start(self) -> None:
        from gpupool import GPUPoolExecutor

        self.pool = GPUPoolExecutor()
        self.pool.submit(wake, self.device).result()

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        return lambda count: self.pool.map(job.task, rounds(inputs, count))

    def close(self) -> None:
        self.pool.shutdown()


class Loop(Contender):
    title = "plain loop"

    @classmethod
    def enters(cls, job: Job, device: str) -> bool:
        return job.draw is not None

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        return lambda count: (job.task(x.to(self.device)).cpu() for x in rounds(inputs, count))


class ProcessPool(Contender):
    title = "ProcessPoolExecutor"
    uses_dev_shm = True
    pool: Any

    def open(self) -> Any:
        return concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def begin(self, task: Callable[[Any], Any], item: Any) -> Callable[[], Any]:
        return self.pool.submit(task, item).result

    def queue_all(self, task: Callable[[Any], Any], items: Iterable[Any]) -> Iterable[Any]:
        return self.pool.map(task, items)

    def start(self) -> None:
        self.pool = self.open()
        self.begin(wake, self.device)()

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        self.remark = ""
        if job.draw is None:
            return lambda count: self.queue_all(job.task, rounds(inputs, count))
        task = functools.partial(by_hand, job.name, self.device)

        def send(items: Iterable[Any]) -> Iterable[Any]:
            if job.tiny:
                return self.queue_all(task, items)
            return windowed(functools.partial(self.begin, task), items)

        if self.uses_dev_shm and shutil.disk_usage("/dev/shm").free < 3 * IN_FLIGHT * inputs[0].nbytes:
            self.remark = "sent as arrays, since /dev/shm is too small for tensors"
            return through_arrays(send, inputs)
        # Sending a tensor moves its storage into shared memory for good. A new tensor over the same bytes
        # makes each task pay for its input, as it does when the data is not the same few batches.
        arrays = [x.numpy() for x in inputs]
        return lambda count: send(map(torch.from_numpy, rounds(arrays, count)))

    def close(self) -> None:
        self.pool.shutdown()


class TorchPool(ProcessPool):
    title = "torch.multiprocessing.Pool"

    def open(self) -> Any:
        return torch.multiprocessing.get_context("spawn").Pool(1)

    def begin(self, task: Callable[[Any], Any], item: Any) -> Callable[[], Any]:
        return self.pool.apply_async(task, (item,)).get

    def queue_all(self, task: Callable[[Any], Any], items: Iterable[Any]) -> Iterable[Any]:
        return self.pool.imap(task, items)

    def close(self) -> None:
        self.pool.close()
        self.pool.join()


class Loky(ProcessPool):
    title = "loky"
    needs = "loky"
    uses_dev_shm = False

    def open(self) -> Any:
        import loky

        return loky.ProcessPoolExecutor(1)


def allow_read_only_arrays() -> None:
    """Ray's arrays are read-only views of its store, and nothing here writes to them."""
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")


class RayWorker:
    def start(self, device: str) -> None:
        allow_read_only_arrays()
        self.device = device
        wake(device)

    def run(self, name: str, item: Any) -> Any:
        return by_hand(name, self.device, item)


class Ray(Contender):
    title = "Ray actor"
    needs = "ray"

    def start(self) -> None:
        isolation.enable_loopback()
        allow_read_only_arrays()
        path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", PYTHONPATH=os.pathsep.join(path))
        # Given no token, Ray makes one and leaves it in the user's home.
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()
        import ray

        self.ray = ray
        share = {"num_cpus": len(os.sched_getaffinity(0)), "num_gpus": int(self.device == "cuda")}
        ray.init(
            address="local",
            include_dashboard=False,
            logging_level="ERROR",
            object_store_memory=2**31 if self.device == "cuda" else 2**29,
            _temp_dir=str(self.folder / "ray"),
            **share,
        )
        self.actor = ray.remote(**share)(RayWorker).remote()
        ray.get(self.actor.start.remote(self.device))

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        submit = functools.partial(self.actor.run.remote, job.name)

        def send(items: Iterable[Any]) -> Iterable[Any]:
            if job.tiny:
                return self.ray.get([submit(item) for item in items])
            return windowed(lambda item: functools.partial(self.ray.get, submit(item)), items)

        if job.draw is None:
            return lambda count: send(rounds(inputs, count))
        # Ray reads arrays straight from its store, where it would pickle and copy tensors.
        return through_arrays(send, inputs)

    def close(self) -> None:
        self.ray.shutdown()


CONTENDERS: dict[str, type[Contender]] = {
    "limit": Limit,
    "gpupool": GPUPool,
    "loop": Loop,
    "futures": ProcessPool,
    "torch": TorchPool,
    "loky": Loky,
    "ray": Ray,
}
