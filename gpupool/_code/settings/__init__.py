"""Libraries' global settings, which a call carries from the caller to the worker."""

import torch


def non_default() -> dict[str, object]:
    """The calling thread's settings that can change a result, where they are not the library's defaults.

    The names and the values, which are plain, are the same in every run.
    """
    found: list[tuple[str, object, object]] = [
        ("torch.default_dtype", str(torch.get_default_dtype()), "torch.float32"),
        ("torch.autocast.cpu", torch.is_autocast_enabled("cpu"), False),
        ("torch.autocast.cuda", torch.is_autocast_enabled("cuda"), False),
        ("torch.autocast.cpu_dtype", str(torch.get_autocast_dtype("cpu")), "torch.bfloat16"),
        ("torch.autocast.cuda_dtype", str(torch.get_autocast_dtype("cuda")), "torch.float16"),
    ]
    return {name: value for name, value, default in found if value != default}
