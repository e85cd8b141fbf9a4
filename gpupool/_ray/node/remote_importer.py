"""On another machine: importing the caller's own modules from the caller."""

import importlib.abc
import importlib.machinery
import io
import linecache
import sys
import types
from collections.abc import Sequence
from multiprocessing.connection import Client

from gpupool._protocol.code import ModuleSource


class _Loader(importlib.abc.SourceLoader):
    def __init__(self, file: str, source: bytes) -> None:
        self._file, self._source = file, source

    def exec_module(self, module: types.ModuleType) -> None:
        # Or tracebacks would quote this machine's file of that name, or the source from before a reload.
        source = self.get_source(module.__name__) or ""
        linecache.cache[self._file] = len(source), None, io.StringIO(source).readlines(), self._file
        super().exec_module(module)

    def get_filename(self, fullname: str) -> str:
        return self._file

    def get_data(self, path: str) -> bytes:
        if path == self._file:
            return self._source
        with open(path, "rb") as file:
            return file.read()


class RemoteImporter(importlib.abc.MetaPathFinder):
    """It comes before the search of this machine's files, where a copy may be out of date."""

    def __init__(self, address: str, key: bytes, rank: int) -> None:
        self._address, self._key, self._rank = address, key, rank
        self._packages: set[str] = set()

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        parent = fullname.rpartition(".")[0]
        if (parent not in self._packages) if parent else (fullname in sys.stdlib_module_names):
            return None
        # A connection for each question, so that a task's threads and forks can ask too.
        with Client(self._address, authkey=self._key) as connection:
            connection.send((self._rank, fullname, path and list(path)))
            found: ModuleSource | None = connection.recv()
        if found is None:
            return None
        file, source, folders = found
        spec = importlib.machinery.ModuleSpec(fullname, _Loader(file, source) if file else None, origin=file)
        spec.has_location, spec.submodule_search_locations = bool(file), folders
        if folders is not None:
            self._packages.add(fullname)
        return spec
