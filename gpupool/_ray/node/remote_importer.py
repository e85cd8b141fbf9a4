"""In a worker on a node: importing the caller's own modules from the caller, through the actor's module server."""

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
    """Runs source that came from the caller, under the name of the caller's file."""

    def __init__(self, file: str, source: bytes) -> None:
        self._file = file
        self._source = source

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
    """Asks the caller for each module. It comes before this machine's files, where a copy may be out of date."""

    def __init__(self, address: str, key: bytes, rank: int) -> None:
        self._address = address
        self._key = key
        self._rank = rank
        # Those that came from the caller.
        self._packages: set[str] = set()

    def install(self) -> None:
        sys.meta_path.insert(sys.meta_path.index(importlib.machinery.PathFinder), self)

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: object = None
    ) -> importlib.machinery.ModuleSpec | None:
        if not self._may_be_callers(fullname):
            return None
        # A connection for each request, so that a task's threads and forks can ask too.
        with Client(self._address, authkey=self._key) as connection:
            connection.send((self._rank, fullname, path and list(path)))
            found: ModuleSource | None = connection.recv()
        if found is None:
            return None
        loader = _Loader(found.file, found.source) if found.file else None
        spec = importlib.machinery.ModuleSpec(fullname, loader, origin=found.file)
        spec.has_location = bool(found.file)
        spec.submodule_search_locations = found.folders
        if found.folders is not None:
            self._packages.add(fullname)
        return spec

    def _may_be_callers(self, fullname: str) -> bool:
        package, _, _ = fullname.rpartition(".")
        if package:
            return package in self._packages
        return fullname not in sys.stdlib_module_names
