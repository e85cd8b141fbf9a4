"""A network namespace with only loopback, for Ray, which probes an outside address when it starts."""

import fcntl
import socket
import struct
import subprocess
import sys

PREFIX = ("unshare", "--map-root-user", "--net")

SIOCSIFFLAGS = 0x8914
IFF_UP = 0x1


def enable_loopback() -> None:
    """Bring loopback up, or refuse to go on if this process has any other interface."""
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


if __name__ == "__main__":
    enable_loopback()
