"""What a pool does differently under IPython: it stops an interrupted cell's work, and is not kept open by `Out`."""

import builtins
import gc
import re
import sys
from collections.abc import Callable
from typing import Any

# Counts the cells that have ended.
cell = 0
# Called after each cell with its number, and whether it was interrupted.
listeners: list[Callable[[int, bool], None]] = []
_OUTPUT_NAME = re.compile(r"_{1,3}|_\d+")
_hooked: Any = None


def shell() -> Any:
    """The running IPython, or None. This never imports it."""
    module = sys.modules.get("IPython")
    return getattr(module, "get_ipython", lambda: None)()


def hook() -> None:
    global _hooked
    if (running := shell()) is not None and running is not _hooked:
        _hooked = running
        running.events.register("post_run_cell", _after_cell)


def is_hooked() -> bool:
    return _hooked is not None


def _after_cell(result: Any) -> None:
    global cell
    ended, cell = cell, cell + 1
    for listener in listeners:
        listener(ended, isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt))


def is_only_old_output(reference: Callable[[], object]) -> bool:
    """Whether nothing refers to the object but IPython's record of what cells displayed."""
    obj, names = reference(), []
    for name, value in _hooked.user_ns.items():  # a comprehension's closure would be one more holder
        if value is obj:
            names.append(name)
    if obj is None or not names or not all(map(_OUTPUT_NAME.fullmatch, names)):
        return False
    display = _hooked.displayhook
    records = [_hooked.user_ns, _hooked.user_ns_hidden, _hooked.user_ns.get("_oh"), vars(builtins), vars(display)]
    known = {*map(id, records), id(display)}
    return all(id(holder) in known or type(holder).__name__ == "ExecutionResult" for holder in gc.get_referrers(obj))
