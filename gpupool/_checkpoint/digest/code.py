"""What a function reaches: its state, its globals, and the user's modules that it imports."""

import ast
import contextlib
import dis
import importlib.machinery
import importlib.util
import pathlib
import sys
import types
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from gpupool._code.introspect import is_installed, is_library

_USES_OF_GLOBALS = {"LOAD_GLOBAL", "LOAD_NAME", "STORE_GLOBAL", "DELETE_GLOBAL"}


class Named(NamedTuple):
    """Hashes as a library's function of that name would."""

    module: str
    qualname: str


def _nested(code: types.CodeType) -> Iterator[types.CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _nested(constant)


def _instructions(code: types.CodeType) -> list[dis.Instruction]:
    return [one for inner in _nested(code) for one in dis.get_instructions(inner) if one.opname != "EXTENDED_ARG"]


def closure_of(function: types.FunctionType) -> list[tuple[Any] | None]:
    """For each cell, a tuple of its one value, or None if it is empty."""
    contents: list[tuple[Any] | None] = []
    for cell in function.__closure__ or ():
        try:
            contents.append((cell.cell_contents,))
        except ValueError:
            contents.append(None)
    return contents


def values_read(function: types.FunctionType, follows_imports: bool) -> list[tuple[str, Any]]:
    """By name, each global that `function` uses, and each attribute that it may use of a module of the user's.

    With `follows_imports`, those modules include the loaded ones that its own `import` statements name.
    """
    instructions = _instructions(function.__code__)
    used = dict.fromkeys(one.argval for one in instructions if one.opname in _USES_OF_GLOBALS)
    imported = dict.fromkeys(one.argval for one in instructions if one.opname == "IMPORT_NAME" and follows_imports)
    mentioned = {name for inner in _nested(function.__code__) for name in inner.co_names}
    read = [(name, function.__globals__[name]) for name in used if name in function.__globals__]
    reached: list[Any] = [sys.modules[name] for name in imported if name in sys.modules]
    reached += [value for _, value in read]
    reached += [contents[0] for contents in closure_of(function) if contents]
    for value in reached:  # it grows meanwhile
        if type(value) is types.ModuleType and not is_library(value):
            attributes = vars(value)
            for name in sorted(mentioned & attributes.keys()):
                read.append((name, attributes[name]))
                if not any(attributes[name] is other for other in reached):
                    reached.append(attributes[name])
    return read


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


def imported_sources(function: types.FunctionType) -> list[tuple[str, str]]:
    """The name and syntax tree of each module of the user's that `function` imports, and of those that these import.

    They are read from their files, since the caller may never import them.
    """
    instructions = _instructions(function.__code__)
    package = function.__globals__.get("__package__")
    names: list[str] = []
    for level, members, one in zip(instructions, instructions[1:], instructions[2:], strict=False):
        if one.opname == "IMPORT_NAME":
            names += _names_imported(one.argval, level.argval, members.argval or (), package)
    trees: dict[str, str] = {}
    for name in names:  # it grows meanwhile
        spec = None if name in trees else _users_source(name)
        if spec is None:
            continue
        with contextlib.suppress(OSError, SyntaxError, ValueError):  # the task will report it
            tree = ast.parse(pathlib.Path(str(spec.origin)).read_bytes())
            trees[name] = ast.dump(tree)
            for node in ast.walk(tree):
                if isinstance(node, ast.Import):
                    names += [one for alias in node.names for one in _names_imported(alias.name, 0, (), None)]
                elif isinstance(node, ast.ImportFrom):
                    members_named = [alias.name for alias in node.names]
                    names += _names_imported(node.module or "", node.level, members_named, spec.parent)
    return sorted(trees.items())


def _names_imported(name: str, level: int, members: Iterable[str], package: str | None) -> list[str]:
    """Every module that one `import` statement may run: the packages on the way, and each member."""
    try:
        parts = importlib.util.resolve_name("." * level + name, package).split(".")
    except ImportError:
        return []
    on_the_way = [".".join(parts[: count + 1]) for count in range(len(parts))]
    return on_the_way + [f"{on_the_way[-1]}.{member}" for member in members]


def _users_source(name: str) -> importlib.machinery.ModuleSpec | None:
    """Where a module of the user's is, without importing it or its packages."""
    top, *rest = name.split(".")
    try:
        spec = None if top in ("", "__main__") else importlib.util.find_spec(top)
    except (ImportError, ValueError):
        return None
    if spec is None:
        return None
    files = [] if rest or not spec.origin else [pathlib.Path(spec.origin)]
    for folder in spec.submodule_search_locations or ():
        files += [pathlib.Path(folder, *rest, "__init__.py"), pathlib.Path(folder, "/".join(rest) + ".py")]
    file = next((file for file in files if file.suffix == ".py" and file.is_file()), None)
    return None if file is None or is_installed(str(file)) else importlib.util.spec_from_file_location(name, file)
