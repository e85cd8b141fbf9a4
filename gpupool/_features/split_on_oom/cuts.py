"""Which of a call's arguments are rows.

A *column* is a table, list or tuple among the arguments. A *cut* is a set of columns of one length, to be sliced
together. Shapes do not always say which is meant: `[a, b]` is two clips or two fields, and a weight may happen to be as
long as the batch. So this lists the cuts that make sense, the likeliest first, and the splitter tries them.
"""

import copy
import dataclasses
import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch

from gpupool._features.split_on_oom import containers, names, tables
from gpupool._features.split_on_oom.containers import FEW, WALKER, arrays_in, is_sequence
from gpupool._features.split_on_oom.names import Path

# By name.
Arguments = dict[str, Any]

# How many lists inside one another may be taken for fields.
_DEEPEST = 2
# How many sets of equally long columns are worth a try.
_MOST_SUBSETS = 8


class Column(NamedTuple):
    path: Path
    value: Any
    length: int
    # It lies inside a list or tuple that could as well be the rows, so this may be the time of one clip.
    is_inside_row: bool = False

    def may_be_fields(self) -> bool:
        """Whether it is a list or tuple that could be cut inside each member instead."""
        return is_sequence(self.value) and _may_be_fields(self.value)


@dataclasses.dataclass(frozen=True)
class Cut:
    """Columns of one length that are sliced together. Every piece gets the rest of the arguments whole."""

    columns: tuple[Column, ...]
    # The other columns of this length.
    left_whole: frozenset[Path] = frozenset()

    @property
    def length(self) -> int:
        return self.columns[0].length

    @property
    def paths(self) -> frozenset[Path]:
        return frozenset(column.path for column in self.columns)

    @property
    def key(self) -> tuple[Any, ...]:
        """What it has in common with a later call's cut that is as right, and needs as much memory for a row."""
        rows = [(tables.width(value), value.dtype) for _, value, *_ in self.columns if tables.is_array(value)]
        return self.paths, self.left_whole, *rows

    def __str__(self) -> str:
        shown = ", ".join(names.dotted(column.path) for column in self.columns[: 2 * FEW])
        return shown + (", ..." if len(self.columns) > 2 * FEW else "")

    def may_be_fields(self) -> bool:
        return any(column.may_be_fields() for column in self.columns)

    def other_dimensions(self) -> set[int]:
        return {size for column in self.columns if tables.is_array(column.value) for size in tables.width(column.value)}

    def is_doubtful(self) -> bool:
        """Whether the shapes give a reason to think that it cuts something other than rows."""
        if self.may_be_fields() or any(column.is_inside_row for column in self.columns):
            return True
        # Beside other columns, a square may be a weight or a mask, and a tuple or short list may be a setting.
        kinds = {type(column.value) for column in self.columns}
        may_be_setting = tuple in kinds or (list in kinds and self.length <= FEW)
        return len(self.columns) > 1 and (may_be_setting or self.length in self.other_dimensions())

    def take(self, arguments: Arguments, start: int, end: int, *, copies: bool) -> Arguments:
        """The arguments for these rows. With `copies`, a function that writes to them leaves the batch as it was."""
        paths = self.paths
        on_the_way = {path[:depth] for path in paths for depth in range(len(path))}

        def visit(value: Any, path: Path) -> Any:
            if path in paths:
                rows = tables.take(value, start, end)
                return _copy(rows) if copies else rows
            if path not in on_the_way:
                return value
            items = {key: visit(member, (*path, key)) for key, member in (WALKER.items(value) or {}).items()}
            encodings = containers.encodings_of(value)
            return containers.rebuild(value, items, encodings and encodings[start:end])

        piece: Arguments = visit(arguments, ())
        return piece


