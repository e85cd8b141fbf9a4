"""Keeping this worker's imports of the user's modules in step with the caller's."""

import functools
import importlib
import sys
import types
from collections.abc import Callable, Iterator

from gpupool._code import per_worker
from gpupool._code.fingerprint import digest
from gpupool._protocol.messages import ModuleFact

_ABSENT = object()


class Imports:
    def __init__(self, on_lost: Callable[[types.ModuleType], None]) -> None:
        self._on_lost = on_lost
        self._generations: dict[str, int] = {}

    def catch_up(self, generations: dict[str, int]) -> None:
        for name in sorted(generations, key=generations.__getitem__):
            if generations[name] > self._generations.get(name, 0):
                self._generations[name] = generations[name]
                if module := sys.modules.get(name):
                    self._reload(name, module)

    def _reload(self, name: str, module: types.ModuleType) -> None:
        per_worker.reloaded.append(name)
        try:
            importlib.reload(module)
        except BaseException as error:
            # The tasks that use it then import it again and get the error. The others go on.
            sys.modules.pop(name, None)
            self._on_lost(module)
            if isinstance(error, KeyboardInterrupt):
                raise


@functools.lru_cache(maxsize=256)
def _code_digest(code: types.CodeType) -> bytes:
    return digest(code)


def differences(expected: tuple[ModuleFact, ...]) -> Iterator[tuple[str, str]]:
    """A key and a warning for each way in which a module here is not as the caller has it."""
    for module_name, name, is_code, theirs in expected:
        if (module := sys.modules.get(module_name)) is None:
            continue
        ours: object = module
        for step in name.split("."):
            ours = getattr(ours, step, _ABSENT)
        if is_code:
            if isinstance(ours, types.FunctionType) and _code_digest(ours.__code__) != theirs:
                yield (
                    module_name,
                    (
                        f"{module.__file__} has changed since the caller imported it, so workers run another version "
                        f"of {name}. Call importlib.reload({module_name})."
                    ),
                )
        elif type(ours) is not type(theirs) or repr(ours) != repr(theirs):
            here = "does not exist" if ours is _ABSENT else f"is {ours!r:.80}"
            yield (
                f"{module_name}.{name} = {theirs!r}",
                (
                    f"{module_name}.{name} is {theirs!r:.80} in the caller, and {here} in the worker. Workers import "
                    "a module afresh, so assignments to it do not travel: pass the value as an argument, or set it "
                    "in an initializer."
                ),
            )
