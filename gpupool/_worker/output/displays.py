"""IPython's `display` in a worker whose caller runs under IPython, and with it `plt.show()`.

A worker has no shell, and to make one would tell every library that it is in a notebook. So IPython's functions that
need one are replaced. A task formats its objects with IPython's own formatter, and the caller publishes that.
"""

import base64
import builtins
import functools
import importlib
import importlib.util
import json
import numbers
import sys
import uuid
from typing import Any

from gpupool._protocol.messages import Displayed
from gpupool._worker.after_import import after_import
from gpupool._worker.output.sender import Sender

_INLINE = "matplotlib_inline.backend_inline"
# It names an object of this process, which the page cannot reach.
_WIDGET = "application/vnd.jupyter.widget-view+json"


def install(sender: Sender, is_remote: bool) -> None:
    """Nothing is imported until a task displays something."""
    displays = _Displays(sender)
    vars(builtins)["display"] = _display_as_builtin
    for name in ("IPython.core.display_functions", "IPython.display"):
        after_import(name, displays.replace_in)
    after_import(_INLINE, functools.partial(_close_figures_with_their_task, sender))
    if is_remote:  # elsewhere the kernel's choice comes with its environment
        after_import("matplotlib", _plot_inline)


def _display_as_builtin(*objects: object, **options: Any) -> Any:
    return importlib.import_module("IPython.display").display(*objects, **options)


class _Displays:
    """Its public methods stand in for IPython's functions of the same names."""

    def __init__(self, sender: Sender) -> None:
        self._sender = sender

    def replace_in(self, module: Any) -> None:
        for method in (self.display, self.publish_display_data, self.clear_output):
            real = getattr(module, method.__name__)
            setattr(module, method.__name__, functools.wraps(real)(functools.partial(method)))

    @functools.cached_property
    def _formatter(self) -> Any:
        formatter = importlib.import_module("IPython.core.formatters").DisplayFormatter()
        print_figure = importlib.import_module("IPython.core.pylabtools").print_figure
        formatter.formatters["image/png"].for_type_by_name("matplotlib.figure", "Figure", print_figure)
        return formatter

    def display(
        self,
        *objects: Any,
        include: Any = None,
        exclude: Any = None,
        metadata: dict[str, Any] | None = None,
        transient: dict[str, Any] | None = None,
        display_id: str | bool | None = None,
        raw: bool = False,
        clear: bool = False,
        update: bool = False,
    ) -> Any:
        if display_id:
            display_id = uuid.uuid4().hex if display_id is True else display_id
            transient = {**(transient or {}), "display_id": display_id}
            if not objects:  # an empty place, to be updated
                self.publish_display_data({}, transient=transient)
        if clear:
            self.clear_output(wait=True)
        for one in objects:
            data, its_metadata = (one, {}) if raw else self._formatter.format(one, include=include, exclude=exclude)
            if data:  # or it has displayed itself
                self.publish_display_data(data, its_metadata | (metadata or {}), transient=transient, update=update)
        return sys.modules["IPython.display"].DisplayHandle(display_id) if display_id else None

    def publish_display_data(self, data: dict[str, Any], metadata: Any = None, **options: Any) -> None:
        if self._sender.is_in_fork:
            print(data.get("text/plain", ""))
            return
        data = {kind: value for kind, value in data.items() if kind != _WIDGET}
        given = {name: value for name, value in options.items() if value}
        self._send(False, {"data": data, "metadata": metadata, **given})

    def clear_output(self, wait: bool = False) -> None:
        if not self._sender.is_in_fork:
            self._send(True, {"wait": wait})

    def _send(self, clears: bool, arguments: dict[str, Any]) -> None:
        text = json.dumps(arguments, default=_for_json)
        self._sender.wait_while_held()
        self._sender.end_lines()
        self._sender.send(Displayed(self._sender.ticket, clears, text))


def _for_json(value: Any) -> object:
    if isinstance(value, bytes):
        return base64.b64encode(value).decode()
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    return value.tolist() if hasattr(value, "tolist") else str(value)


def _close_figures_with_their_task(sender: Sender, inline: Any) -> None:
    """Or the next task would draw on a figure that this one never showed."""
    real = inline.new_figure_manager_given_figure

    def close(figure: object) -> None:
        sys.modules["matplotlib.pyplot"].close(figure)

    def new_manager(number: int, figure: object) -> Any:
        sender.endings[_INLINE, number] = functools.partial(close, figure)
        return real(number, figure)

    inline.new_figure_manager_given_figure = new_manager


def _plot_inline(matplotlib: Any) -> None:
    if importlib.util.find_spec("matplotlib_inline"):
        matplotlib.rcParams["backend"] = f"module://{_INLINE}"
