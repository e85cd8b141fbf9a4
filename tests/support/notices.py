"""gpupool's own warnings."""

import warnings

import pytest


@pytest.fixture
def notices():
    """Lists the warnings so far that hold all the words given. Python hides no repeat of one."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")

        def mentioning(*words):
            texts = [str(warning.message) for warning in caught if issubclass(warning.category, RuntimeWarning)]
            return [text for text in texts if all(word in text for word in words)]

        yield mentioning
