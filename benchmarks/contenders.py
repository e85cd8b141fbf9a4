"""The contenders, each with one warm worker and used as well as it ordinarily is."""

import collections
import concurrent.futures
import functools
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
from expert import Pipeline
from jobs import Job
from timing import Run
from values import convert, rounds, size_of

IN_FLIGHT = 4
KEPT_TASKS = {"full": 64, "reduced": 32, "quick": 8}

Task = Callable[[Any], Any]
Send = Callable[[Iterable[Any]], Iterable[Any]]


def windowed(start: Callable[[Any], Callable[[], Any]], items: Iterable[Any]) -> Iterator[Any]:
    """Results in order, with a few tasks in flight. `start` returns the call that waits for a result."""
    waiting: collections.deque[Callable[[], Any]] = collections.deque()
    for item in items:
        waiting.append(start(item))
        if len(waiting) == IN_FLIGHT:
            yield waiting.popleft()()
    while waiting:
        yield waiting.popleft()()


def by_hand(task: Task, device: str, item: Any) -> Any:
    """A task with the moves that gpupool makes for its user."""
    return convert(task(convert(item, lambda x: x.to(device))), torch.Tensor.cpu)


def by_hand_on_arrays(task: Task, device: str, item: Any) -> Any:
    return convert(task(convert(item, lambda x: torch.from_numpy(x).to(device))), lambda x: x.cpu().numpy())


def as_arrays(inputs: list[Any]) -> list[Any]:
    return [convert(item, torch.Tensor.numpy) for item in inputs]


def as_tensors(items: Iterable[Any]) -> Iterator[Any]:
    return (convert(item, torch.from_numpy) for item in items)


def through_arrays(send: Send, inputs: list[Any]) -> Run:
    arrays = as_arrays(inputs)
    return lambda count: as_tensors(send(rounds(arrays, count)))


def shared_slices(inputs: list[torch.Tensor]) -> list[torch.Tensor]:
    from gpupool import share

    return list(share(torch.cat(inputs)).split(len(inputs[0])))


class Contender:
    """As it stands, one that works in its own process. `Pool` has a worker."""

    title: str
    needs: str | None = None  # a package, which is imported before any clock starts
    holds_memory: bool = False  # that `forget` cannot give up, and that would be much of a short pass's
    remark: str = ""  # on how the job last bound is run, where that is unusual

    def __init__(self, device: str, scale: str, folder: Path) -> None:
        self.device, self.scale, self.folder = device, scale, folder

    @classmethod
    def enters(cls, job: Job, device: str) -> bool:
        return job.draw is not None and job.base is None

    def open(self) -> None:
        pass

    def call(self, task: Task, item: Any) -> Any:
        return task(item)

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        raise NotImplementedError

    def forget(self) -> None:
        """Give up the memory of dropped results, where the contender would hold it for the next ones."""

    def close(self) -> None:
        pass

    def leave(self) -> None:
        """Close for the last time."""
        self.close()


class Limit(Contender):
    title = "limit (link, or resident data)"

    @classmethod
    def enters(cls, job: Job, device: str) -> bool:
        return job.name in ("resnet", "filter") or (job.name, device) == ("roundtrip", "cuda")

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        resident = [x.to(self.device) for x in inputs]
        if job.name == "roundtrip":
            return self.link(inputs, [job.task(x) for x in resident])

        def run(count: int) -> Iterator[Any]:
            yield from map(job.task, rounds(resident, count))
            getattr(torch, self.device).synchronize()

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


class Expert(Contender):
    title = "expert (pinned buffers, streams)"

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        pipeline = Pipeline(job.task, self.device)
        if job.mode == "kept":
            return lambda count: map(torch.clone, pipeline.map(rounds(inputs, count)))
        return lambda count: pipeline.map(rounds(inputs, count))


class Loop(Contender):
    title = "plain loop"

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        if isinstance(inputs[0], torch.Tensor):
            return lambda count: (job.task(x.to(self.device)).cpu() for x in rounds(inputs, count))
        return lambda count: (by_hand(job.task, self.device, item) for item in rounds(inputs, count))


class Pool(Contender):
    pool: Any

    @classmethod
    def enters(cls, job: Job, device: str) -> bool:
        return job.base is None

    def begin(self, task: Task, item: Any) -> Callable[[], Any]:
        return self.pool.submit(task, item).result

    def call(self, task: Task, item: Any) -> Any:
        return self.begin(task, item)()

    def queue_all(self, task: Task, items: Iterable[Any]) -> Iterable[Any]:
        return self.pool.map(task, items)

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        if job.mode == "submit":
            return lambda count: (self.begin(job.task, item)() for item in rounds(inputs, count))
        return lambda count: self.queue_all(job.task, rounds(inputs, count))

    def close(self) -> None:
        self.pool.shutdown()


class GPUPool(Pool):
    title = "gpupool"
    needs = "gpupool"
    retries = 0  # of the pool that is open, and of the next

    @classmethod
    def enters(cls, job: Job, device: str) -> bool:
        return True

    def open(self) -> None:
        from gpupool import GPUPoolExecutor

        self.pool = GPUPoolExecutor(retries=self.retries)

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        if job.retries != self.retries:
            self.retries = job.retries
            self.forget()
        if job.chunksize > 1:
            return lambda count: self.pool.map(job.task, rounds(inputs, count), chunksize=job.chunksize)
        return super().bind(job, shared_slices(inputs) if job.mode == "shared" else inputs)

    def forget(self) -> None:
        self.close()
        self.open()


