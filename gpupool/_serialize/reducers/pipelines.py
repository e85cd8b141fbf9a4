"""A `transformers` pipeline, which keeps the name of its device apart from its model's weights."""

import sys
from typing import Any


def is_pipeline(obj: object) -> bool:
    return isinstance(obj, getattr(sys.modules.get("transformers.pipelines.base"), "Pipeline", ()))


def reduce_pipeline(pipeline: Any) -> Any:
    return object.__new__, (type(pipeline),), vars(pipeline), None, None, _fill


def _fill(pipeline: Any, attributes: dict[str, Any]) -> None:
    """It sends its inputs to `device`, so that must be wherever the weights have arrived."""
    vars(pipeline).update(attributes, device=attributes["model"].device)
