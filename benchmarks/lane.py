"""A contender in a process of its own, so that its crash, hang or CUDA context touches no other."""

import contextlib
import faulthandler
import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import traceback
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import isolation
import torch
from contenders import CONTENDERS, Contender
from jobs import JOBS, Job
from timing import FEWEST_TASKS, WrongResultError, measure

START_TIMEOUT = 60
CLOSE_TIMEOUT = 10


@dataclass(frozen=True)
class Settings:
    device: str
    scale: str
    seconds: float
    timeout: float
    folder: Path

    def case_path(self, job: Job) -> Path:
        return self.folder / f"{job.name}.pt"


@dataclass(frozen=True)
class Outcome:
    status: str  # "ok", "wrong", "failed" or "skipped"
    remark: str = ""
    rates: list[float] = field(default_factory=list)  # in the job's unit


class Lane:
    """The race's end. It owns the contender's process and everything in that process's group."""

    def __init__(self, name: str, settings: Settings) -> None:
        self.settings = settings
        self.channel, theirs = multiprocessing.Pipe()
        env = dict(os.environ)
        if settings.device == "cuda":
            env["CUDA_VISIBLE_DEVICES"] = env.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        prefix = isolation.PREFIX if name == "ray" else ()
        with theirs:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, Path(__file__).with_name("runner.py"), str(theirs.fileno())],
                env=env,
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,
            )
        self.channel.send((name, settings))

    def wait_until_ready(self) -> Outcome:
        return self._receive(START_TIMEOUT + self.settings.timeout)

    def run(self, job: Job) -> Outcome:
        with contextlib.suppress(OSError):  # a dead process is reported by the read
            self.channel.send(job.name)
        # The extra second lets a stuck process print its stacks.
        return self._receive(self.settings.timeout + 1)

    def close(self, patience: float = CLOSE_TIMEOUT) -> None:
        if self.channel.closed:
            return
        self.channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(patience)
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()

    def _receive(self, timeout: float) -> Outcome:
        try:
            if self.channel.poll(timeout):
                return self.channel.recv()
        except (EOFError, OSError):
            self.close(patience=1)
            return Outcome("failed", f"its process ended with status {self.process.returncode}")
        self.close(patience=0)
        return Outcome("failed", f"no answer in {timeout:.0f} s")


def failure(error: Exception) -> Outcome:
    traceback.print_exception(error)
    return Outcome("failed", f"{type(error).__name__}: {error}".splitlines()[0])


def run_job(contender: Contender, job: Job, settings: Settings) -> Outcome:
    faulthandler.dump_traceback_later(settings.timeout)
    try:
        inputs, answers = torch.load(settings.case_path(job), mmap=True, weights_only=True)
        # Inputs belong in ordinary memory, as a user's are, and not in a mapped file.
        inputs = [x.clone() if isinstance(x, torch.Tensor) else x for x in inputs]
        fewest = 2 if settings.scale == "quick" else FEWEST_TASKS
        rates = measure(job, contender.bind(job, inputs), answers, settings.seconds, fewest)
    except WrongResultError as error:
        return Outcome("wrong", str(error))
    except Exception as error:
        return failure(error)
    finally:
        faulthandler.cancel_dump_traceback_later()
    return Outcome("ok", contender.remark, [rate * job.units_per_task(settings.scale) for rate in rates])


def serve(channel: Connection) -> None:
    """The contender's end: start, then run each job that the race names until it hangs up."""
    # torch's pools hold a descriptor for every tensor in flight.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    name, settings = channel.recv()
    contender = CONTENDERS[name](settings.device, settings.folder)
    try:
        contender.start()
    except Exception as error:
        channel.send(failure(error))
        return
    with contextlib.closing(contender), contextlib.suppress(EOFError, ConnectionError):
        channel.send(Outcome("ok"))
        while True:
            channel.send(run_job(contender, JOBS[channel.recv()], settings))
