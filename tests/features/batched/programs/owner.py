"""Owns a predictor. Prints what a spawned agent was told, then the handle, and lives until its input ends."""

import multiprocessing
import pickle
import sys

import numpy as np

from gpupool import GPUPoolExecutor
from tests.support.gates import Gate


class Agent(multiprocessing.get_context("spawn").Process):
    def __init__(self, predict):
        super().__init__()
        self.predict = predict

    def run(self):
        print([int(self.predict(np.full(size, 2)).sum()) for size in (3, 300_000)], flush=True)


if __name__ == "__main__":
    gate = Gate(sys.argv[1])
    with GPUPoolExecutor(1, devices="cpu") as executor:
        predict = executor.batched(lambda batch: gate.hold(batch) if isinstance(batch, list) else -batch)
        agent = Agent(predict)
        agent.start()
        agent.join()
        print(pickle.dumps(predict).hex(), flush=True)
        sys.stdin.read()
