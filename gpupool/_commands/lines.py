"""Reading a file of shell commands."""

from typing import NamedTuple

from gpupool._os import shell

STANDARD_INPUT = "-"


class Line(NamedTuple):
    """A command, and where it stands in its file, counting from 1."""

    number: int
    command: str


def read_lines(path: str) -> list[Line]:
    """The commands in a file, without its blank lines and comments. Raises `ValueError` if it cannot be run."""
    is_piped = path == STANDARD_INPUT
    name = "standard input" if is_piped else path
    try:
        with open(0 if is_piped else path, encoding="utf-8-sig", closefd=not is_piped) as file:
            stripped = [Line(number, text.strip()) for number, text in enumerate(file, start=1)]
    except OSError as error:
        raise ValueError(f"cannot read {name}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise ValueError(f"{name} is not UTF-8 text. Save it as UTF-8") from None
    lines = [line for line in stripped if line.command and not line.command.startswith("#")]
    for line, fault in zip(lines, shell.faults(line.command for line in lines), strict=True):
        if fault:
            raise ValueError(f"line {line.number} of {name} {fault}")
    return lines
