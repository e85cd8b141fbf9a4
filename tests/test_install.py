"""The package as a user gets it, away from the checkout. Its dependencies are the ones already installed."""

import os
import subprocess
import sys

import pytest

from tests.support.scripts import ROOT, run_script

pytestmark = pytest.mark.slow

SCRIPT = """
    import torch
    import gpupool

    with gpupool.GPUPoolExecutor(2) as ex:
        print([int(total) for total in ex.map(lambda row: row.sum(), torch.ones(2, 100_000))])
        print(gpupool.__file__, ex.submit(lambda: gpupool.__file__).result(), sep="\\n")
"""


def pip(command, *arguments):
    subprocess.run([sys.executable, "-m", "pip", command, "--no-deps", *arguments], check=True)


def wheel(folder):
    pip("wheel", "--wheel-dir", folder, ROOT)
    (path,) = folder.glob("*.whl")
    return path


def git_url(folder):
    """This installs the last commit."""
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [wheel, git_url])
def test_it_installs_and_runs_a_pool(source, tmp_path):
    target = tmp_path / "installed"
    pip("install", "--target", target, source(tmp_path))
    assert {path.name for path in target.iterdir() if path.suffix != ".dist-info"} == {
        "bin",
        "gpupool",
        "hydra_plugins",
    }
    # Other packages share that namespace, which an `__init__.py` would close to them.
    assert [path.name for path in (target / "hydra_plugins").iterdir()] == ["gpupool_launcher"]
    assert (target / "gpupool/py.typed").exists()
    totals, *files = run_script(tmp_path, SCRIPT, PYTHONPATH=str(target)).stdout.splitlines()
    assert totals == "[100000, 100000]"
    assert files == [str(target / "gpupool/__init__.py")] * 2
    environment = {**os.environ, "PYTHONPATH": str(target)}
    subprocess.run([target / "bin/gpupool", "run", "-"], input=b"echo hi", cwd=tmp_path, env=environment, check=True)
    assert (tmp_path / "gpupool-logs/stdin/line-1.log").read_text() == "$ echo hi\nhi\n"
