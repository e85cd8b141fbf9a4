"""Marks for the tests that one of the forms cannot run."""

import pytest

from tests.support.forms import FORKED, WINDOWS


def not_on_windows(reason):
    return pytest.mark.skipif(WINDOWS, reason=reason)


windows_only = pytest.mark.skipif(not WINDOWS, reason="about Windows alone")
needs_fork = not_on_windows("Windows has no fork")
needs_fork_server = pytest.mark.skipif(not FORKED, reason="only Linux's own form has a fork server")
