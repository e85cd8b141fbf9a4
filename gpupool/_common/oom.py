"""Telling an out-of-memory from other errors."""

import torch

# CUDA's libraries allocate for themselves, and torch reports their failures as plain RuntimeErrors.
_PHRASES = ("CUDA error: out of memory", "_STATUS_ALLOC_FAILED", "DefaultCPUAllocator: can't allocate")


def is_out_of_memory(error: BaseException) -> bool:
    if isinstance(error, torch.OutOfMemoryError):
        return True
    text = error.args[0] if isinstance(error, RuntimeError) and error.args else None
    return isinstance(text, str) and any(phrase in text for phrase in _PHRASES)
