"""`with ex.trace(path):`"""

import contextlib
import functools
import os
from collections.abc import Iterator

from gpupool._pool.pool import Pool
from gpupool._pool.supervisor import Supervisor
from gpupool._protocol.messages import Trace

_SECONDS_FOR_LAST_COPIES = 2.0


def _switch_off(supervisor: Supervisor) -> None:
    supervisor.tracing = False
    supervisor.broadcast(Trace(False))
    # A worker that is busy or starting would keep us waiting, and has reported all that it has finished.
    idle = {rank for rank, link in supervisor.links.items() if not link.tasks and link.process.status_page.started}
    supervisor.trace_buffer.expect(idle)


def _switch_on(supervisor: Supervisor) -> None:
    supervisor.tracing = True
    supervisor.broadcast(Trace(True))


@contextlib.contextmanager
def trace(pool: Pool, path: str | os.PathLike[str]) -> Iterator[None]:
    pool.check_open()
    supervisor, trace_buffer = pool.supervisor, pool.supervisor.trace_buffer
    trace_buffer.begin()
    try:
        with open(path, "w", encoding="utf-8") as file:  # now, so that a bad path does not cost the run
            supervisor.mailbox.post(functools.partial(_switch_on, supervisor))
            try:
                yield
            finally:
                if supervisor.mailbox.post(functools.partial(_switch_off, supervisor)):
                    trace_buffer.complete.wait(_SECONDS_FOR_LAST_COPIES)
                trace_buffer.write(file, [slot.device for slot in supervisor.scheduler.slots])
    finally:
        trace_buffer.is_on = False
