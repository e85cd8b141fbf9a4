"""What a function's instructions say that it does with names: looks them up, fills their containers, seeds them."""

import dis
import itertools
import re
import types
from collections.abc import Iterator
from typing import NamedTuple

_ATTRIBUTE_LOADS = {"LOAD_ATTR", "LOAD_METHOD"}
_NAME = re.compile(r"[^\W\d]\w*")
_PANDAS_NAME = re.compile(r"@([^\W\d]\w*)")
_EVALUATORS = {"eval", "exec", "globals"}
_NAMESPACE_ATTRIBUTES = {"f_globals", "__globals__"}
# These read the globals of the frame that calls them.
FRAME_READERS = {"duckdb", "formulaic", "numexpr", "patsy", "statsmodels"}
_FILLERS = {"add", "append", "appendleft", "extend", "insert", "setdefault", "update"}
_SEEDERS = {"manual_seed", "seed", "set_state", "setstate"}
# As in `torch.manual_seed` and `np.random.seed`, which leave a generator of the user's as it is.
_DEFAULT_GENERATORS = {"cuda", "random", "torch"}


def _bodies(code: types.CodeType) -> Iterator[list[dis.Instruction]]:
    """The instructions of `code`, then of each function and class inside it."""
    yield [one for one in dis.get_instructions(code) if one.opname not in ("EXTENDED_ARG", "PUSH_NULL")]
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _bodies(constant)


def _triples(code: types.CodeType) -> Iterator[tuple[dis.Instruction, dis.Instruction, dis.Instruction]]:
    """Each instruction, between the one before it and the one after."""
    for body in _bodies(code):
        yield from zip([body[0], *body], body, body[1:], strict=False)


def _strings(constants: tuple[object, ...] | frozenset[object]) -> Iterator[str]:
    for constant in constants:
        if isinstance(constant, str):
            yield constant
        elif isinstance(constant, tuple | frozenset):
            yield from _strings(constant)


def all_names(code: types.CodeType) -> list[str]:
    """Its globals, among its attributes and imports. That needs no instruction decoded, which is slow."""
    inner = [constant for constant in code.co_consts if isinstance(constant, types.CodeType)]
    return [*code.co_names, *itertools.chain.from_iterable(map(all_names, inner))]


def words(text: str) -> list[str]:
    return _NAME.findall(text)


class Lookups(NamedTuple):
    """How a function may reach globals that its instructions do not name."""

    # It uses `eval`, `globals()` or their like, which can reach any.
    evaluates: bool
    # It calls a method that may be `DataFrame.query` or `DataFrame.eval`.
    queries: bool
    # It calls `eval` with arguments on a global, which may be the module `pandas`.
    calls_eval: bool
    # The words in its string literals, and those of them that follow an `@`.
    words: tuple[str, ...]
    pandas_names: tuple[str, ...]


def lookups(code: types.CodeType) -> Lookups:
    evaluates = False
    queries = False
    calls_eval = False
    constants = []
    for before, one, after in _triples(code):
        if one.opname == "LOAD_CONST":
            constants.append(one.argval)
        elif one.opname == "LOAD_GLOBAL":
            evaluates |= one.argval in _EVALUATORS
        elif one.opname == "IMPORT_NAME":
            evaluates |= one.argval.partition(".")[0] in ("__main__", *FRAME_READERS)
        elif one.opname in _ATTRIBUTE_LOADS:
            evaluates |= one.argval in _NAMESPACE_ATTRIBUTES or (before.argval, one.argval) == ("sys", "modules")
            # Neither an attention layer's `self.query(x)`, nor `model.eval()`.
            if one.argval in ("query", "eval") and before.argval != "self" and "CALL" not in after.opname:
                queries = True
                calls_eval |= one.argval == "eval" and before.opname == "LOAD_GLOBAL"
    text = " ".join(_strings(tuple(constants)))
    pandas_names = tuple(dict.fromkeys(_PANDAS_NAME.findall(text)))
    return Lookups(evaluates, queries, calls_eval, tuple(dict.fromkeys(words(text))), pandas_names)


def _fills(rest: list[dis.Instruction]) -> bool:
    """Whether these instructions add to the value on top of the stack, or to something in it."""
    depth = 1
    for one in rest:
        if one.opname == "STORE_SUBSCR":
            return depth == 2  # only the key is above it
        if one.opname in _ATTRIBUTE_LOADS and depth == 1:
            return one.argval in _FILLERS
        depth += dis.stack_effect(one.opcode, one.arg, jump=False)
        if depth < 1:
            break
    return False


def filled_globals(code: types.CodeType) -> set[str]:
    """The targets of statements such as `name[key] = value` and `name.attribute.append(value)`, for global names."""
    found = set()
    for body in _bodies(code):
        for index, one in enumerate(body):
            if one.opname != "LOAD_GLOBAL":
                continue
            rest = body[index + 1 :]
            if _fills(rest):
                found.add(one.argval)
            elif rest[0].opname == "LOAD_ATTR" and _fills(rest[1:]):
                found.add(f"{one.argval}.{rest[0].argval}")
    return found


def seeds_a_generator(code: types.CodeType) -> bool:
    """Whether it seeds a generator object, or sets the state of one."""
    for before, one in itertools.chain.from_iterable(map(itertools.pairwise, _bodies(code))):
        if one.opname in _ATTRIBUTE_LOADS and one.argval in _SEEDERS:
            # `args.seed` is a number, which is not called.
            if before.argval not in _DEFAULT_GENERATORS and (one.opname == "LOAD_METHOD" or "NULL" in one.argrepr):
                return True
        elif one.opname == "STORE_ATTR" and (before.argval, one.argval) == ("bit_generator", "state"):
            return True
    return False
