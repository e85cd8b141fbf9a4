"""A worker's working directory, which like the caller's may be one that has been deleted."""

import contextlib
import os
import tempfile

# Stands for a deleted folder. No `chdir` accepts it.
DELETED = ""


def current() -> str:
    try:
        return os.getcwd()
    except OSError:
        return DELETED


def change_to(folder: str) -> None:
    try:
        os.chdir(folder)
    except OSError:
        _enter_deleted()


def _enter_deleted() -> None:
    """Make every relative path fail."""
    if current() == DELETED:
        return
    outer = tempfile.mkdtemp(prefix="gpupool-")
    inner = tempfile.mkdtemp(dir=outer)  # so that `..` leads nowhere either
    os.chdir(inner)
    with contextlib.suppress(OSError):  # Windows deletes no folder that a process is in
        os.rmdir(inner)
        os.rmdir(outer)
