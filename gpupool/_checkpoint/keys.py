"""The digest of an item, together with the arguments that all items share."""

import collections
import contextlib
import hashlib
import pathlib
import types
from collections.abc import Iterable
from typing import Any

from gpupool._checkpoint.digest import format1, format2
from gpupool._checkpoint.job import digest_or_random
from gpupool._code.introspect import by_its_name, is_users
from gpupool._errors import summarise

_PATHS = frozenset({pathlib.PosixPath, pathlib.WindowsPath, pathlib.PurePosixPath, pathlib.PureWindowsPath})


def _spelling(item: Any) -> bytes | None:
    """Format 2's bytes for the commonest items, which need no walk."""
    kind = type(item)
    if kind is str:
        return b"s" + str.encode(item, "utf-8", "surrogatepass")
    if kind is int:
        return b"i%x" % item
    if kind in _PATHS:
        return b"p" + str(item).encode("utf-8", "surrogatepass")
    if kind is tuple and len(item) == 1 and (only := _spelling(item[0])):
        return b"(" + only
    return None


class _DefinitionFinder(format2.ArgumentDigester):
    """Finds what format 1's keys leave out: classes and modules, and also the code under a library's decorator."""

    def write(self, tag: str, data: Any = b"") -> None:
        """Nothing needs hashing."""

    def add_code(self, value: type | types.FunctionType) -> None:
        is_from_library = isinstance(value, types.FunctionType) and not is_users(value.__globals__.get("__name__"))
        if is_from_library and is_users(value.__module__) and by_its_name(value) is value:
            self._definitions[id(value)] = value
        super().add_code(value)


class ItemDigests:
    """Digests one run's items. One thread at a time may use it."""

    def __init__(self, file_format: int, shared_arguments: object) -> None:
        self._format = file_format
        # Format 1's keys have only some of a class's data, so its facts have all.
        self._digest_definition = _digest_whole if file_format == 1 else format2.digest_definition
        self._definitions: format2.Definitions = {}
        self._definitions_reported = 0
        self._namesakes: collections.Counter[str] = collections.Counter()
        self._class_tables: dict[int, tuple[object, bytes | None]] = {}
        # Why the latest item that has no digest has none.
        self.failure = ""
        self._shared = self._walk(shared_arguments)

    def of(self, items: Iterable[object]) -> list[bytes | None]:
        """None for an item whose content cannot be seen."""
        shared = self._shared
        if shared is None:
            return [None for _ in items]
        if self._format == 1:
            return [self._walk((shared, item)) for item in items]
        digests: list[bytes | None] = []
        for item in items:
            spelling = _spelling(item)
            if spelling is None and (walked := self._walk(item)):
                spelling = b"w" + walked
            digests.append(spelling and hashlib.sha256(shared + spelling).digest())
        return digests

    def _walk(self, value: object) -> bytes | None:
        try:
            if self._format != 1:
                return format2.ArgumentDigester(self._definitions, self._class_tables).of(value)
            with contextlib.suppress(Exception):
                _DefinitionFinder(self._definitions, self._class_tables).add(value)
            return format1.ArgumentDigester().of(value)
        except Exception as error:
            self.failure = summarise(error)
            return None

    def new_facts(self) -> dict[str, str]:
        """By name, a digest of each definition that arguments have mentioned since the last call."""
        if len(self._definitions) == self._definitions_reported:
            return {}
        new = list(self._definitions.values())[self._definitions_reported :]
        self._definitions_reported = len(self._definitions)
        facts = {}
        for definition in new:
            name = _fact_name(definition)
            self._namesakes[name] += 1
            if self._namesakes[name] > 1:  # made by one factory
                name += f" (number {self._namesakes[name]})"
            facts[name] = digest_or_random(self._digest_definition, definition)
        return facts


def _digest_whole(definition: format2.Definition) -> bytes:
    return format2.Digester().of(definition)


def _fact_name(definition: format2.Definition) -> str:
    if isinstance(definition, type):
        return f"class {definition.__module__}.{definition.__qualname__}"
    if isinstance(definition, types.FunctionType):
        return f"code {definition.__module__}.{definition.__qualname__}"
    return f"module {definition.__name__}"
