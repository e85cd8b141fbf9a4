"""`@split_on_oom`: halving a batch until it fits.

splitter    runs one call: whole, or in pieces
cuts        which of the arguments are rows
outputs     joining the pieces' results
limit       how many rows a piece has
tables      tensors, arrays, DataFrames and Arrow's types
containers  the lists, dicts and dataclasses around them
names       what `rows=` and the notes call each argument
"""

import functools
import types
import uuid
from collections.abc import Callable, Iterable
from typing import Any, ParamSpec, TypeVar, overload

from gpupool._features.split_on_oom import names

_P = ParamSpec("_P")
_T = TypeVar("_T")


@overload
def split_on_oom(function: Callable[_P, _T], *, rows: str | Iterable[str] | None = None) -> Callable[_P, _T]: ...
@overload
def split_on_oom(*, rows: str | Iterable[str] | None = None) -> Callable[[Callable[_P, _T]], Callable[_P, _T]]: ...
def split_on_oom(function: Callable[..., Any] | None = None, *, rows: str | Iterable[str] | None = None) -> Any:
    """Run a row-wise function on smaller pieces of its batch when the whole runs out of memory.

    A batch is made of tensors, arrays, lists, tuples, DataFrames, Series or Arrow data, also inside dicts and
    dataclasses. The results of the pieces are joined. The size that fits is remembered, and grows back. Where the
    batch cannot be cut or the results joined, the out-of-memory is raised again, with a note that says why.

    Args:
        function: Its result must have one row for each row of the batch, and rows must not affect one another.
        rows: The arguments to cut, such as `"clips"` or `["x", "batch.labels"]`. A list or tuple that is named is cut
            as a list, and `"pair.*"` cuts each of its members. By default they are worked out from the call.
    """
    if function is None:
        return functools.partial(split_on_oom, rows=rows)
    if not callable(function):
        raise TypeError(f"split_on_oom takes a function, not {function!r}. To name arguments, write rows=...")
    identity = uuid.uuid4().hex
    declared = None if rows is None else names.parse(rows, function)

    # Checkpoints hash this one's name and closure, so it holds no more than it did when it was released.
    def wrapper(*args: Any, **kwargs: Any) -> Any:
        return _call(function, identity, args, kwargs)

    def wrapper_with_rows(*args: Any, **kwargs: Any) -> Any:
        return _call(function, identity, args, kwargs, declared)

    chosen = wrapper if declared is None else wrapper_with_rows
    if isinstance(function, types.FunctionType | types.MethodType):
        return functools.wraps(function)(chosen)
    return chosen  # `wraps` would copy a module's attributes


def _call(
    function: Callable[..., Any],
    identity: str,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    declared: tuple[names.Path, ...] | None = None,
) -> Any:
    """One call of a decorated function. Stored pickles call this by its name, with the first four arguments."""
    from gpupool._features.split_on_oom.splitter import Splitter  # it imports torch

    return Splitter(function, identity, args, kwargs, declared).run()
