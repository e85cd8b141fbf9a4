"""Tokens for the classes and sentinels that travel by value, so that they come back as the caller's own."""

import sys
import threading
import uuid
import weakref
from collections.abc import Callable

from gpupool._errors import TransferError
from gpupool._os import forks
from gpupool._os.locks import unless_stuck

_FEW_SENTINELS = 256

_by_token: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
_tokens: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()
# In a worker: the classes that came from the caller.
received: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()
# In a worker: whether a class is among those of the running task's call, which the caller keeps alive.
is_held_by_caller: Callable[[str], bool] = bool
# In a worker: whether the caller has said that it no longer needs the class here.
is_forgotten: Callable[[str], bool] = bool


def token_of(cls: type) -> str:
    token = _tokens.get(cls) or _tokens.setdefault(cls, uuid.uuid4().hex)
    _by_token[token] = cls
    return token


def assign(token: str, cls: type) -> None:
    _tokens[cls] = token
    _by_token[token] = cls


def receive(token: str, cls: type) -> None:
    received[cls] = token
    assign(token, cls)


def lookup(token: str) -> type | None:
    return _by_token.get(token)


def known() -> list[type]:
    return list(_by_token.values())


def find(token: str) -> type:
    if (cls := lookup(token)) is None:
        raise TransferError("the class of this value no longer exists in the caller")
    return cls


class _Sentinels:
    """A bare `object()` is only ever compared by identity, so every part must bring the same one.

    It allows no weak reference. One that nothing else refers to is dropped, since a new one would do as well.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        self._by_token: dict[str, object] = {}
        # By `id`.
        self._tokens: dict[int, str] = {}
        self._sweep_at = _FEW_SENTINELS

    def token_of(self, obj: object) -> str:
        with unless_stuck(self._lock, patience=1):
            return self._tokens.get(id(obj)) or self._add(uuid.uuid4().hex, obj)

    def find(self, token: str) -> object:
        with unless_stuck(self._lock, patience=1):
            obj = self._by_token.get(token) or object()
            self._add(token, obj)
            return obj

    def _add(self, token: str, obj: object) -> str:
        self._by_token[token] = obj
        self._tokens[id(obj)] = token
        if len(self._by_token) > self._sweep_at:
            self._sweep()
        return token

    def _sweep(self) -> None:
        table = {"": object()}
        unused = sys.getrefcount(table[""])
        for token in list(self._by_token):
            if sys.getrefcount(self._by_token[token]) == unused:
                self._tokens.pop(id(self._by_token[token]), None)
                del self._by_token[token]
        self._sweep_at = max(_FEW_SENTINELS, 2 * len(self._by_token))


_sentinels = _Sentinels()
forks.renew_lock_in_forks(vars(_sentinels), "_lock")
token_of_sentinel = _sentinels.token_of


def sentinel(token: str) -> object:
    return _sentinels.find(token)
