"""gpupool in a program of its own: no main guard, code by value, a clean caller and a clean exit."""

from pathlib import Path

import pytest

from tests.support import leaks
from tests.support.checks import assert_passes, checks_in
from tests.support.gates import eventually
from tests.support.scripts import run_python

pytestmark = [
    pytest.mark.contract,
    pytest.mark.not_on_ray("its pools are in a program of its own, as in tests/ray/test_sessions.py"),
]

UNGUARDED = Path(__file__).parent / "programs" / "unguarded.py"

NO_SHUTDOWN = """
import os, threading
from pathlib import Path
from gpupool import GPUPoolExecutor
from tests.support.gates import Gate

gate = Gate("gate")
executor = GPUPoolExecutor(1)
print(*executor.submit(lambda: (os.getpid(), os.getppid())).result(), flush=True)
executor.submit(gate.hold)
executor.submit(print, "printed by a task")
executor.map(lambda i: Path(f"{i}.done").touch(), list(range(300)))
# Exit hooks of this kind run last in, first out: the work is still queued when the exit begins.
threading._register_atexit(gate.open)
"""


@pytest.mark.parametrize("name", checks_in(UNGUARDED))
def test_a_script_without_a_main_guard(name):
    assert_passes(UNGUARDED, name)


def test_a_program_that_ends_without_shutdown_finishes_its_work_and_leaves_nothing(tmp_path):
    done = run_python("-", stdin=NO_SHUTDOWN, cwd=tmp_path)
    pids, printed = done.stdout.splitlines()
    assert (printed, done.stderr) == ("printed by a task", "")
    assert len(list(tmp_path.glob("*.done"))) == 300
    eventually(lambda: not any(leaks.is_alive(int(pid)) for pid in pids.split()), "its processes to end")
