"""Facts about code: whose it is, and which globals it uses."""

import dis
import functools
import os
import site
import sys
import sysconfig
import types
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpupool._errors import PACKAGE
from gpupool._os.finalizers import WeakTable

_STORES = {"STORE_GLOBAL", "DELETE_GLOBAL"}
_USES = _STORES | {"LOAD_GLOBAL", "LOAD_NAME"}


@functools.cache
def _install_prefixes() -> tuple[str, ...]:
    roots = {*site.getsitepackages(), sysconfig.get_path("stdlib"), PACKAGE}
    return tuple(os.path.normcase(os.path.join(root, "")) for root in roots)


@functools.cache
def is_installed(file: str) -> bool:
    """Whether the file is in the standard library, an installed package or gpupool."""
    folders = file.split(os.sep)
    return (
        os.path.normcase(file).startswith(_install_prefixes())
        or "site-packages" in folders
        or "dist-packages" in folders
    )


def is_library(module: types.ModuleType) -> bool:
    """Installed or built in, as opposed to the user's own."""
    attributes = object.__getattribute__(module, "__dict__")  # any other look would wake a lazy module
    file = attributes.get("__file__")
    name = str(attributes.get("__name__"))
    if name in ("__main__", "__mp_main__"):
        return False
    if isinstance(file, str):
        return is_installed(file) or not file.endswith(".py")
    parent = sys.modules.get(name.rpartition(".")[0])
    if isinstance(parent, types.ModuleType):
        return is_library(parent)
    return name in sys.builtin_module_names or getattr(attributes.get("__spec__"), "origin", None) == "frozen"


def is_users(module_name: object) -> bool:
    """Whether it names anything but a library: a script, a module of the user's, or nothing that is loaded."""
    module = sys.modules.get(str(module_name))
    return not (isinstance(module, types.ModuleType) and is_library(module))


def script_file() -> str | None:
    """The `__file__` of `__main__`. A notebook has none."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return file if isinstance(file, str) else None


def home_module(value: object) -> str | None:
    """The name of the module that a function or class was defined in. None for what cannot be called."""
    return getattr(value, "__module__", None) if callable(value) else None


def by_its_name(obj: Any) -> Any:
    """What `obj`'s module holds under `obj`'s qualified name, or None."""
    found: Any = sys.modules.get(getattr(obj, "__module__", None) or "")
    for name in getattr(obj, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found


class Names(NamedTuple):
    """The names in a function's bytecode, and in that of the functions and classes inside it."""

    # The globals that it reads or assigns, in order; and those that it assigns or deletes.
    globals: tuple[str, ...]
    assigned: frozenset[str]
    # Attributes too.
    everything: frozenset[str]
    # The modules that its own `import` statements name.
    imports: tuple[str, ...]


_names: WeakTable[types.CodeType, Names] = WeakTable()


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def names_in(code: types.CodeType) -> Names:
    names = _names.get(code)
    if names is None:
        instructions = [one for inner in _nested(code) for one in dis.get_instructions(inner)]
        names = Names(
            globals=tuple(dict.fromkeys(one.argval for one in instructions if one.opname in _USES)),
            assigned=frozenset(one.argval for one in instructions if one.opname in _STORES),
            everything=frozenset(name for inner in _nested(code) for name in inner.co_names),
            imports=tuple(dict.fromkeys(one.argval for one in instructions if one.opname == "IMPORT_NAME")),
        )
        _names.put(code, names)
    return names


def read_by(function: types.FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """Each global that `function` uses, and each attribute that it may use of a module of the user's.

    Each comes as the dict that holds it, and its name there.
    """
    names = names_in(function.__code__)
    namespace = function.__globals__
    # The values that it can reach. Any of them may be a module.
    reached = [sys.modules[name] for name in names.imports if name in sys.modules]
    for name in names.globals:
        if name in namespace:
            yield namespace, name
            reached.append(namespace[name])
    reached += closure_values(function)
    for value in reached:  # it grows meanwhile
        if type(value) is types.ModuleType and not is_library(value):
            attributes = vars(value)
            for name in sorted(names.everything & attributes.keys()):
                yield attributes, name
                if not any(attributes[name] is other for other in reached):
                    reached.append(attributes[name])


def closure_values(function: types.FunctionType) -> list[Any]:
    """What is in those of its closure's cells that are not empty."""
    values: list[Any] = []
    for cell in function.__closure__ or ():
        values += cell_contents(cell) or ()
    return values


def cell_contents(cell: types.CellType) -> tuple[Any] | None:
    """A tuple of the one value, or None for an empty cell."""
    try:
        return (cell.cell_contents,)
    except ValueError:
        return None


def functions_in(value: object) -> Iterator[types.FunctionType]:
    """The plain functions behind a function, a decorated one, or the methods of a class."""
    if isinstance(value, type):
        for member in list(vars(value).values()):
            if not isinstance(member, type):
                yield from functions_in(member)
    elif isinstance(value, property):
        yield from functions_in(value.fget)
    elif isinstance(value, staticmethod | classmethod):
        yield from functions_in(value.__func__)
    elif callable(value):
        if isinstance(value, types.FunctionType):
            yield value
        yield from functions_in(getattr(value, "__dict__", {}).get("__wrapped__"))
