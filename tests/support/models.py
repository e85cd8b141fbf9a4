"""A stand-in for a model that is slow to load."""

import os
from pathlib import Path


class Model:
    """Writes in a journal when it is loaded and when it is freed."""

    def __init__(self, journal, name):
        self.journal, self.name = journal, name
        # Many real models hold a cycle, so dropping the last reference does not free them.
        self.itself = self
        self._note("load")

    def _note(self, event):
        with open(self.journal, "a") as file:
            file.write(f"{os.getpid()} {event} {self.name}\n")

    def __del__(self):
        self._note("free")


def events(journal, pid=None):
    """What happened, such as "load small", in one process or in all."""
    lines = (line.split(" ", 1) for line in Path(journal).read_text().splitlines())
    return [event for writer, event in lines if pid in (None, int(writer))]
