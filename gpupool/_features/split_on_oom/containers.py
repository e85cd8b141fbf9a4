"""The containers that a batch or a result may be nested in."""

import sys
from collections.abc import Iterator, MutableMapping
from typing import Any

from gpupool._features.split_on_oom import tables
from gpupool._serialize.nested import Items, Walker, is_named_tuple

WALKER = Walker(sequences=(list, tuple), mappings=MutableMapping, opens_dataclasses=True)
# Where the shapes leave it open, a list or tuple this short may well be fields, like a DataLoader's `[x, y]`.
FEW = 4
_SCALARS = frozenset({str, bytes, int, float, bool, type(None)})


def is_sequence(value: Any) -> bool:
    """Whether it is a list or tuple whose members could be rows. Those that have names are fields."""
    return isinstance(value, list | tuple) and not is_named_tuple(value) and not hasattr(value, "n_fields")


def arrays_in(value: Any) -> Iterator[Any]:
    if tables.is_array(value):
        yield value
    elif (members := WALKER.members(value)) and not _SCALARS.issuperset(map(type, members)):
        for member in members:
            yield from arrays_in(member)


def encodings_of(value: Any) -> list[Any] | None:
    """What a tokenizer's batch holds for each row beside its items, and answers `word_ids` and the like from."""
    module = sys.modules.get("transformers.tokenization_utils_base")
    return value.encodings if module is not None and isinstance(value, module.BatchEncoding) else None


def rebuild(container: Any, items: Items, encodings: list[Any] | None) -> Any:
    """A container like this one, with `items` in place of its own."""
    if encodings is not None:
        return type(container)(items, encoding=encodings)
    return WALKER.copy_with(container, items)