class ProcessPool(Pool):
    title = "ProcessPoolExecutor"
    uses_dev_shm = True

    def open(self) -> None:
        self.pool = concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        self.remark = ""
        if job.draw is None:
            return super().bind(job, inputs)

        def send(wrapper: Callable[..., Any], items: Iterable[Any]) -> Iterable[Any]:
            task = functools.partial(wrapper, job.task, self.device)
            if job.size == "tiny":
                return self.queue_all(task, items)
            return windowed(functools.partial(self.begin, task), items)

        alive = 3 * min(IN_FLIGHT, job.fewest // 2) + (KEPT_TASKS[self.scale] if job.mode == "kept" else 0)
        if self.uses_dev_shm and shutil.disk_usage("/dev/shm").free < alive * max(map(size_of, inputs)):
            self.remark = "sent as arrays, since /dev/shm is too small for tensors"
            return through_arrays(functools.partial(send, by_hand_on_arrays), inputs)
        # Sending a tensor moves its storage into shared memory for good. A new tensor over the same bytes
        # makes each task pay for its input, as it does when the data is not the same few batches.
        arrays = as_arrays(inputs)
        return lambda count: send(by_hand, as_tensors(rounds(arrays, count)))


class TorchPool(ProcessPool):
    title = "torch.multiprocessing.Pool"

    def open(self) -> None:
        self.pool = torch.multiprocessing.get_context("spawn").Pool(1)

    def begin(self, task: Task, item: Any) -> Callable[[], Any]:
        return self.pool.apply_async(task, (item,)).get

    def queue_all(self, task: Task, items: Iterable[Any]) -> Iterable[Any]:
        return self.pool.imap(task, items)

    def close(self) -> None:
        self.pool.close()
        self.pool.join()


class Loky(ProcessPool):
    title = "loky"
    needs = "loky"
    uses_dev_shm = False

    def open(self) -> None:
        import loky

        self.pool = loky.ProcessPoolExecutor(1)


def allow_read_only_arrays() -> None:
    """Ray's arrays are read-only views of its store, and nothing here writes to them."""
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")


class RayWorker:
    def call(self, task: Task, item: Any) -> Any:
        return task(item)

    def choose(self, task: Task) -> None:
        allow_read_only_arrays()
        self.task = task

    def run(self, item: Any) -> Any:
        return self.task(item)


class Ray(Pool):
    """Its first pool is a cluster and an actor. Its second is another actor on that cluster."""

    title = "Ray actor"
    needs = "ray"
    holds_memory = True

    def __init__(self, device: str, scale: str, folder: Path) -> None:
        super().__init__(device, scale, folder)
        isolation.enable_loopback()
        allow_read_only_arrays()
        path = [str(Path(__file__).parent), *filter(None, [os.environ.get("PYTHONPATH")])]
        os.environ.update(RAY_USAGE_STATS_ENABLED="0", PYTHONPATH=os.pathsep.join(path))
        # Given no token, Ray makes one and leaves it in the user's home.
        os.environ["RAY_AUTH_TOKEN"] = secrets.token_hex()

    def open(self) -> None:
        import ray

        self.ray = ray
        share = {"num_cpus": len(os.sched_getaffinity(0)), "num_gpus": int(self.device == "cuda")}
        if not ray.is_initialized():
            ray.init(
                address="local",
                include_dashboard=False,
                logging_level="ERROR",
                # Room for all the results that are kept, so that none is spilled to disk.
                object_store_memory=2**33 if self.scale == "full" else 2**30,
                _temp_dir=str(self.folder / "ray"),
                **share,
            )
        self.actor = ray.remote(**share)(RayWorker).remote()

    def call(self, task: Task, item: Any) -> Any:
        return self.ray.get(self.actor.call.remote(task, item))

    def bind(self, job: Job, inputs: list[Any]) -> Run:
        task = job.task if job.draw is None else functools.partial(by_hand_on_arrays, job.task, self.device)
        self.ray.get(self.actor.choose.remote(task))
        submit = self.actor.run.remote

        def send(items: Iterable[Any]) -> Iterable[Any]:
            if job.mode == "submit":
                return (self.ray.get(submit(item)) for item in items)
            if job.size == "tiny":
                return self.ray.get([submit(item) for item in items])
            return windowed(lambda item: functools.partial(self.ray.get, submit(item)), items)

        if job.draw is None:
            return lambda count: send(rounds(inputs, count))
        # Ray reads arrays straight from its store, where it would pickle and copy tensors.
        return through_arrays(send, inputs)

    def close(self) -> None:
        self.ray.kill(self.actor)

    def leave(self) -> None:
        self.ray.shutdown()


CONTENDERS: dict[str, type[Contender]] = {
    "limit": Limit,
    "gpupool": GPUPool,
    "expert": Expert,
    "loop": Loop,
    "futures": ProcessPool,
    "torch": TorchPool,
    "loky": Loky,
    "ray": Ray,
}
POOLS = ("futures", "torch", "loky", "ray")
PEERS = ("loop", *POOLS)
