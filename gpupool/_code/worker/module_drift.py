"""The worker's half of the module drift check: comparing its own imports with what the caller sees in them."""

import functools
import sys
import types
from collections.abc import Iterator

from gpupool._code.fingerprint import digest
from gpupool._protocol.code import ModuleFact

_ABSENT = object()


@functools.lru_cache(maxsize=256)
def _code_digest(code: types.CodeType) -> bytes:
    return digest(code)


def find_drift(facts: tuple[ModuleFact, ...]) -> Iterator[tuple[str, str]]:
    """A key and a warning for each way in which a module here is not as the caller has it."""
    for module_name, qualname, is_code, theirs in facts:
        module = sys.modules.get(module_name)
        if module is None:
            continue
        ours: object = module
        for attribute in qualname.split("."):
            ours = getattr(ours, attribute, _ABSENT)
        if is_code:
            if isinstance(ours, types.FunctionType) and _code_digest(ours.__code__) != theirs:
                warning = (
                    f"{module.__file__} has changed since the caller imported it, so workers run another version "
                    f"of {qualname}. Call importlib.reload({module_name})."
                )
                yield module_name, warning
        elif type(ours) is not type(theirs) or repr(ours) != repr(theirs):
            here = "does not exist" if ours is _ABSENT else f"is {ours!r:.80}"
            warning = (
                f"{module_name}.{qualname} is {theirs!r:.80} in the caller, and {here} in the worker. Workers import "
                "a module afresh, so assignments to it do not travel: pass the value as an argument, or set it "
                "in an initializer."
            )
            yield f"{module_name}.{qualname} = {theirs!r}", warning
