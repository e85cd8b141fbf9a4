"""Running `gpupool run` in this process, which spares each test the import of torch."""

from pathlib import Path

import pytest

from gpupool._commands.main import main


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def run(capsys):
    """Writes `jobs.txt` from lines or bytes, runs it, checks the exit status, and returns what was printed."""

    def run(content, *options, status=0):
        if content is not None:
            Path("jobs.txt").write_bytes(content if isinstance(content, bytes) else "\n".join(content).encode())
        try:
            ended = main(["jobs.txt", "--logs", "logs", "--devices", "cpu", *options])
        except SystemExit as exit:
            ended = exit.code
        printed = "".join(capsys.readouterr())
        assert ended == status, printed
        return printed

    return run
