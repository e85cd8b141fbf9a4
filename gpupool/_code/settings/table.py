"""The table of libraries whose settings travel. To add one, describe it in `_internals/library_switches.py`."""

import functools
from collections.abc import Callable
from typing import Any

from gpupool._internals import library_switches, torch_switches
from gpupool._internals.switches import Library


def _globals(**defaults: Any) -> Callable[[Any], Library]:
    return functools.partial(library_switches.of_globals, **defaults)


# By module. An entry is called with that module, once this process has imported it.
LIBRARIES: dict[str, Callable[[Any], Library]] = {
    "torch": torch_switches.of_torch,
    "torch.backends.opt_einsum": torch_switches.of_opt_einsum,
    "numpy": library_switches.of_numpy,
    "sklearn": library_switches.of_sklearn,
    "pandas": library_switches.of_pandas,
    "jax": library_switches.of_jax,
    "PIL.Image": _globals(MAX_IMAGE_PIXELS=2**30 // 12),
    "PIL.ImageFile": _globals(LOAD_TRUNCATED_IMAGES=False, MAXBLOCK=2**16),
    "PIL.PngImagePlugin": _globals(MAX_TEXT_CHUNK=2**20, MAX_TEXT_MEMORY=2**26),
    "PIL.GifImagePlugin": _globals(LOADING_STRATEGY=0),
}
