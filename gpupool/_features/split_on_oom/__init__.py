"""`@split_on_oom`: halving a batch until it fits."""

import functools
import gc
import types
import uuid
from collections.abc import Callable
from typing import Any, ParamSpec, TypeVar

from gpupool._errors import is_out_of_memory

_P = ParamSpec("_P")
_T = TypeVar("_T")

# The most rows known to fit in this process, by function and by the shapes of one row. It is kept here
# because a function that travels by value is rebuilt for each call.
_fits: dict[tuple[object, ...], int] = {}


def split_on_oom(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Run a row-wise function on smaller pieces of its batch when the whole runs out of memory.

    The batch is every tensor and array among the arguments, also inside lists, tuples and dicts,
    that is as long as the first one. With none, it is the first list. The results of the pieces are joined,
    and the size that fits is remembered. Unless every output has one row for each input row,
    the out-of-memory is raised again.
    """
    identity = uuid.uuid4().hex

    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        result: _T = _call(function, identity, args, kwargs)
        return result

    if isinstance(function, types.FunctionType | types.MethodType):
        return functools.wraps(function)(wrapper)
    return wrapper  # `wraps` would copy a module's attributes


def _call(function: Callable[..., Any], identity: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """One call of a decorated function. Stored pickles call this by its name, with these arguments."""
    from gpupool._features.split_on_oom import rows  # it imports torch

    batch = rows.Batch(args, kwargs)
    key = identity, *batch.row_shapes
    size = min(batch.length, _fits.get(key, batch.length))
    pieces: list[Any] = []
    counts: list[int] = []
    start = 0
    first_error: BaseException | None = None
    while True:
        count = min(size, batch.length - start)
        piece_args, piece_kwargs = batch.slice(start, start + count)
        try:
            piece = function(*piece_args, **piece_kwargs)
        except RuntimeError as error:
            if count <= 1 or not is_out_of_memory(error):
                raise
            # Without its traceback, whose frames hold the memory that we need.
            first_error = first_error or error.with_traceback(None)
            error.__traceback__ = error.__context__ = None
            size = (count + 1) // 2
        else:
            if count == batch.length:
                return piece
            if not rows.has_rows(piece, count):
                _fits.pop(key, None)
                if first_error is None:  # split at a remembered size, and this call's output is of another kind
                    return _call(function, identity, args, kwargs)
                raise first_error from ValueError(
                    "split_on_oom cannot join the pieces: not every output has one row for each input row"
                )
            _fits[key] = size
            pieces.append(piece)
            counts.append(count)
            start += count
            if start == batch.length:
                return rows.join(pieces, counts)
            continue
        gc.collect()  # outside the handler, which holds the error