def _copy(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.clone()
    if tables.is_array(value):
        return copy.copy(value)
    if next(arrays_in(value), None) is None:
        return value
    items = {key: _copy(member) for key, member in (WALKER.items(value) or {}).items()}
    return containers.rebuild(value, items, containers.encodings_of(value))


def _is_column(value: Any) -> bool:
    return tables.is_table(value) or is_sequence(value)


def _are_fields(sequence: Any) -> bool:
    """Whether its members are too unlike to be rows: images and their labels, or a tensor and a number."""
    if len(sequence) > FEW or len({tables.length(member) for member in sequence if _is_column(member)}) > 1:
        return False
    kinds = {
        (member.ndim, "float" in str(member.dtype)) if tables.is_array(member) else _is_column(member)
        for member in sequence
        if member is not None
    }
    return len(kinds) > 1 and any(map(tables.is_array, sequence))


def _may_be_fields(sequence: Any) -> bool:
    """Whether it holds arrays, or a few columns of one length, like `(texts, labels)`."""
    if next(arrays_in(sequence), None) is not None:
        return True
    return 0 < len(sequence) <= FEW and all(map(_is_column, sequence)) and len(set(map(len, sequence))) == 1


def _columns(value: Any, path: Path, depth: int, is_inside_row: bool = False) -> Iterator[Column]:
    """The columns in `value`, where the outermost `depth` lists that may be fields are taken for fields."""
    if tables.is_table(value):
        yield Column(path, value, tables.length(value), is_inside_row)
        return
    if is_sequence(value) and not _are_fields(value):
        if depth == 0 or not _may_be_fields(value):
            yield Column(path, value, len(value), is_inside_row)
            return
        depth -= 1
        is_inside_row = True
    for key, member in (WALKER.items(value) or {}).items():
        yield from _columns(member, (*path, key), depth, is_inside_row)


def _rank(column: Column) -> int:
    """The likeliest batch is lowest: arrays; a list that is an argument; other lists and tables; tuples."""
    if next(arrays_in(column.value), None) is not None:
        return 0
    if isinstance(column.value, list) and len(column.path) == 1:
        return 1
    return 3 if isinstance(column.value, tuple) else 2


def _lengths(columns: list[Column]) -> list[int]:
    """What the batch's length may be: that of the likeliest column, of the first, or of the first list of arrays."""
    lists = [column for column in columns if column.may_be_fields()]
    leaders = [*sorted(columns, key=_rank)[:1], *columns[:1], *lists[:1]]
    return list(dict.fromkeys(column.length for column in leaders))


def _subsets(columns: tuple[Column, ...]) -> Iterator[tuple[Column, ...]]:
    """All of them, and then with more and more left whole, the last first."""
    subsets = (itertools.combinations(columns, size) for size in range(len(columns), 0, -1))
    return itertools.islice(itertools.chain.from_iterable(subsets), _MOST_SUBSETS)


def candidates(arguments: Arguments) -> Iterator[Cut]:
    """The cuts that may be meant, the likeliest first. A method's instance counts only if nothing else has rows."""
    others = {name: value for name, value in arguments.items() if name not in ("self", "cls")}
    if next(_columns(others, (), 0), None) is not None:
        arguments = others
    seen = set()
    for depth in range(_DEEPEST + 1):
        columns = [column for column in _columns(arguments, (), depth) if column.length]
        for length in _lengths(columns):
            every = Cut(tuple(column for column in columns if column.length == length))
            for subset in _subsets(every.columns):
                paths = Cut(subset).paths
                if paths not in seen:
                    seen.add(paths)
                    yield Cut(subset, left_whole=every.paths - paths)


def _named_columns(value: Any, path: Path, declared: Path) -> Iterator[Column]:
    if not names.agree(declared, path):
        return
    if len(path) >= len(declared) and _is_column(value):
        yield Column(path, value, tables.length(value))
        return
    for key, member in (WALKER.items(value) or {}).items():
        yield from _named_columns(member, (*path, key), declared)


def named(arguments: Arguments, declared: tuple[Path, ...]) -> Cut:
    """The cut that `rows=` asks for. An argument that is None or left out has nothing to cut."""
    columns: dict[Path, Column] = {}
    for path in declared:
        found = {column.path: column for column in _named_columns(arguments, (), path)}
        if not found and arguments.get(path[0]) is not None:
            raise ValueError(f"split_on_oom's rows names {names.dotted(path)}, and this call has no rows there")
        columns |= found
    if not columns:
        raise ValueError(f"split_on_oom's rows names {', '.join(map(names.dotted, declared))}, and this call has none")
    if len({column.length for column in columns.values()}) > 1:
        lengths = ", ".join(f"{names.dotted(column.path)} has {column.length}" for column in columns.values())
        raise ValueError(f"what split_on_oom's rows names must be equally long, but {lengths}")
    return Cut(tuple(columns.values()))
