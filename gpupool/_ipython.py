"""What a pool does differently under IPython.

It shows what tasks display in their cells, stops an interrupted cell's work, and is not kept open by `Out`.
"""

import builtins
import contextlib
import gc
import importlib
import re
import sys
from collections.abc import Callable, Iterator
from typing import Any

# Counts the cells that have ended.
cell = 0
# Called after each cell with its number, and whether it was interrupted.
after_cell_callbacks: list[Callable[[int, bool], None]] = []
_OUTPUT_NAME = re.compile(r"_{1,3}|_\d+")
# The types of what `map` and `stream` return, by name, since this layer may not import `Stream`.
_ITERATORS = ("generator", "Stream")
# The shell that calls `_after_cell`.
_hooked: Any = None


def shell() -> Any:
    """The running IPython, or None. This never imports it."""
    module = sys.modules.get("IPython")
    return getattr(module, "get_ipython", lambda: None)()


def hook() -> None:
    """Have the running IPython, if there is one, tell us when each cell ends."""
    global _hooked
    if (running := shell()) is not None and running is not _hooked:
        _hooked = running
        running.events.register("post_run_cell", _after_cell)


def is_hooked() -> bool:
    return _hooked is not None


def _after_cell(result: Any) -> None:
    global cell
    ended = cell
    cell += 1
    was_interrupted = isinstance(getattr(result, "error_in_exec", None), KeyboardInterrupt)
    for callback in after_cell_callbacks:
        callback(ended, was_interrupted)


def request_of(stream: object) -> dict[str, Any]:
    """The header of the request whose cell a kernel's stream would now print in. Empty for any other stream."""
    return getattr(stream, "parent_header", None) or {}


def publish(**arguments: Any) -> None:
    """Show a MIME bundle where this thread's prints go. In a worker, IPython's function passes it on to the caller."""
    with _where_prints_go():
        importlib.import_module("IPython.display").publish_display_data(**arguments)


def clear_output(wait: bool) -> None:
    with _where_prints_go():
        importlib.import_module("IPython.display").clear_output(wait)


@contextlib.contextmanager
def _where_prints_go() -> Iterator[None]:
    """Before version 7, ipykernel displays in the cell that is running, whichever it prints in."""
    publisher: Any = getattr(shell(), "display_pub", None)
    request = request_of(sys.stdout)

    def readdress(message: dict[str, Any]) -> dict[str, Any]:
        return message | {"parent_header": request}

    with contextlib.ExitStack() as stack:
        if request and hasattr(publisher, "register_hook"):
            publisher.register_hook(readdress)  # for this thread alone
            stack.callback(publisher.unregister_hook, readdress)
        yield


def is_only_old_output(reference: Callable[[], object]) -> bool:
    """Whether nothing keeps the object but IPython's record of what cells displayed: it, or a map or stream of it."""
    display = _hooked.displayhook
    records = [_hooked.user_ns, _hooked.user_ns_hidden, _hooked.user_ns.get("_oh"), vars(builtins), vars(display)]
    known = {*map(id, records), id(display)}
    variables = {id(value) for name, value in list(_hooked.user_ns.items()) if not _OUTPUT_NAME.fullmatch(name)}
    # The objects stay in lists and get no names, so that this frame is not among their referrers.
    pending = [reference()]
    known.add(id(pending))
    while pending:
        if pending[-1] is None or id(pending[-1]) in variables:
            return False
        holders = gc.get_referrers(pending.pop())
        known.add(id(holders))
        while holders:
            if type(holders[-1]).__name__ in _ITERATORS:
                pending.append(holders.pop())
            elif id(holders[-1]) in known or type(holders[-1]).__name__ == "ExecutionResult":
                holders.pop()
            else:
                return False
    return True
