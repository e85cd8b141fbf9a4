"""Back-pressure on output: a flag by which a caller whose streams are blocked has a worker's prints wait."""

import ctypes
from typing import NamedTuple

from gpupool._protocol.status_page import StatusPage
from gpupool._protocol.wire_format import message


@message
class HoldOutput(NamedTuple):
    """To a cluster's node, which sets its worker's flag."""

    is_on: bool


def flag_of(status_page: StatusPage) -> ctypes.c_bool:
    """The last byte of a local worker's page. The caller writes it, and the worker reads it."""
    segment = status_page.segment
    return ctypes.c_bool.from_address(segment.address + segment.size - 1)
