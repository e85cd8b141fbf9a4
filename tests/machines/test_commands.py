"""`gpupool run` on a simulated machine."""

import json
from pathlib import Path

import pytest

from gpupool._commands.main import main
from tests.commands.programs import command
from tests.machines.simulated import CUDA


@pytest.fixture
def run(machine, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(lines, options):
        Path("jobs.txt").write_text("\n".join(lines))
        return main(["jobs.txt", *options.split()])

    return run


def test_each_command_sees_as_many_gpus_as_it_asks_for_and_no_two_share_one(run, capsys):
    assert run([f"{command('meet', 'both', 2)} && {command('look', name)}" for name in "ab"], "--gpus 3") == 0
    assert {json.loads(Path(name).read_text())["environment"][CUDA] for name in "ab"} == {"0,1,2", "3,4,5"}
    assert "on cuda:0,1,2, cuda:3,4,5, 2 at a time" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ("--gpus 0", "--gpus must be greater than 0"),
        ("--gpus 9", "needs 9 GPUs, and 8 can be seen"),
        ("--gpus 2 --devices 0,1,2", "does not divide the 3"),
    ],
)
def test_gpus_that_cannot_be_given_are_refused(run, capsys, options, words):
    with pytest.raises(SystemExit, match="2"):
        run([command("look", "ran")], options)
    assert words in capsys.readouterr().err and not Path("ran").exists()
