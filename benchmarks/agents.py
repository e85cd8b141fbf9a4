"""Twelve agent processes ask one predictor: `ex.batched`, beside batching servers written by hand over queues.

They take turns in several runs, each with a new pool and new servers. A figure is the median of the runs, with their
range, and a ratio is taken within a run. Every answer is checked. The exit status is 1 if any is wrong.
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
from options import count, positive
from report import VERDICTS, describe_machine, table
from spread import Spread, figure
from torch import nn

from gpupool import GPUPoolExecutor, current_worker

# Forks spare each process the import of torch. They are safe because this one uses neither CUDA nor torch's threads.
FORK = torch.multiprocessing.get_context("fork")

AGENTS, ACTIONS = 12, 8
VARIETY = 4  # how many observations each agent goes round
TOLERANCE = 0.02  # of the largest value: a GPU's convolutions round to TF32
PATIENCE = 60
OBSERVATIONS = {"vectors": "16 floats", "frames": "84x84x4 uint8"}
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


Run = dict[tuple[str, str], list[Figures]]  # by server and kind, then by case


def make_cases(policy: Policy, agents: int, names: list[str]) -> list[Case]:
    random, total = np.random.default_rng(0), agents * VARIETY
    observations = {
        "vectors": random.standard_normal((total, 16), np.float32),
        "frames": random.integers(0, 256, (total, 84, 84, 4), np.uint8),
    }
    return [Case(OBSERVATIONS[name], rows, policy(rows)) for name, rows in observations.items() if name in names]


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


def run_once(policy: Policy, kinds: list[str], cases: list[Case], seconds: float) -> tuple[Run, dict[str, str]]:
    """The figures, and a description of the machine."""
    agents, figures = len(cases[0].observations) // VARIETY, {}
    with GPUPoolExecutor(1) as ex:
        device = ex.submit(lambda: current_worker().device.type).result()
        machine = ex.submit(describe_machine, device).result()
        ex.submit(warm, policy, [case.observations[:agents] for case in cases], device).result()
        predict = ex.batched(policy, max_batch_size=agents)
        for kind in kinds:
            figures["gpupool", kind] = measure([predict] * agents, kind, cases, seconds, [])
    for kind in kinds:
        figures[RIVALS[kind][0], kind] = measure_by_hand(policy, kind, cases, device, seconds)
    for (server, kind), row in figures.items():
        print(f"{server}, {kind}: {' and '.join(figure(it.rate) for it in row)} calls/s", flush=True)
    return figures, machine


def rates_table(runs: list[Run], cases: list[Case]) -> str:
    rows = [["Observation", "Server", "Calls/s", "Median, ms", "99th percentile, ms"]]
    for index, case in enumerate(cases):
        for server in runs[0]:
            samples = [(it.rate, it.median * 1e3, it.tail * 1e3) for it in (run[server][index] for run in runs)]
            rows.append([case.title, ", ".join(server), *(str(Spread.of(one)) for one in zip(*samples, strict=True))])
    return table(rows)


def targets_table(runs: list[Run], cases: list[Case], kinds: list[str], applies: bool) -> str:
    rows = [["Observation", "gpupool", "Against", "Target", ""]]
    for index, case in enumerate(cases):
        for kind in kinds:
            rival, target = RIVALS[kind]
            lead = Spread.of(run["gpupool", kind][index].rate / run[rival, kind][index].rate for run in runs)
            verdict = VERDICTS[lead.median >= target if applies else None]
            rows.append([case.title, lead.text("x"), f"{rival}, {kind}", f"{target}x", verdict])
    return table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--quick", action="store_true", help="three agents, briefly: only shows that everything works")
    parser.add_argument("--seconds", type=positive, help="the length of one timed pass (default: 1)")
    parser.add_argument("--runs", type=count, help="(default: 3)")
    parser.add_argument("--observations", nargs="+", choices=OBSERVATIONS, default=list(OBSERVATIONS))
    parser.add_argument("--kinds", nargs="+", choices=RIVALS, default=list(RIVALS), help="what the agents send")
    arguments = parser.parse_args()
    agents, seconds, total = (3, 0.05, 1) if arguments.quick else (AGENTS, 1, 3)
    kinds = [kind for kind in RIVALS if kind in arguments.kinds]
    torch.set_num_threads(1)
    torch.manual_seed(0)
    policy = Policy()
    cases = make_cases(policy, agents, arguments.observations)
    runs = []
    for _ in range(arguments.runs or total):
        run, machine = run_once(policy, kinds, cases, arguments.seconds or seconds)
        runs.append(run)
    print("\n" + "; ".join(f"{name}: {fact}" for name, fact in machine.items()), f"{agents} agents", sep="; ")
    print("\n" + rates_table(runs, cases))
    print("\n" + targets_table(runs, cases, kinds, applies=machine["GPU"] != "none" and not arguments.quick))


if __name__ == "__main__":
    try:
        main()
    except WrongResultError as error:
        sys.exit(f"Wrong: {error}")
