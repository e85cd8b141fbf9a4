"""What messages say about code: which global is meant, which version of it, and the state of the caller's modules.

`gpupool._code` makes and reads these, and its docstring says how they fit together.
"""

from typing import Any, NamedTuple


class NamespaceId(NamedTuple):
    """Stands for one dict of globals: the `__globals__` of a function that travels by value."""

    module: str
    # `by_value.MAIN`, `by_value.LIBRARY`, or else a number that is the caller's dict's alone.
    number: int
    package: str | None


class GlobalName(NamedTuple):
    namespace: NamespaceId
    name: str


# The name of a global that stands for its whole dict, where workers are to drop that once the caller has.
WHOLE_DICT = ""


class Binding(NamedTuple):
    """Tells a worker to assign one of a definition's values to a global."""

    target: GlobalName
    # It changes whenever the caller rebinds the global or changes its content.
    version: int
    # The value shares a tensor with the rest of the definition, so not even a copy of this version can stand in for it.
    must_overwrite: bool
    # Whether later calls may use the value. If not, the next call that needs the global has it assigned again.
    outlasts_call: bool


# One thing that the caller sees in a module, for a worker to compare with its own import:
#     module, qualname, is_code, value = fact
# With `is_code`, the value is a digest of a function's code. It is a plain tuple because each `submit` of an imported
# function sends some, and a named one takes about 3 microseconds longer to pickle.
ModuleFact = tuple[str, str, bool, Any]


class ModuleSource(NamedTuple):
    """One of the caller's own modules, for a worker on another machine to import."""

    # None for a namespace package, which is only folders.
    file: str | None
    source: bytes
    # A package's `__path__`. None for a plain module.
    folders: list[str] | None


class CallerContext(NamedTuple):
    """The task context: the caller's state at a call. It seldom changes, so a `Run` carries it already pickled."""

    path: list[str]
    # Empty if it has been deleted.
    folder: str
    # By name, the pickle of each that is not its library's default.
    settings: dict[str, bytes]
    # For each module that the caller has reloaded, a number that tells the order of the reloads.
    generations: dict[str, int]
    log_levels: dict[str, int]
    # For each handler of the root logger, its file, or "" if it has none.
    log_files: list[str]
