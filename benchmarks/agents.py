"""Twelve agent processes ask one predictor: `ex.batched`, beside batching servers written by hand over queues.

Every answer is checked. The exit status is 1 if any is wrong.
"""

import argparse
import contextlib
import functools
import multiprocessing.connection
import queue
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from multiprocessing.queues import Queue
from multiprocessing.synchronize import Barrier
from typing import Any

import numpy as np
import torch
import torch.multiprocessing
from checking import WrongResultError
from options import positive
from report import describe_machine, figure, table
from torch import nn

from gpupool import GPUPoolExecutor, current_worker

# Forks spare each process the import of torch. They are safe because this one uses neither CUDA nor torch's threads.
FORK = torch.multiprocessing.get_context("fork")

AGENTS, ACTIONS = 12, 8
VARIETY = 4  # how many observations each agent goes round
TOLERANCE = 0.02  # of the largest value: a GPU's convolutions round to TF32
PATIENCE = 60
RIVALS = {"arrays": ("multiprocessing.Queue", 5), "tensors": ("torch.multiprocessing.Queue", 20)}  # and the target

Predict = Callable[[Any], Any]


class Policy(nn.Module):
    """A small network for vectors, and DQN's for frames. It answers arrays with arrays, and tensors with tensors."""

    def __init__(self) -> None:
        super().__init__()
        self.vectors = nn.Sequential(nn.Linear(16, 128), nn.ReLU(), nn.Linear(128, ACTIONS))
        self.frames = nn.Sequential(
            *(nn.Conv2d(4, 32, 8, 4), nn.ReLU(), nn.Conv2d(32, 64, 4, 2), nn.ReLU(), nn.Conv2d(64, 64, 3), nn.ReLU()),
            *(nn.Flatten(), nn.Linear(3136, 512), nn.ReLU(), nn.Linear(512, ACTIONS)),
        )
        self.requires_grad_(False)
        # Weights that keep the signal alive, so that another agent's answer is plainly a wrong one.
        for weight in self.parameters():
            if weight.ndim > 1:
                nn.init.kaiming_normal_(weight)

    def forward(self, batch: Any) -> Any:
        x = torch.as_tensor(batch, device=self.vectors[0].weight.device)
        values = self.vectors(x) if x.ndim == 2 else self.frames(x.permute(0, 3, 1, 2) / 128 - 1)
        return values.cpu().numpy() if isinstance(batch, np.ndarray) else values


@dataclass
class Case:
    title: str
    observations: np.ndarray  # agent k has rows k * VARIETY and up
    answers: np.ndarray


@dataclass
class Record:
    """What one agent did with one case."""

    start: float
    end: float
    latencies: list[float]
    wrong: int


@dataclass
class Figures:
    rate: float
    median: float
    tail: float

    @classmethod
    def of(cls, records: tuple[Record, ...]) -> "Figures":
        if wrong := sum(record.wrong for record in records):
            raise WrongResultError(f"{wrong} answers were not the policy's")
        latencies = np.concatenate([record.latencies for record in records])
        seconds = max(record.end for record in records) - min(record.start for record in records)
        return cls(len(latencies) / seconds, *np.percentile(latencies, [50, 99]))


def make_cases(policy: Policy, agents: int) -> list[Case]:
    random, count = np.random.default_rng(0), agents * VARIETY
    observations = {
        "16 floats": random.standard_normal((count, 16), np.float32),
        "84x84x4 uint8": random.integers(0, 256, (count, 84, 84, 4), np.uint8),
    }
    return [Case(title, rows, policy(rows)) for title, rows in observations.items()]


def warm(policy: Policy, samples: list[np.ndarray], device: str) -> None:
    """The first batch of each size makes the GPU's libraries choose and load kernels."""
    assert next(policy.parameters()).device.type == device
    for rows in samples:
        for size in range(1, len(rows) + 1):
            policy(rows[:size])


def play(predict: Predict, kind: str, case: Case, agent: int, seconds: float) -> Record:
    mine = slice(agent * VARIETY, (agent + 1) * VARIETY)
    observations, answers, latencies = list(case.observations[mine]), [], []
    start = end = time.perf_counter()
    while end < start + seconds:
        observation = observations[len(answers) % VARIETY]
        # A new tensor at each step, as an environment gives.
        request = torch.from_numpy(observation) if kind == "tensors" else observation
        asked = time.perf_counter()
        answer = predict(request)
        end = time.perf_counter()
        latencies.append(end - asked)
        answers.append(answer.tolist())
    errors = np.abs(answers - np.resize(case.answers[mine], (len(answers), ACTIONS))).max(axis=1)
    return Record(start, end, latencies, int(np.sum(~(errors <= TOLERANCE * np.abs(case.answers).max()))))


def run_agent(
    predict: Predict, kind: str, cases: list[Case], agent: int, seconds: float, barrier: Barrier, out: Connection
) -> None:
    records = []
    for case in cases:
        for length in (seconds / 4, seconds):  # the first pass only warms up
            barrier.wait()
            record = play(predict, kind, case, agent, length)
        records.append(record)
    out.send(records)


