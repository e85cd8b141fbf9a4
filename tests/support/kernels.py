"""A real Jupyter kernel, reached through sockets in a folder of its own, or on Windows through the loopback."""

import asyncio
import collections
import contextlib
import dataclasses
import tempfile
import textwrap

import pytest

from tests.support.forms import WINDOWS
from tests.support.gates import PATIENCE
from tests.support.scripts import environment


@dataclasses.dataclass
class Cell:
    """What the notebook would show under one cell. Late output is still added."""

    stdout: str = ""
    stderr: str = ""
    shown: dict = dataclasses.field(default_factory=dict)
    error: str | None = None
    traceback: str = ""
    # All of the text, in the order of its arrival.
    text: str = ""
    # The kind and content of each message that displays, updates or clears.
    displays: list = dataclasses.field(default_factory=list)
    done: bool = False

    def add(self, kind, content):
        if kind in ("display_data", "update_display_data", "clear_output"):
            self.displays.append((kind, content))
        if kind == "stream":
            setattr(self, content["name"], getattr(self, content["name"]) + content["text"])
            self.text += content["text"]
        elif kind in ("execute_result", "display_data"):
            self.shown = content["data"]
            self.text += self.shown.get("text/plain", "")
        elif kind == "error":
            self.error, self.traceback = content["ename"], "\n".join(content["traceback"])
        elif kind == "status":
            self.done |= content["execution_state"] == "idle"


class Kernel:
    def __init__(self, manager, client, wait):
        self._manager, self._client, self._wait = manager, client, wait
        self._cells = collections.defaultdict(Cell)

    def start(self, source):
        return self._cells[self._client.execute(textwrap.dedent(source).strip(), stop_on_error=False)]

    def read_until(self, condition):
        while not condition():
            message = self._wait(self._client.get_iopub_msg(timeout=PATIENCE))
            self._cells[message["parent_header"].get("msg_id")].add(message["msg_type"], message["content"])

    def finish(self, cell, error=None):
        self.read_until(lambda: cell.done)
        assert cell.error == error, cell.traceback
        return cell

    def run(self, source, error=None):
        return self.finish(self.start(source), error)

    def value(self, source):
        """The `repr` of the cell's last expression."""
        return self.run(source).shown["text/plain"]

    def interrupt(self):
        self._wait(self._manager.interrupt_kernel())

    def restart(self):
        self._wait(self._manager.restart_kernel())
        self._wait(self._client.wait_for_ready(PATIENCE))


@contextlib.contextmanager
def running_kernel(folder):
    pytest.importorskip("ipykernel")
    jupyter = pytest.importorskip("jupyter_client")
    # Jupyter's blocking classes never close their event loop, and a socket's path must be short.
    with contextlib.closing(asyncio.SelectorEventLoop()) as loop, tempfile.TemporaryDirectory() as private:
        wait = loop.run_until_complete
        manager = jupyter.AsyncKernelManager(
            **({"ip": "127.0.0.1"} if WINDOWS else {"transport": "ipc", "ip": f"{private}/socket"}),
            connection_file=f"{private}/kernel.json",
            kernel_spec_manager=jupyter.kernelspec.KernelSpecManager(kernel_dirs=[]),  # so: this interpreter
        )
        env = environment(IPYTHONDIR=private)
        env.pop("PYTEST_CURRENT_TEST", None)  # with it, ipykernel treats output differently
        wait(manager.start_kernel(cwd=str(folder), env=env))
        client = manager.client(context=manager.context)
        try:
            wait(_connect(client))
            kernel = Kernel(manager, client, wait)
            kernel.run("%colors nocolor")
            yield kernel
        finally:
            client.stop_channels()
            wait(manager.shutdown_kernel(now=True))


async def _connect(client):
    client.start_channels(hb=False)
    await client.wait_for_ready(PATIENCE)
