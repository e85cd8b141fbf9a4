"""What the checks found, as text and as JSON."""

import dataclasses
import json

from gpupool._doctor import fixes
from gpupool._os import machine
from gpupool._table import Table


@dataclasses.dataclass
class Problem:
    """Something that is wrong, and what the user can do about it."""

    what: str
    fix: str


@dataclasses.dataclass
class DeviceReport:
    """What a worker on one device found. Sizes are in bytes, and what could not be measured is None."""

    device: str
    works: bool = False
    name: str | None = None
    free_memory: int | None = None
    total_memory: int | None = None
    # Bytes a second that go to the device and come back, each counted once.
    copy_rate: float | None = None


@dataclasses.dataclass
class Report:
    """All that the checks found. The names of its fields, and of theirs, are the keys that `--json` prints."""

    versions: dict[str, str | None] = dataclasses.field(default_factory=dict)
    machine: dict[str, int] = dataclasses.field(default_factory=dict)
    devices: list[DeviceReport] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    problems: list[Problem] = dataclasses.field(default_factory=list)
    # With several GPUs that work: whether each check of them all has passed.
    together: dict[str, bool] = dataclasses.field(default_factory=dict)

    def add(self, what: str, fix: str) -> None:
        self.problems.append(Problem(what, fix))

    def add_error(self, what: str, cause: str, usual_fix: str) -> None:
        self.add(f"{what}: {cause.strip()}", fixes.for_error(cause, usual_fix))

    def as_json(self) -> str:
        return json.dumps({"ok": not self.problems, **dataclasses.asdict(self)}, indent=2)

    def as_text(self) -> str:
        memory = free_of(self.machine["free_memory"], self.machine["total_memory"])
        heading = ", ".join(f"{name} {version}" for name, version in self.versions.items() if version)
        heading += f"\ncores: {self.machine['cores']}; free memory: {memory}\n"
        rows = [
            (
                device.device,
                device.name or "",
                free_of(device.free_memory, device.total_memory),
                "works" if device.works else "FAILED",
                f"{device.copy_rate / 1e9:.1f} GB/s" if device.copy_rate else "",
            )
            for device in self.devices
        ]
        table = Table(heading, ("device", "name", "free memory", "worker", "copy rate"), rows)
        findings = [f"Problem: {problem.what}\n    Fix: {problem.fix}" for problem in self.problems]
        summary = table.as_text() if rows else heading.rstrip()
        return "\n\n".join([summary, *self.notes, *(findings or ["All is well."])])


def free_of(free: int | None, total: int | None) -> str:
    return "" if free is None or total is None else f"{machine.size_in_words(free)} of {machine.size_in_words(total)}"
