"""Private names of `torch.compile`, which need no import of torch. They have run on torch 2.5 and 2.13."""

import types


def uncompiled(value: object) -> object:
    """The function or module that `torch.compile` was given, or `value` itself if it is not what that returned."""
    if type(value).__name__ == "OptimizedModule":
        return vars(value).get("_modules", {}).get("_orig_mod", value)
    if isinstance(value, types.FunctionType) and str(value.__globals__.get("__name__")).startswith("torch._dynamo"):
        return vars(value).get("_torchdynamo_orig_callable", value)
    return value
