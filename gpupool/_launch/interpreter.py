"""The command for a new interpreter that runs gpupool's own code, and never the user's `__main__`."""

import contextlib
import os
import sys

from gpupool._os import affinity

# The package of the modules that a new interpreter starts in. Its name shows in that process's command line.
ENTRY = "gpupool._worker_main"


def absolute_path() -> list[str]:
    path = []
    for entry in sys.path:
        if isinstance(entry, str):
            with contextlib.suppress(FileNotFoundError):  # it is relative to a folder that has been deleted
                path.append(os.path.abspath(entry))
    return path


def program(module: str, arguments: tuple[object, ...]) -> str:
    """The source of a program that calls `main(*arguments)` in that module of `ENTRY`, with this import path."""
    # Garbage collection takes a tenth of the time of importing torch, and finds nothing. The worker turns it on again.
    prologue = f"import gc, sys; gc.disable(); sys.path[:] = {absolute_path()!a}"
    if sys.platform != "win32":
        # Torch cannot load in a deleted folder, and none of the caller's should stay busy. A task says where it runs.
        prologue += "; import os; os.chdir('/')"
    if cores := affinity.allowed():
        # It would inherit the one core that OpenMP may have bound this thread to, and LLVM's would stay there.
        prologue += f"; from gpupool._os.affinity import keep_to; keep_to({cores})"
    return f"{prologue}; from {ENTRY}.{module} import main; main(*{arguments})"
