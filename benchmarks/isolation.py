"""A network namespace with only loopback, for Ray, which probes an outside address when it starts."""

import os
import secrets
import socket
import struct
import subprocess
import sys
import tempfile

PREFIX = ("unshare", "--map-root-user", "--net")

SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1
_MARK = "GPUPOOL_ISOLATED"


def enable_loopback() -> None:
    """Bring loopback up, or refuse to go on if this process has any other interface."""
    import fcntl  # only here, so that any system can ask `is_inside`

    names = [name for _, name in socket.if_nameindex()]
    if names != ["lo"]:
        raise RuntimeError(f"expected only loopback, found {', '.join(names)}")
    with socket.socket() as handle:
        fcntl.ioctl(handle, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))


def obstacle() -> str | None:
    """Why no such namespace can be made here, if none can."""
    try:
        trial = subprocess.run([*PREFIX, sys.executable, __file__], capture_output=True, text=True)
    except OSError as error:
        return str(error)
    if trial.returncode == 0:
        return None
    return trial.stderr.strip().rpartition("\n")[2] or f"exit status {trial.returncode}"


def run_inside(*command: str) -> int:
    """Run `command` in a new namespace, where Ray reports no usage and shares no token or folder with another Ray."""
    # In /tmp, since Ray puts sockets there and their paths must be short.
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as folder:
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        environment |= {"RAY_USAGE_STATS_ENABLED": "0", "RAY_AUTH_TOKEN": secrets.token_hex(), "RAY_TMPDIR": folder}
        return subprocess.call([*PREFIX, sys.executable, __file__, *command], env=environment | {_MARK: "1"})


def is_inside() -> bool:
    """Whether this process descends from `run_inside`."""
    return _MARK in os.environ and [name for _, name in socket.if_nameindex()] == ["lo"]


if __name__ == "__main__":
    enable_loopback()
    if command := sys.argv[1:]:
        os.execvp(command[0], command)
