"""The same training code under real `torchrun` and with `ranks=2`: NCCL where there is a GPU, and otherwise gloo."""

import contextlib
import importlib.util
import os
import re
import subprocess
import sys

import psutil
import pytest
import torch
import torch.distributed.fsdp

from gpupool._distributed.variables import ON_LOOPBACK
from tests.ranks import programs
from tests.ranks.tasks import needs_ranks

SECONDS = 90
pytestmark = [needs_ranks, pytest.mark.timeout(SECONDS + 20)]
ABOUT_THE_GROUP = re.compile(r"RANK|WORLD_SIZE|^MASTER_|^ROLE_|^TORCHELASTIC_|^TORCH_NCCL_|^NCCL_(HOSTID|IB_DISABLE)")
# These differ from job to job. Torch 2.5's `torchrun` gives the machine's name as the address.
OF_ONE_JOB = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID", "TORCHELASTIC_ERROR_FILE", "NCCL_HOSTID"}
# The agent's own setting, which its children only inherit.
NOT_FOR_RANKS = {"TORCHELASTIC_SIGNALS_TO_HANDLE"}


@contextlib.contextmanager
def torchrun(name, folder):
    """It runs beside the `with` block, which waits for it."""
    options = ["--standalone", "--local-addr=127.0.0.1", "--nproc-per-node=2"]
    command = [sys.executable, "-m", "torch.distributed.run", *options, programs.__file__, name, folder]
    with psutil.Popen(command, env=os.environ | ON_LOOPBACK, stdin=subprocess.DEVNULL) as agent:
        try:
            yield
            assert agent.wait(SECONDS) == 0
        finally:
            with contextlib.suppress(psutil.NoSuchProcess):
                for process in [*agent.children(recursive=True), agent]:
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()


def slow(name, is_missing):
    return pytest.param(name, marks=[pytest.mark.slow, pytest.mark.skipif(is_missing, reason=f"it needs {name}")])


@pytest.mark.parametrize(
    "name",
    [
        "ddp",
        slow("fsdp", not hasattr(torch.distributed.fsdp, "fully_shard")),
        *(slow(name, not importlib.util.find_spec(name)) for name in ("accelerate", "lightning", "transformers")),
    ],
)
def test_the_weights_and_the_variables_are_those_under_torchrun(pool, tmp_path, name):
    with torchrun(name, tmp_path):
        ours = pool.options(ranks=2, task_timeout=SECONDS).submit(programs.run, name, str(tmp_path)).result()
    theirs = [torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2)]
    trained = theirs[0][1]
    assert not any(map(torch.equal, trained, programs.weights_of(programs.new_model())))
    for (variables, weights), (their_variables, their_weights) in zip(ours, theirs, strict=True):
        torch.testing.assert_close([weights, their_weights], [trained, trained], rtol=0, atol=0)
        added = set(filter(ABOUT_THE_GROUP.search, their_variables)) - NOT_FOR_RANKS
        assert {"RANK", "TORCHELASTIC_RUN_ID"} <= added <= variables.keys()
        assert variables["MASTER_ADDR"] == "127.0.0.1"
        assert [key for key in added - OF_ONE_JOB if variables[key] != their_variables[key]] == []
