"""Running a line in this system's shell: `cmd` on Windows, and elsewhere `bash`, or `sh` where there is none."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
from typing import BinaryIO

_CONTINUED = "so it would go on in the next line. Write each command on one line"

# By a pattern in a line: why that line would not do what it seems to.
_FAULTS = {"\0": "has a NUL character. Save the file as UTF-8 text"}
if sys.platform == "win32":
    _FAULTS[r"(?<!\^)(\^\^)*\^$"] = f"ends with ^, {_CONTINUED}"
else:
    _FAULTS[r"(?<!\\)(\\\\)*\\$"] = f"ends with \\, {_CONTINUED}"
    _FAULTS[r"(?<![\\&])&\s*(#[^'\"]*)?$"] = "ends with &, so it would count as done as it starts. Remove the &"


def why_not_a_command(line: str) -> str | None:
    """Words that follow "line 7", or None if a shell of its own can run the line and say how it ended."""
    return next((fault for pattern, fault in _FAULTS.items() if re.search(pattern, line)), None)


def start(line: str, environment: dict[str, str], output: BinaryIO) -> "subprocess.Popen[bytes]":
    """Its standard input is empty."""
    # People write for bash. To Debian's `sh`, `train &> out` starts a background job, and is a success at once.
    bash = None if sys.platform == "win32" else shutil.which("bash")
    return subprocess.Popen(
        line, shell=True, executable=bash, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
    )


def wait_for_children() -> None:
    """Until this process has none. A forked worker adopts its orphans, so there that is all its descendants."""
    if sys.platform != "win32":
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
