"""Making a task's log: a new file in its `log_dir`, named after it."""

import itertools
import os
import re
import socket
import sys

from gpupool._errors import GPUPoolError
from gpupool._os.standard_streams import BINARY

# These rules are the strictest system's on every system, so that a folder of logs can be copied anywhere.
_FORBIDDEN = '<>:"/\\|?*'
_DEVICE = re.compile(r"(CON|PRN|AUX|NUL|CONIN\$|CONOUT\$|(COM|LPT)[0-9¹²³]) *(\.|$)", re.IGNORECASE)
# In bytes. A longer name keeps its start, and its end, which has a map's index.
_LONGEST = 120
_KEPT_AT_END = 30
_NEW_FILE = os.O_WRONLY | os.O_CREAT | os.O_EXCL | os.O_APPEND | BINARY


def stem_for(name: str) -> str:
    """As much of `name` as can be the name of a visible file."""
    encoding = sys.getfilesystemencoding()
    name = re.sub(r"<(lambda|locals)>", r"\1", name).encode(encoding, "replace").decode(encoding)
    stem = "".join("_" if one in _FORBIDDEN or not one.isprintable() else one for one in name).strip(" .")
    if not stem or _DEVICE.match(stem):
        stem = f"_{stem}"
    data = stem.encode()
    if len(data) > _LONGEST:
        data = data[: _LONGEST - _KEPT_AT_END - 1] + b"~" + data[-_KEPT_AT_END:]
    return data.decode(errors="ignore")


class LogFiles:
    """Makes `name.log`, or if that is there `name.2.log`, and so on. Any number of processes may do so at once."""

    def __init__(self, folder_mark: str | None) -> None:
        """With a `folder_mark`, a folder is the caller's only if it has a file of that name."""
        self._folder_mark = folder_mark
        # The last log's path, without its ending, and its number. Many tasks of one name need not each count from 1.
        self._last = "", 0

    def create(self, folder: str, name: str) -> tuple[str, int]:
        """Returns its path, and a descriptor."""
        if self._folder_mark is not None and not os.path.exists(os.path.join(folder, self._folder_mark)):
            raise GPUPoolError(
                f"{name} cannot be logged on {socket.gethostname()}, which does not see the caller's log_dir, "
                f"{folder}. Choose a folder that every node shares under one path, or leave out log_dir."
            )
        try:
            os.makedirs(folder, exist_ok=True)
            return self._create(os.path.join(folder, stem_for(name)))
        except OSError as error:
            raise GPUPoolError(f"{name} did not run, since its log cannot be made in {folder}: {error}") from None

    def _create(self, base: str) -> tuple[str, int]:
        last_base, last_number = self._last
        goes_on = base == last_base and os.path.exists(_path(base, last_number))
        for number in itertools.count(last_number + 1 if goes_on else 1):
            path = _path(base, number)
            try:
                fd = os.open(path, _NEW_FILE, 0o666)
            except OSError:
                if not os.path.lexists(path):
                    raise
            else:
                break
        self._last = base, number
        return path, fd


def _path(base: str, number: int) -> str:
    return f"{base}.log" if number == 1 else f"{base}.{number}.log"
