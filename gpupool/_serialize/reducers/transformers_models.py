"""A `transformers` model, whose `__init__` registers its class. Without that it gives no hidden states."""

import sys
from collections.abc import Callable
from typing import Any

from gpupool._internals import of_libraries


def is_model(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("transformers.modeling_utils"), "PreTrainedModel", ()))


def with_registration(model: Any, reduction: Any) -> Any:
    """`reduction` may be `NotImplemented`."""
    parts = model.__reduce_ex__(5) if reduction is NotImplemented else reduction
    return parts if isinstance(parts, str) else (_registered, parts[:2], *parts[2:])


def _registered(make: Callable[..., Any], arguments: tuple[Any, ...]) -> Any:
    model = make(*arguments)
    of_libraries.register_recordable_outputs(type(model))
    return model
