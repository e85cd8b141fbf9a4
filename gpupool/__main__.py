"""The command line. `gpupool` checks this machine, and `gpupool run` runs a file of shell commands."""

import sys

from gpupool import _doctor
from gpupool._commands import main as commands


def main() -> int:
    arguments = sys.argv[1:]
    return commands.main(arguments[1:]) if arguments[:1] == ["run"] else _doctor.main(arguments)


if __name__ == "__main__":
    sys.exit(main())
