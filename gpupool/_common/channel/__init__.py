"""How processes on one machine talk and wait: sockets and poll on POSIX, named pipes and handles on Windows."""

import sys

from gpupool._common.channel.frames import Channel, Conduit
from gpupool._common.channel.kinds import READ, WRITE

if sys.platform == "win32":
    from gpupool._common.channel.windows import LOOPBACK, Bell, Pipe, Selector, Source, Stream, pair, pipe
    from gpupool._common.channel.windows_doors import Door, Listener, connect, watch
else:
    from gpupool._common.channel.posix import LOOPBACK, Bell, Pipe, Selector, Source, Stream, pair, pipe
    from gpupool._common.channel.posix_doors import Door, Listener, connect, watch

__all__ = [
    "LOOPBACK", "READ", "WRITE", "Bell", "Channel", "Conduit", "Door", "Listener", "Pipe", "Selector", "Source",
    "Stream", "connect", "pair", "pipe", "watch",
]  # fmt: skip
