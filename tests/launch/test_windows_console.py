"""Starting from a virtual environment, and Ctrl-C as a console sends it."""

import venv
from pathlib import Path

import pytest

from tests.support.checks import assert_passes, checks_in
from tests.support.skips import windows_only

pytestmark = [windows_only, pytest.mark.also_windows, pytest.mark.smoke]

SCRIPT = Path(__file__).parent / "programs" / "console.py"


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    folder = tmp_path_factory.mktemp("a virtual environment")
    venv.create(folder, system_site_packages=True)
    return folder / "Scripts" / "python.exe"


@pytest.mark.parametrize("name", checks_in(SCRIPT))
def test_a_script_in_a_console(python, name):
    assert_passes(SCRIPT, name, python)
