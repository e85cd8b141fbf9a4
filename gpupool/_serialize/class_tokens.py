"""Tokens for the classes and sentinels that travel by value, so that they come back as the caller's own."""

import uuid
import weakref

from gpupool._errors import TransferError

_by_token: "weakref.WeakValueDictionary[str, type]" = weakref.WeakValueDictionary()
_tokens: "weakref.WeakKeyDictionary[type, str]" = weakref.WeakKeyDictionary()
# In a worker: the classes that came from the caller. They live as long as the worker does.
received: dict[type, str] = {}


def token_of(cls: type) -> str:
    token = _tokens.get(cls) or _tokens.setdefault(cls, uuid.uuid4().hex)
    _by_token[token] = cls
    return token


def receive(token: str, cls: type) -> None:
    received[cls] = _tokens[cls] = token
    _by_token[token] = cls


def lookup(token: str) -> type | None:
    return _by_token.get(token)


def known() -> list[type]:
    return list(_by_token.values())


def find(token: str) -> type:
    if (cls := lookup(token)) is None:
        raise TransferError("the class of this value no longer exists in the caller")
    return cls


# A bare `object()` is only ever compared by identity, so every part must bring the same one.
_sentinels: dict[str, object] = {}
_sentinel_tokens: dict[object, str] = {}


def token_of_sentinel(obj: object) -> str:
    token = _sentinel_tokens.get(obj) or _sentinel_tokens.setdefault(obj, uuid.uuid4().hex)
    _sentinels[token] = obj
    return token


def sentinel(token: str) -> object:
    obj = _sentinels.setdefault(token, object())
    _sentinel_tokens[obj] = token
    return obj