@contextlib.contextmanager
def running(target: Callable[..., None], *args: Any) -> Iterator[BaseProcess]:
    process = FORK.Process(target=target, args=args, daemon=True)
    process.start()
    try:
        yield process
        process.join(PATIENCE)
    finally:
        process.kill()
        process.join()


def measure(
    predicts: list[Predict], kind: str, cases: list[Case], seconds: float, servers: list[BaseProcess]
) -> list[Figures]:
    """Run an agent for each of `predicts`, and give the figures for each case."""
    barrier, waiting, reports = FORK.Barrier(len(predicts)), [], []
    with contextlib.ExitStack() as stack:
        for agent, predict in enumerate(predicts):
            reader, writer = FORK.Pipe(duplex=False)
            with writer:
                stack.enter_context(running(run_agent, predict, kind, cases, agent, seconds, barrier, writer))
            waiting.append(stack.enter_context(reader))
        while waiting:
            watched = [*waiting, *(server.sentinel for server in servers)]
            ready = multiprocessing.connection.wait(watched, PATIENCE + 3 * seconds)
            if not ready or ready[0] not in waiting:
                raise RuntimeError("the predictor died or is stuck")
            reports.append(ready[0].recv())
            waiting.remove(ready[0])
    return [Figures.of(records) for records in zip(*reports, strict=True)]


def serve_by_hand(
    policy: Policy, samples: list[np.ndarray], device: str, requests: Queue, replies: list[Queue]
) -> None:
    """Wait for one request, take all others that have arrived, and answer each on its agent's own queue."""
    warm(policy.to(device), samples, device)
    while first := requests.get():
        batch = [first]
        with contextlib.suppress(queue.Empty):
            while len(batch) < len(replies):
                batch.append(requests.get_nowait())
        agents, rows = zip(*batch, strict=True)
        if isinstance(rows[0], np.ndarray):
            answers = policy(np.stack(rows))
        else:
            answers = policy(torch.stack(rows)).cpu().share_memory_()  # one block for the batch, not one for each row
        for agent, answer in zip(agents, answers, strict=True):
            replies[agent].put(answer)


def ask_by_hand(requests: Queue, reply: Queue, agent: int, observation: Any) -> Any:
    requests.put((agent, observation))
    return reply.get()


def measure_by_hand(policy: Policy, kind: str, cases: list[Case], device: str, seconds: float) -> list[Figures]:
    agents = len(cases[0].observations) // VARIETY
    # Torch's queues are the standard library's, with its own way of pickling tensors.
    requests, *replies = (FORK.Queue() for _ in range(1 + agents))
    predicts: list[Predict] = [functools.partial(ask_by_hand, requests, replies[k], k) for k in range(agents)]
    samples = [case.observations[:agents] for case in cases]
    with running(serve_by_hand, policy, samples, device, requests, replies) as server:
        figures = measure(predicts, kind, cases, seconds, [server])
        requests.put(None)
    return figures


def show(title: str, cases: list[Case], figures: list[Figures]) -> list[list[str]]:
    """Say the rates as they come, and return the rows for the table."""
    print(f"{title}: {' and '.join(figure(it.rate) for it in figures)} calls/s", flush=True)
    return [
        [case.title, title, figure(it.rate), figure(it.median * 1e3), figure(it.tail * 1e3)]
        for case, it in zip(cases, figures, strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="three agents, briefly: only shows that everything works")
    parser.add_argument("--seconds", type=positive, help="the length of one timed pass (default: 1)")
    arguments = parser.parse_args()
    agents, seconds = 3 if arguments.quick else AGENTS, arguments.seconds or (0.05 if arguments.quick else 1)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    rates, ratios, ours = [], [], {}

    with GPUPoolExecutor(1) as ex:
        policy = Policy()
        cases = make_cases(policy, agents)
        device = ex.submit(lambda: current_worker().device.type).result()
        machine = ex.submit(describe_machine, device).result()
        print("; ".join(f"{name}: {fact}" for name, fact in machine.items()), f"{agents} agents\n", sep="; ")
        ex.submit(warm, policy, [case.observations[:agents] for case in cases], device).result()
        predict = ex.batched(policy, max_batch_size=agents)
        for kind in RIVALS:
            ours[kind] = measure([predict] * agents, kind, cases, seconds, [])
            rates += show(f"gpupool, {kind}", cases, ours[kind])

    for kind, (rival, target) in RIVALS.items():
        theirs = measure_by_hand(policy, kind, cases, device, seconds)
        rates += show(f"{rival}, {kind}", cases, theirs)
        for case, our, their in zip(cases, ours[kind], theirs, strict=True):
            ratio = our.rate / their.rate
            verdict = "met" if ratio >= target else "MISSED"
            if arguments.quick or device != "cuda":
                verdict = "applies at full size on a GPU"
            ratios.append([case.title, f"{ratio:.2f}x", f"{rival}, {kind}", f"{target}x", verdict])

    for header, rows in (
        (["observation", "", "calls/s", "median, ms", "99th percentile, ms"], rates),
        (["observation", "gpupool", "against", "target", ""], ratios),
    ):
        print("\n" + table([header, *sorted(rows, key=lambda row: row[0])]))


if __name__ == "__main__":
    try:
        main()
    except WrongResultError as error:
        sys.exit(f"Wrong: {error}")
