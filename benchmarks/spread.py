"""A figure that was measured several times, and how figures are written."""

import statistics
from collections.abc import Iterable
from dataclasses import dataclass


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


@dataclass(frozen=True)
class Spread:
    """Written as "median (low to high)", or as a bare figure if there was only one run."""

    median: float
    low: float
    high: float
    runs: int

    @classmethod
    def of(cls, samples: Iterable[float]) -> "Spread":
        values = list(samples)
        return cls(statistics.median(values), min(values), max(values), len(values))

    def text(self, unit: str = "") -> str:
        """With the unit "%", the figures are taken for shares of one."""
        scale = 100 if unit == "%" else 1
        median, low, high = (figure(scale * value) for value in (self.median, self.low, self.high))
        return f"{median}{unit} ({low} to {high})" if self.runs > 1 else f"{median}{unit}"

    def __str__(self) -> str:
        return self.text()
