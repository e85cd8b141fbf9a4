"""What a task has passed to `report`, kept for its future."""

import pickle
from typing import Any

from gpupool._errors import TransferError, summarise_with_origin
from gpupool._os.interruptible import Sleepers
from gpupool._serialize.sealed import Sealed


class ReportLog:
    """The supervisor adds reports as they were pickled, and each reader unpickles its own copies."""

    def __init__(self) -> None:
        self.pickles: list[bytes] = []
        # A pickle names the call's classes by their tokens alone, so they have to live.
        self.classes: tuple[type, ...] = ()
        self.readers = Sleepers()

    def add(self, data: bytes, classes: tuple[type, ...]) -> None:
        self.classes = classes
        self.pickles.append(data)
        self.readers.wake()

    def load(self, index: int) -> dict[str, Any]:
        try:
            values: dict[str, Any] = Sealed(*pickle.loads(self.pickles[index])).open()
        except Exception as error:
            raise TransferError(f"cannot unpickle a report in the caller: {summarise_with_origin(error)}") from error
        return values


class KeepsReports:
    """The base of a receiver that wants its task's reports."""

    @property
    def report_log(self) -> ReportLog:
        """Made by the first thread to ask, since most tasks report nothing."""
        log: ReportLog = vars(self).get("_report_log") or vars(self).setdefault("_report_log", ReportLog())
        return log
