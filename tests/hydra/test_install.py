"""Hydra finds the launcher in an environment that gpupool was installed in, away from the checkout."""

import os
import subprocess
import sys
import venv

import pytest

from tests.support.forms import WINDOWS
from tests.support.scripts import ROOT, write_script

pytest.importorskip("hydra")
pytestmark = pytest.mark.slow

SCRIPT = """
    import importlib.metadata
    import hydra

    @hydra.main(version_base="1.3")
    def main(cfg):
        import gpupool
        print("result", gpupool.current_worker().rank, gpupool.__file__)

    main()
    (entry,) = importlib.metadata.entry_points(group="hydra.plugins", name="gpupool")
    print("entry", entry.load().__name__)
"""


@pytest.mark.parametrize("is_editable", [False, True])
def test_the_launcher_is_found_after_an_install(is_editable, tmp_path):
    home = tmp_path / "environment"
    venv.create(home)
    python = home / ("Scripts" if WINDOWS else "bin") / "python"
    source = ["--editable", ROOT] if is_editable else [ROOT]
    subprocess.run([sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", *source], check=True)
    # The dependencies are this environment's, which come after the new one's own, and without their editable installs.
    libraries = [folder for folder in sys.path if folder.endswith(("site-packages", "dist-packages"))]
    (own,) = home.rglob("site-packages")
    (own / "libraries.pth").write_text("\n".join(libraries))
    done = subprocess.run(
        [python, write_script(tmp_path, SCRIPT), "-m", "hydra/launcher=gpupool"],
        cwd=tmp_path,
        env={**os.environ, "PYTHONPATH": ""},
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert f"result 0 {ROOT if is_editable else home}" in done.stdout
    assert "entry GPUPoolLauncher" in done.stdout
    assert "plugin" not in done.stderr
