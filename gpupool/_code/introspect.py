"""Facts about code: whose it is, and which globals it uses."""

import dis
import functools
import os
import site
import sys
import sysconfig
import types
import weakref
from collections.abc import Iterator
from typing import Any, NamedTuple

from gpupool._errors import PACKAGE

_STORES = {"STORE_GLOBAL", "DELETE_GLOBAL"}
_USES = _STORES | {"LOAD_GLOBAL", "LOAD_NAME"}


@functools.cache
def is_installed(file: str) -> bool:
    roots = {*site.getsitepackages(), sysconfig.get_path("stdlib"), PACKAGE}
    folders = file.split(os.sep)
    return (
        os.path.normcase(file).startswith(tuple(os.path.normcase(os.path.join(root, "")) for root in roots))
        or "site-packages" in folders
        or "dist-packages" in folders
    )


def is_library(module: types.ModuleType) -> bool:
    """Installed or built in, as opposed to the user's own."""
    attributes = object.__getattribute__(module, "__dict__")  # any other look would wake a lazy module
    file, name = attributes.get("__file__"), str(attributes.get("__name__"))
    if name in ("__main__", "__mp_main__"):
        return False
    if isinstance(file, str):
        return is_installed(file) or not file.endswith(".py")
    if isinstance(parent := sys.modules.get(name.rpartition(".")[0]), types.ModuleType):
        return is_library(parent)
    return name in sys.builtin_module_names or getattr(attributes.get("__spec__"), "origin", None) == "frozen"


def is_users(module_name: object) -> bool:
    module = sys.modules.get(str(module_name))
    return not (isinstance(module, types.ModuleType) and is_library(module))


def by_its_name(obj: Any) -> Any:
    """What `obj`'s module holds under `obj`'s qualified name, or None."""
    found: Any = sys.modules.get(getattr(obj, "__module__", None) or "")
    for name in getattr(obj, "__qualname__", "").split("."):
        found = getattr(found, name, None)
    return found


class Names(NamedTuple):
    globals: tuple[str, ...]
    assigned: frozenset[str]
    # Attributes too.
    everything: frozenset[str]
    imports: tuple[str, ...]


_names: "weakref.WeakKeyDictionary[types.CodeType, Names]" = weakref.WeakKeyDictionary()


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def names_in(code: types.CodeType) -> Names:
    if (names := _names.get(code)) is None:
        steps = [step for inner in _nested(code) for step in dis.get_instructions(inner)]
        names = _names[code] = Names(
            tuple(dict.fromkeys(step.argval for step in steps if step.opname in _USES)),
            frozenset(step.argval for step in steps if step.opname in _STORES),
            frozenset(name for inner in _nested(code) for name in inner.co_names),
            tuple(dict.fromkeys(step.argval for step in steps if step.opname == "IMPORT_NAME")),
        )
    return names


def read_by(function: types.FunctionType) -> Iterator[tuple[dict[str, Any], str]]:
    """Each global that `function` uses, and each attribute of a module of the user's that it may."""
    names, namespace = names_in(function.__code__), function.__globals__
    modules = [sys.modules[name] for name in names.imports if name in sys.modules]
    for name in names.globals:
        if name in namespace:
            yield namespace, name
            modules.append(namespace[name])
    modules += [contents[0] for cell in function.__closure__ or () if (contents := cell_contents(cell))]
    for module in modules:
        if type(module) is types.ModuleType and not is_library(module):
            for name in sorted(names.everything & vars(module).keys()):
                yield vars(module), name
                if not any(vars(module)[name] is other for other in modules):
                    modules.append(vars(module)[name])


def cell_contents(cell: types.CellType) -> tuple[Any] | None:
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
