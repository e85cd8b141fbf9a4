"""Shell commands for the tests, which are the same under `bash` and `cmd`. Run as a script, this is what they start."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path


def command(name, *arguments):
    """Without `site`, Python starts in a few milliseconds."""
    return " ".join([f'"{sys.executable}" -S "{__file__}"', name, *map(str, arguments)])


def pids(name):
    """The ids of the processes that have arrived under this name so far, in the current folder."""
    return [int(path.suffix[1:]) for path in Path().glob(f"{name}.*")]


def _arrive(name):
    Path(f"{name}.{os.getpid()}").touch()


def _hold(name):
    _arrive(name)
    deadline = time.monotonic() + 200
    while not Path(f"{name}-open").exists():
        if time.monotonic() > deadline:
            sys.exit("gave up")
        time.sleep(0.005)


def count(name, failures="0"):
    """Counts its runs, and fails in the first `failures`."""
    with open(name, "a") as file:
        file.write("x")
    runs = len(Path(name).read_text())
    print(f"run {runs} of {name}", flush=True)
    print("on stderr", file=sys.stderr)
    sys.exit(3 if runs <= int(failures) else 0)


def meet(name, number):
    _arrive(name)
    while len(pids(name)) < int(number):
        time.sleep(0.005)


def hold(name):
    _hold(name)


def deaf(name):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    _hold(name)


def polite(name):
    """Saves its work at SIGTERM and exits with 0, as Lightning does."""

    def save(*_):
        Path(f"{name}-saved").touch()
        os._exit(0)

    signal.signal(signal.SIGTERM, save)
    _hold(name)


def daemon(name):
    """Leaves an orphan that ignores SIGTERM, in a session of its own where the pool can still find it."""
    is_apart = os.environ.get("GPUPOOL_PORTABLE") != "1"
    subprocess.Popen([sys.executable, "-S", __file__, "deaf", name], start_new_session=is_apart)
    while not pids(name):
        time.sleep(0.005)


def tree(name):
    """Three processes stay: this, a child, and an orphan."""
    subprocess.run([sys.executable, "-S", __file__, "daemon", name], check=True)
    subprocess.Popen([sys.executable, "-S", __file__, "hold", name])
    polite(name)


def look(name):
    seen = {"environment": dict(os.environ), "folder": os.getcwd(), "input": sys.stdin.read()}
    Path(name).write_text(json.dumps(seen))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
