"""A contender in a process of its own, so that its crash, hang or CUDA context touches no other."""

import contextlib
import multiprocessing
import os
import signal
import statistics
import subprocess
import sys
from dataclasses import dataclass, field
from pathlib import Path

import isolation
from jobs import Job

START_TIMEOUT = 60
CLOSE_TIMEOUT = 10


@dataclass(frozen=True)
class Settings:
    device: str
    scale: str
    seconds: float
    passes: int  # in each round
    keeping_passes: int
    timeout: float
    folder: Path

    def case_path(self, job: Job) -> Path:
        return self.folder / f"{job.base or job.name}.pt"


@dataclass(frozen=True)
class Outcome:
    status: str  # "ok", "wrong", "failed" or "skipped"
    remark: str = ""
    rates: list[float] = field(default_factory=list)  # of each pass, in the job's unit
    tasks: list[int] = field(default_factory=list)  # in each pass

    @property
    def rate(self) -> float | None:
        return statistics.median(self.rates) if self.rates else None


class Lane:
    """The race's end. It owns the contender's process and everything in that process's group."""

    def __init__(self, name: str, settings: Settings, cold: bool) -> None:
        """A `cold` contender makes no pool until its first job."""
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
        self.channel.send((name, settings, cold))
        self._readiness: Outcome | None = None

    @property
    def is_closed(self) -> bool:
        return self.channel.closed

    def wait_until_ready(self) -> Outcome:
        if self._readiness is None:
            self._readiness = self._receive(START_TIMEOUT + self.settings.timeout)
        return self._readiness

    def run(self, job: Job | None) -> Outcome:
        """None ends the contender's turn in this round."""
        with contextlib.suppress(OSError):  # a dead process is reported by the read
            self.channel.send(job)
        # The extra second lets a stuck process print its stacks.
        return self._receive(self.settings.timeout + 1)

    def close(self, patience: float = CLOSE_TIMEOUT) -> None:
        if self.is_closed:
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
