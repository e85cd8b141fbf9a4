"""Asking NVIDIA's driver which GPUs a process sees.

The caller runs this file as a program, in a throwaway process, so it imports nothing of gpupool's. A worker asks the
same question of itself, and the two answers must agree.
"""

import ctypes
import json
import sys
import uuid
from typing import Any, NamedTuple


class Identity(NamedTuple):
    """What tells one GPU from another, however they are numbered. An empty field is unknown."""

    # Its own UUID and its card's, which differ only for a MIG instance.
    uuid: str = ""
    card: str = ""
    # Its address on the PCI bus, as in "0000:3b:00.0".
    bus_id: str = ""

    @property
    def is_mig(self) -> bool:
        return self.uuid != self.card


def _uuid(function: Any, index: int) -> str:
    raw = ctypes.create_string_buffer(16)
    return "" if function(raw, index) else str(uuid.UUID(bytes=raw.raw))


def identify_all(driver: Any) -> list[Identity]:
    """In CUDA's order, from a driver that has been initialised."""
    count = ctypes.c_int()
    driver.cuDeviceGetCount(ctypes.byref(count))
    found = []
    for index in range(count.value):
        card = _uuid(driver.cuDeviceGetUuid, index)
        own = _uuid(getattr(driver, "cuDeviceGetUuid_v2", driver.cuDeviceGetUuid), index)
        bus_id = ctypes.create_string_buffer(32)
        driver.cuDeviceGetPCIBusId(bus_id, len(bus_id), index)
        found.append(Identity(own, card, bus_id.value.decode(errors="replace").lower()))
    return found


def main(library: str, cuda_major_version: str) -> None:
    """Print them as JSON. There are none if the driver fails, or is too old for that version of CUDA."""
    driver = ctypes.CDLL(library)
    version = ctypes.c_int()
    has_failed = driver.cuInit(0) or driver.cuDriverGetVersion(ctypes.byref(version))
    suits = not has_failed and version.value // 1000 >= int(cuda_major_version)
    print(json.dumps(identify_all(driver) if suits else []))


if __name__ == "__main__":
    main(*sys.argv[1:])
