"""What a worker says about a task's exception."""

import contextlib
import re
import sys
import traceback

from gpupool._code.worker import main_module
from gpupool._errors import PACKAGE, MissingModuleError, TransferError, summarise_with_origin

# How torch says that something is on the wrong device, or on one that is not there.
_WRONG_DEVICE = re.compile(
    r"on the same device|Input type \(.*cuda|(weight|bias) type \(.*cuda"
    r"|can't convert cuda:\d+ device type tensor|should be a 1D CPU int64 tensor|must be a torch\.ByteTensor"
    r"|device type for generator|only dense CPU tensors can be pinned|to be on (the )?(CPU|cpu)|should be on CPU"
    r"|invalid device ordinal|Invalid device id|deserialize object on CUDA device"
    r"|re-initialize CUDA in forked subprocess|CUDA error: initialization error"
)
_PLACEMENT_RULE = (
    "gpupool puts a task's arguments on the worker's device, also inside lists, tuples, dicts, dataclasses "
    "and objects with a .to(device). Call .cpu() on one that must not be there, or pass to_device=False. "
    "A CPU tensor that is captured (a global, a closure) or inside any other object stays on the CPU: pass it as an "
    'argument, or pass to_device="all". A worker sees only its own GPU, as cuda:0: use current_worker().device.'
)


def _searched(error: ModuleNotFoundError) -> str:
    return f"The worker searched these paths for {error.name!r}: {sys.path}"


def cannot_load(error: BaseException) -> TransferError:
    message = f"cannot unpickle the function, an argument or a global in the worker: {summarise_with_origin(error)}"
    if isinstance(error, ModuleNotFoundError):
        missing = MissingModuleError(f"{message}. {_searched(error)}")
        missing.name = error.name
        return missing
    return TransferError(message)


def annotate(error: BaseException) -> None:
    """Add what the user needs to know about being in a worker."""
    with contextlib.suppress(Exception):  # the exception's own methods may do anything
        if isinstance(error, Exception) and _WRONG_DEVICE.search(str(error)):
            note = _PLACEMENT_RULE
        elif type(error) is ModuleNotFoundError:
            note = _searched(error)
        elif (by_name := main_module.note_on(error)) is not None:
            note = by_name
        else:
            return
        add_note(error, note)


def add_note(error: BaseException, note: str) -> None:
    with contextlib.suppress(Exception):
        error.__notes__ = [*getattr(error, "__notes__", ()), note]


def format_traceback(error: BaseException) -> str:
    """From the first frame that is not ours."""
    frames = error.__traceback__
    while frames is not None and frames.tb_frame.f_code.co_filename.startswith(PACKAGE):
        frames = frames.tb_next
    try:
        lines = traceback.format_exception(type(error), error, frames)
        if sys.version_info < (3, 11):
            lines += [f"{note}\n" for note in getattr(error, "__notes__", ())]
    except Exception:
        lines = [*traceback.format_tb(frames), type(error).__name__]
    return "".join(lines)


def exit_code(error: BaseException | None) -> int:
    """What the interpreter would exit with."""
    code = error.code if isinstance(error, SystemExit) else error
    return code if isinstance(code, int) else int(code is not None)
