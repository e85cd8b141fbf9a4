"""The command for a new interpreter that runs gpupool's own code, and never the user's `__main__`."""

import os
import subprocess
import sys

# The package of the modules that a new interpreter starts in. Its name shows in that process's command line.
ENTRY = "gpupool._worker_main"


def flags() -> list[str]:
    return subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined,no-any-return]


def _path() -> list[str]:
    return [os.path.abspath(entry) for entry in sys.path if isinstance(entry, str)]


def program(module: str, arguments: tuple[object, ...]) -> str:
    """It calls `main` in one of the worker's launchers, under this process's import path."""
    # Collections take a tenth of the time of importing torch, and find nothing. The worker turns them on again.
    prologue = f"import gc, sys; gc.disable(); sys.path[:] = {_path()!a}"
    return f"{prologue}; from {ENTRY}.{module} import main; main(*{arguments})"
