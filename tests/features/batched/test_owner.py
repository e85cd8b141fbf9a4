"""A predictor that belongs to another program. The last test ends that program."""

import contextlib
import os
import pickle
import subprocess
import sys
import types
from pathlib import Path

import numpy as np
import pytest

from gpupool import WorkerCrashedError
from tests.support.faults import KILL, freeze, thaw, wait_until_gone
from tests.support.gates import PATIENCE, Gate
from tests.support.predictors import ask, assert_closed
from tests.support.scripts import environment
from tests.support.tasks import LARGE, SMALL

pytestmark = [pytest.mark.also_portable, pytest.mark.also_windows]


@pytest.fixture(scope="module")
def owner(tmp_path_factory):
    gate = Gate(tmp_path_factory.mktemp("owner") / "gate")
    gate.folder.rmdir()  # the program makes it
    command = [sys.executable, Path(__file__).parent / "programs" / "owner.py", gate.folder]
    with subprocess.Popen(command, env=environment(), stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        try:
            told, handle = (process.stdout.readline().decode().strip() for _ in range(2))
            with contextlib.closing(pickle.loads(bytes.fromhex(handle))) as predict:
                yield types.SimpleNamespace(pid=process.pid, told=told, predict=predict, gate=gate)
        finally:
            process.kill()


def test_from_a_process_subclass_under_spawn(owner):
    assert owner.told == "[-6, -600000]"


def test_requests_do_not_pass_through_the_owner(owner):
    freeze(owner.pid)
    try:
        answers = ask(owner.predict, [np.ones(SMALL), np.ones(LARGE)])
    finally:
        thaw(owner.pid)
    assert [answer.sum() for answer in answers] == [-SMALL, -LARGE]


def test_the_owners_death_ends_calls_in_flight_and_later_ones(owner):
    running = owner.predict.submit("hold")
    [worker] = owner.gate.wait_for()
    os.kill(owner.pid, KILL)
    assert isinstance(running.exception(PATIENCE / 2), RuntimeError | WorkerCrashedError)
    wait_until_gone(worker)
    assert_closed(owner.predict)
