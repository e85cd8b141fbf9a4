"""Agents in their own processes play CartPole through one predictor, while a learner improves the policy."""

import argparse
import itertools
import statistics
from collections.abc import Callable
from concurrent.futures import Future

import gymnasium
import numpy as np
import torch
from torch import nn

from gpupool import GPUPoolExecutor, current_worker, per_worker

STEPS_PER_ROUND, DISCOUNT, CLIP, EPOCHS = 1000, 0.95, 0.4, 15

# For each step: what the agent saw, what it did, how likely that was, and the discounted reward that followed.
Episode = list[tuple[np.ndarray, int, float, float]]


@per_worker
def learner() -> tuple[nn.Module, torch.optim.Optimizer]:
    torch.manual_seed(0)  # every worker starts with the same weights, and makes the same updates
    model = nn.Sequential(nn.Linear(4, 32), nn.Tanh(), nn.Linear(32, 2), nn.Softmax(dim=1))
    model.to(current_worker().device)
    return model, torch.optim.Adam(model.parameters(), lr=0.01)


def policy(observations: np.ndarray) -> np.ndarray:
    """A row for each agent that is waiting: its chances of pushing left and right."""
    model, _ = learner()
    with torch.no_grad():
        return model(torch.tensor(observations, device=current_worker().device)).cpu().numpy()


def learn(observations: torch.Tensor, actions: torch.Tensor, chances: torch.Tensor, returns: torch.Tensor) -> None:
    """PPO's clipped update. It runs between two batches, so no agent sees half of it."""
    model, optimizer = learner()
    advantages = (returns - returns.mean()) / returns.std()
    for _ in range(EPOCHS):
        ratios = model(observations).gather(1, actions[:, None])[:, 0] / chances
        optimizer.zero_grad()
        (-torch.min(ratios * advantages, ratios.clamp(1 - CLIP, 1 + CLIP) * advantages).mean()).backward()
        optimizer.step()


def play(predict: Callable[[np.ndarray], np.ndarray], steps: int, seed: int) -> list[Episode]:
    """One agent's whole episodes, of at least `steps` steps in all."""
    random, episodes = np.random.default_rng(seed), []
    with gymnasium.make("CartPole-v1") as game:
        while sum(map(len, episodes)) < steps:
            observation, _ = game.reset(seed=int(random.integers(2**31)))
            moves, fell, timed_out = [], False, False
            while not (fell or timed_out):
                chances = predict(observation)  # one observation in, one row out
                action = int(random.random() < chances[1])
                moves.append((observation, action, float(chances[action])))
                observation, _, fell, timed_out, _ = game.step(action)
            # Each step earns 1, and a pole that is still up at the end counts as staying up.
            future = [1 - fell * DISCOUNT**left for left in range(len(moves), 0, -1)]
            episodes.append([(*move, value / (1 - DISCOUNT)) for move, value in zip(moves, future, strict=True)])
    return episodes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--agents", type=int, default=8, help="default: 8")
    parser.add_argument("--rounds", type=int, default=20, help="default: 20")
    arguments = parser.parse_args()
    count, seeds = arguments.agents, itertools.count()

    # The agents could be any processes at all: `predict` pickles, and those who call it never touch CUDA.
    with GPUPoolExecutor() as ex, GPUPoolExecutor(count, devices="cpu") as agents:
        predict = ex.batched(policy)

        def start_round() -> list[Future[list[Episode]]]:
            return [agents.submit(play, predict, max(1, STEPS_PER_ROUND // count), next(seeds)) for _ in range(count)]

        playing = start_round()
        for number in range(1, arguments.rounds + 1):
            episodes = [episode for agent in playing for episode in agent.result()]
            print(f"Round {number:2}: mean return {statistics.mean(map(len, episodes)):5.1f}", flush=True)
            if number < arguments.rounds:
                playing = start_round()  # the agents play on while the learner works
                columns = zip(*itertools.chain(*episodes), strict=True)
                ex.run_all(learn, *(torch.tensor(np.array(column)) for column in columns))


if __name__ == "__main__":
    main()
