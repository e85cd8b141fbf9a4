"""Running a line in this system's shell: `cmd` on Windows, and elsewhere `bash`, or `sh` where there is none."""

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Iterable, Iterator
from typing import BinaryIO

from gpupool._os import processes

_CONTINUED = "so it would go on in the next line. Write each command on one line"
_ONLY_ITS_SHELL = (
    "changes only its own shell, and no other line's. Do it before gpupool run, or join it to each command with &&"
)

# By a pattern in a line: why that line would not do what it seems to.
_FAULTS = {
    "\0": "has a NUL character. Save the file as UTF-8 text",
    r"^(cd|export|(conda|mamba|micromamba) activate|module load)\s[^;&|]*$": _ONLY_ITS_SHELL,
}
if sys.platform == "win32":
    _FAULTS[r"(?<!\^)(\^\^)*\^$"] = f"ends with ^, {_CONTINUED}"
    _FAULTS[r"(?i)^set \"?\w+=[^&|]*$"] = _ONLY_ITS_SHELL
else:
    _FAULTS[r"(?<!\\)(\\\\)*\\$"] = f"ends with \\, {_CONTINUED}"
    _FAULTS[r"(?<![\\&])&\s*(#[^'\"]*)?$"] = "ends with &, so it would count as done as it starts. Remove the &"
    _FAULTS[r"^(source|\.)\s+\S*activate\b[^;&|]*$"] = _ONLY_ITS_SHELL
    _FAULTS[r"""^\w+=("[^"]*"|'[^']*'|[^\s;&|"'])*(\s+#.*)?$"""] = _ONLY_ITS_SHELL

# Any word but those that open or close one of the shell's blocks.
_ORDINARY_WORD = re.compile(r"\b(?!(if|fi|for|while|until|select|do|done|case|esac|function)\b)\w+")

# A command's helpers, such as `tee` in `> >(tee out)`, end a moment after it.
_SECONDS_FOR_HELPERS = 0.5
_SECONDS_BETWEEN_LOOKS = 0.01


def faults(lines: Iterable[str]) -> Iterator[str | None]:
    """For each line, words that follow "line 7", or None if a shell of its own can run it and say how it ended."""
    # To ask the shell takes a process, and most lines of a long file differ only in their words.
    whole_forms = set()
    for line in lines:
        form = _ORDINARY_WORD.sub("word", line)
        fault = next((fault for pattern, fault in _FAULTS.items() if re.search(pattern, line)), None)
        if fault is None and form not in whole_forms:
            if complaint := _syntax_error(line):
                fault = f"is not a whole command, as each line must be. The shell says: {complaint}"
            else:
                whole_forms.add(form)
        yield fault


def _bash() -> str | None:
    """People write for bash. To Debian's `sh`, `train &> out` starts a background job, and is a success at once."""
    return None if sys.platform == "win32" else shutil.which("bash")


def _syntax_error(line: str) -> str:
    """What the shell says when it reads the line without running it. `cmd` cannot do that."""
    if sys.platform == "win32":
        return ""
    # The user's environment may turn `extglob` on. It is left out here, so that no warning is about a missing locale.
    reader = [bash, "-O", "extglob"] if (bash := _bash()) else ["/bin/sh"]
    check = subprocess.run([*reader, "-n"], input=line.encode(), env={}, capture_output=True, check=False)
    first = check.stderr.decode(errors="replace").partition("\n")[0]  # an unfinished here-document is only a warning
    return re.sub(r"^.*?\d+: ", "", first)  # without the shell's name and its own count of lines


def start(line: str, environment: dict[str, str], output: BinaryIO) -> "subprocess.Popen[bytes]":
    """Its standard input is empty."""
    return subprocess.Popen(
        line, shell=True, executable=_bash(), env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output
    )


def left_running(began: processes.Moment) -> list[str]:
    """The command lines of this process's family that have started since then, and go on. Windows cannot tell."""
    deadline = time.monotonic() + _SECONDS_FOR_HELPERS
    left = []
    while sys.platform != "win32" and processes.system.may_have_descendants():
        started = filter(began.is_before, processes.family(os.getpid()))
        left = [process.pid for process in started if not process.is_zombie]
        if not left or time.monotonic() > deadline:
            break
        time.sleep(_SECONDS_BETWEEN_LOOKS)
    return [command for pid in left if (command := processes.system.command(pid).strip())]


def wait_for_children() -> None:
    """Until this process has none. A forked worker adopts its orphans, so there that is all its descendants."""
    if sys.platform != "win32":
        with contextlib.suppress(ChildProcessError):
            while True:
                os.wait()
