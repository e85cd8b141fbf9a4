"""Many checks in one script, each reported as a test of its own: a fresh interpreter is expensive."""

import contextlib
import functools
import json
import re
import sqlite3
import subprocess
import sys
import tempfile
import traceback

from tests.support.forms import SLOWNESS
from tests.support.scripts import APART, environment

MARK = "check: "
CLEAN_EXIT = "exits_cleanly"


def check(function):
    """In a script: run `function` now, and report how it went."""
    failure = None
    try:
        function()
    except BaseException:
        failure = traceback.format_exc()
    print(MARK + json.dumps([function.__name__, failure]), flush=True)


def checks_in(script):
    return [*re.findall(r"^@check\ndef (\w+)", script.read_text(), re.MULTILINE), CLEAN_EXIT]


def assert_passes(script, name, python=sys.executable):
    failures = _failures(script, python)
    failure = failures.get(name, f"the script never finished this check\n{failures[CLEAN_EXIT]}")
    assert failure is None, failure


@functools.cache
def _failures(script, python):
    """Run `script` in an empty folder, leading a process group as it would in a terminal."""
    with tempfile.TemporaryDirectory() as folder:
        try:
            done = subprocess.run(
                [python, script],
                cwd=folder,
                env=environment(),
                capture_output=True,
                timeout=150 * SLOWNESS,
                **APART,
            )
            status = done.returncode
        except subprocess.TimeoutExpired as expired:
            done, status = expired, "timed out"
    lines, stderr = (done.stdout or b"").decode().splitlines(), (done.stderr or b"").decode()
    failures = dict(json.loads(line.removeprefix(MARK)) for line in lines if line.startswith(MARK))
    clean = status == 0 and "most recent call" not in stderr
    return {**failures, CLEAN_EXIT: None if clean else f"exit status: {status}\n{stderr}"}


def stored_results(checkpoint):
    """How many results have ever been computed for this file."""
    with contextlib.closing(sqlite3.connect(checkpoint)) as database:
        [(count,)] = database.execute("SELECT count(*) FROM results")
    return count
