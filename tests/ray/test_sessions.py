"""A pool closes only the Ray session that it opened, and survives the loss of any."""

import os
from pathlib import Path

import pytest

from tests.support import leaks
from tests.support.checks import assert_passes, checks_in
from tests.support.gates import eventually
from tests.support.scripts import run_python

PROGRAMS = sorted((Path(__file__).parent / "programs").glob("*.py"))

NO_SHUTDOWN = """
import os, threading
from pathlib import Path
from gpupool.ray import RayGPUPoolExecutor
from tests.support.gates import Gate

gate = Gate("gate")
executor = RayGPUPoolExecutor(os.environ["CLUSTER_UNDER_TEST"], max_workers=1, devices="cpu")
print(*executor.submit(lambda: (os.getpid(), os.getppid())).result(), flush=True)
executor.submit(gate.hold)
executor.submit(print, "printed by a task")
executor.map(lambda i: Path(f"{i}.done").touch(), list(range(300)))
# Exit hooks of this kind run last in, first out: the work is still queued when the exit begins.
threading._register_atexit(gate.open)
"""


@pytest.mark.smoke
def test_an_open_session_is_used_and_left_open(new_pool, notices):
    import ray

    job = ray.get_runtime_context().get_job_id()
    with new_pool(address="127.0.0.1:1") as executor:
        assert executor.submit(os.getpid).result() != os.getpid()
    assert notices("open already", "not 127.0.0.1:1")
    assert ray.is_initialized() and ray.get_runtime_context().get_job_id() == job


@pytest.mark.parametrize(
    ("program", "name"),
    [pytest.param(path, name, id=f"{path.stem}-{name}") for path in PROGRAMS for name in checks_in(path)],
)
def test_a_program_of_its_own(program, name):
    assert_passes(program, name)


def test_a_program_that_ends_without_shutdown_finishes_its_work_and_leaves_nothing(tmp_path):
    done = run_python("-", stdin=NO_SHUTDOWN, cwd=tmp_path)
    pids, printed = [line for line in done.stdout.splitlines() if "network_util" not in line]
    assert printed == "printed by a task"
    assert "Traceback" not in done.stderr
    assert len(list(tmp_path.glob("*.done"))) == 300
    eventually(lambda: not any(leaks.is_alive(int(pid)) for pid in pids.split()), "its processes to end")
