"""Running a program in an interpreter of its own, as a user would."""

import os
import subprocess
import sys
import textwrap
from pathlib import Path

from tests.support.forms import SLOWNESS, WINDOWS

ROOT = Path(__file__).parents[2]
# As in a terminal of its own, where its Ctrl-C reaches nothing else.
APART = {"creationflags": subprocess.CREATE_NO_WINDOW} if WINDOWS else {"start_new_session": True}
SLEEPER = [sys.executable, "-c", "import time; time.sleep(600)"]


def environment(**extra):
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    return {**os.environ, "PYTHONPATH": path, **extra}


def write_script(folder, source, name="script.py"):
    path = Path(folder) / name
    path.write_text(textwrap.dedent(source))
    return path


def run_python(*arguments, cwd=None, stdin=None, status=0, **env):
    """Run `python *arguments` to its end, and check its exit status."""
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment(**env),
        input=stdin,
        capture_output=True,
        text=True,
        timeout=150 * SLOWNESS,
    )
    assert done.returncode == status, f"exit status {done.returncode}\n{done.stdout}\n{done.stderr}"
    return done


def run_script(folder, source, **options):
    return run_python(write_script(folder, source), cwd=folder, **options)
