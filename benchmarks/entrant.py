"""The contender's end of a lane: it runs each job that the race sends."""

import contextlib
import faulthandler
import importlib
import resource
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any

import torch
from checking import WrongResultError, check
from contenders import CONTENDERS, KEPT_TASKS, PEERS, POOLS
from jobs import Job, make_case, wake
from lane import Outcome, Settings
from timing import Effort, Trial
from values import convert


def failure(error: Exception) -> Outcome:
    traceback.print_exception(error)
    return Outcome("failed", f"{type(error).__name__}: {error}".splitlines()[0])


def load_case(job: Job, settings: Settings) -> tuple[list[Any], list[Any]]:
    if job.is_exact:
        return make_case(job, settings.scale, "cpu")
    inputs, answers = torch.load(settings.case_path(job), mmap=True, weights_only=False)
    # Inputs belong in ordinary memory, as a user's are, and not in a mapped file.
    return [convert(item, torch.clone) for item in inputs], answers


class Entrant:
    def __init__(self, name: str, settings: Settings) -> None:
        self.name, self.settings, self.is_peer, self.is_open = name, settings, name in PEERS, False
        self.contender = CONTENDERS[name](settings.device, settings.scale, settings.folder)
        if self.contender.needs:
            importlib.import_module(self.contender.needs)

    def open(self) -> None:
        if not self.is_open:
            self.contender.open()
            self.is_open = True

    def warm(self) -> None:
        self.open()
        self.contender.call(wake, self.settings.device)

    def run(self, job: Job) -> Outcome:
        faulthandler.dump_traceback_later(self.settings.timeout)
        try:
            return self._time_start(job) if job.times_a_start else self._time_tasks(job)
        except WrongResultError as error:
            return Outcome("wrong", str(error))
        except Exception as error:
            return failure(error)
        finally:
            faulthandler.cancel_dump_traceback_later()

    def end_turn(self) -> Outcome:
        """gpupool learns from its tasks and holds memory, so each round has a new pool. The others stay warm."""
        if self.name == "gpupool" and self.is_open:
            self.contender.close()
            self.is_open = False
        return Outcome("ok")

    def close(self) -> None:
        if self.is_open:
            self.contender.leave()

    def _time_start(self, job: Job) -> Outcome:
        if job.mode == "second":
            self.open()
            self.contender.call(job.task, self.settings.device)
            self.contender.close()
            self.is_open = False
        start = time.perf_counter()
        self.open()
        result = self.contender.call(job.task, self.settings.device)
        seconds = time.perf_counter() - start
        check([result], 1, [1.0], job.tolerance)
        return Outcome("ok", "", [seconds], [1])

    def _seconds_of_a_pass(self, job: Job) -> float:
        if self.name in POOLS and job.size != "tiny":
            return self.settings.seconds / 2  # these are far behind, and there are many of them
        return self.settings.seconds * (1 if self.is_peer else job.stretch)

    def _time_tasks(self, job: Job) -> Outcome:
        settings, contender = self.settings, self.contender
        self.open()
        inputs, answers = load_case(job, settings)
        trial = Trial(contender.bind(job, inputs), answers, job.tolerance)
        fewest = 4 if settings.scale == "quick" else job.fewest
        remarks = [contender.remark]
        if job.mode == "kept":
            count = KEPT_TASKS[settings.scale]
            hurried = self.is_peer and not contender.holds_memory
            effort = Effort(settings.seconds, count, 1 if self.is_peer else settings.keeping_passes, hurried)
            passes = trial.measure_keeping(count, effort, contender.forget)
            if passes[0].tasks < count:
                remarks.append(f"kept only {passes[0].tasks} of the {count} results, to save time")
        else:
            effort = Effort(self._seconds_of_a_pass(job), fewest, settings.passes, hurried=self.is_peer)
            passes = trial.measure(effort, giant=job.size == "giant")
            if (most := max(one.tasks for one in passes)) < fewest:
                remarks.append(f"timed on {most} of {fewest} tasks, to save time")
        rates = [job.units(inputs, one.tasks) / one.seconds for one in passes]
        return Outcome("ok", "; ".join(filter(None, remarks)), rates, [one.tasks for one in passes])


def serve(channel: Connection) -> None:
    # torch's pools hold a descriptor for every tensor in flight.
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
    name, settings, cold = channel.recv()
    try:
        entrant = Entrant(name, settings)
        if not cold:
            entrant.warm()
    except Exception as error:
        channel.send(failure(error))
        return
    with contextlib.closing(entrant), contextlib.suppress(EOFError, ConnectionError):
        channel.send(Outcome("ok"))
        while True:
            job = channel.recv()
            channel.send(entrant.run(job) if job else entrant.end_turn())
