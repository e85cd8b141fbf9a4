"""Types of command-line values."""

import argparse
from pathlib import Path


def positive(text: str) -> float:
    if not 0 < float(text) < float("inf"):
        raise argparse.ArgumentTypeError("must be more than zero")
    return float(text)


def count(text: str) -> int:
    positive(text)
    return int(text)


def output_file(text: str) -> Path:
    path = Path(text)
    if path.is_dir() or not path.parent.is_dir():
        raise argparse.ArgumentTypeError(f"needs a file's name in a folder that exists, not {text}")
    return path
