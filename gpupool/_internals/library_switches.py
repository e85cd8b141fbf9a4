"""How to read and write the settings of libraries other than torch. Each function is given the imported module.

They have run on NumPy 2.4, scikit-learn 1.9, pandas 3.1, Pillow 13 and JAX 0.10.
"""

import functools
import operator
import sys
import warnings
from collections.abc import Callable, Iterator
from typing import Any

from gpupool._internals.switches import Library, Switch, entry, probe

_NUMPY_ERRORS = {"divide": "warn", "over": "warn", "under": "ignore", "invalid": "warn"}
# The other print options default to None.
_NUMPY_PRINTING = {
    "edgeitems": 3,
    "threshold": 1000,
    "floatmode": "maxprec",
    "precision": 8,
    "suppress": False,
    "linewidth": 75,
    "nanstr": "nan",
    "infstr": "inf",
    "sign": "-",
    "legacy": False,
}
_PANDAS_GROUPS = "compute", "display", "future", "io", "mode"
_JAX_OPTIONS = {
    "enable_x64": False,
    "default_matmul_precision": None,
    "numpy_dtype_promotion": "standard",
    "numpy_rank_promotion": "allow",
    "default_prng_impl": "threefry2x32",
    "enable_custom_prng": False,
    "random_seed_offset": 0,
    "disable_jit": False,
    "debug_nans": False,
    "debug_infs": False,
}


def _keywords(
    prefix: str, defaults: dict[str, Any], read: Callable[[], dict[str, Any]], write: Callable[..., object]
) -> Iterator[Switch]:
    """Settings of the calling thread that one function returns as a dict, and another takes as keywords."""

    def read_one(key: str) -> Any:
        return read()[key]

    def write_one(key: str, value: Any) -> None:
        write(**{key: value})

    for key, default in defaults.items():
        access = functools.partial(read_one, key), functools.partial(write_one, key)
        yield Switch(f"{prefix}.{key}", default, *access, is_per_thread=True)


def of_numpy(numpy: Any) -> Library:
    def set_print_options(**options: Any) -> None:
        """Left to itself, every call resets these two."""
        kept = {key: value for key, value in numpy.get_printoptions().items() if key in ("formatter", "override_repr")}
        numpy.set_printoptions(**kept | options)

    printing = {key: _NUMPY_PRINTING.get(key) for key in numpy.get_printoptions()}
    switches = [
        Switch("numpy.errors.call", None, numpy.geterrcall, numpy.seterrcall, is_per_thread=True),
        *_keywords("numpy.errors", _NUMPY_ERRORS, numpy.geterr, numpy.seterr),
        *_keywords("numpy.print", printing, numpy.get_printoptions, set_print_options),
    ]
    if "numpy._core.printoptions" in sys.modules:  # from NumPy 2.1
        # Context variables, whose values are replaced and never changed.
        readers = [numpy._core.umath._extobj_contextvar.get, sys.modules["numpy._core.printoptions"].format_options.get]
    else:
        readers = [numpy.geterr, numpy.geterrcall, numpy.get_printoptions]
    return Library([switch._replace(decides_results=False) for switch in switches], list(map(probe, readers)))


def of_sklearn(sklearn: Any) -> Library:
    read = sklearn._config._get_threadlocal_config
    switches = _keywords("sklearn", sklearn._config._global_config, read, sklearn.set_config)
    for_display = "sklearn.display", "sklearn.print_changed_only"
    marked = [switch._replace(decides_results=switch.name not in for_display) for switch in switches]
    return Library(marked, live_dicts=[probe(getattr, sklearn._config._threadlocal, "global_config", None)])


def of_pandas(pandas: Any) -> Library:
    config = sys.modules["pandas._config.config"]
    groups = {name: group for name, group in config._global_config.items() if name in _PANDAS_GROUPS}

    def write(key: str, value: Any) -> None:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # whoever set a deprecated option has been told
            pandas.set_option(key, value)

    # Comparing all the options would cost each task a microsecond, so pandas calls back when one has been set.
    last_change: dict[str, object] = {}

    def note_change(own_callback: Callable[[str], object] | None, key: str) -> None:
        last_change["token"] = object()
        if own_callback:
            own_callback(key)

    switches = []
    for key, option in list(config._registered_options.items()):
        *path, last = key.split(".")
        if path and path[0] in groups:
            holder = functools.reduce(operator.getitem, path, groups)
            switch = entry(f"pandas.{key}", option.defval, holder, last, decides_results=path[0] != "display")
            switches.append(switch._replace(write=functools.partial(write, key)))
            config._registered_options[key] = option._replace(cb=functools.partial(note_change, option.cb))
    return Library(switches, [probe(last_change.get, "token")])


def of_globals(module: Any, **defaults: Any) -> Library:
    """Settings that users assign to a module."""
    holder = vars(module)
    defaults = {key: default for key, default in defaults.items() if key in holder}
    switches = [entry(f"{module.__name__}.{key}", default, holder, key) for key, default in defaults.items()]
    return Library(switches, [probe(holder.get, key) for key in defaults])


def of_jax(jax: Any) -> Library:
    defaults = {**_JAX_OPTIONS, "threefry_partitionable": jax.__version_info__ >= (0, 5)}
    switches = []
    probes = []
    for key, default in defaults.items():
        state = jax.config._value_holders.get(f"jax_{key}")
        if state is not None:
            switches.append(Switch(f"jax.{key}", default, state.get_global, state._set, variable=f"JAX_{key.upper()}"))
            switches.append(_jax_override(f"jax.{key}.in_thread", state))
            probes.append(probe(getattr, state, "value"))
    return Library(switches, probes)


def _jax_override(name: str, state: Any) -> Switch:
    """What an option's context manager has put over its global value: a tuple of that one value, or an empty one."""
    unset = sys.modules["jax._src.config"].config_ext.unset

    def read() -> tuple[Any, ...]:
        value = state.get_local()
        return () if value is unset else (value,)

    def write(override: tuple[Any, ...]) -> None:
        state.set_local(override[0] if override else unset)
        if state._update_thread_local_hook:
            state._update_thread_local_hook(override[0] if override else None)

    return Switch(name, (), read, write, is_per_thread=True)
