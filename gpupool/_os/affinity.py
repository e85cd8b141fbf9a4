"""Which cores a process may run on, and which are near a device. Only Linux says; elsewhere every set is empty."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Collection, Mapping
from pathlib import Path

from gpupool._os import platform

_SYS = Path("/sys")
# Under each of these, OpenMP binds threads to cores as it loads, starting from the first core in every process.
_BINDING_VARIABLES = "OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"
# Except with these values. Where the system cannot describe its cores, as under Wine, OpenMP aborts without "disabled".
_NOT_BINDING = "disabled", "none", "false"


def without_binding(environment: Mapping[str, str]) -> dict[str, str]:
    """A copy under which processes that run side by side do not all crowd onto the same cores."""
    return {
        name: value
        for name, value in environment.items()
        if name not in _BINDING_VARIABLES or value.lower() in _NOT_BINDING
    }


def _openmp_places() -> list[set[int]]:
    """The sets of cores that OpenMP binds threads to, if it is loaded and does. Together they are all that it found."""
    if not any(name in os.environ for name in _BINDING_VARIABLES):
        return []
    places = []
    with contextlib.suppress(AttributeError):
        openmp = platform.c_library()  # torch loads its own for all to see
        for place in range(openmp.omp_get_num_places()):
            cores = (ctypes.c_int * openmp.omp_get_place_num_procs(place))()
            openmp.omp_get_place_proc_ids(place, cores)
            places.append(set(cores))
    return places


def allowed() -> set[int]:
    """This thread's cores, or those that it had until importing torch bound it to one of OpenMP's places."""
    if sys.platform != "linux":
        return set()
    places = _openmp_places()
    cores = os.sched_getaffinity(0)
    return set[int]().union(*places) if cores in places else cores


def keep_to(cores: Collection[int]) -> None:
    """For this thread, and the threads and processes that it starts. Linux takes their new pages from the same node."""
    if sys.platform == "linux" and cores:
        with contextlib.suppress(OSError):  # the container has since been given other cores
            os.sched_setaffinity(0, cores)


def _read_list(path: Path) -> list[int]:
    """Parse the kernel's "0-3,8"."""
    numbers: list[int] = []
    for part in filter(None, path.read_text().strip().split(",")):
        first, _, last = part.partition("-")
        numbers += range(int(first), int(last or first) + 1)
    return numbers


def neighbourhoods(bus_id: str) -> list[set[int]]:
    """Ever wider sets of cores round a PCI device: its NUMA node's, then with the next nearest nodes', up to all.

    There are none if the system does not say, as in most virtual machines.
    """
    nodes = _SYS / "devices/system/node"
    try:
        own = int((_SYS / "bus/pci/devices" / bus_id / "numa_node").read_text())
        distances = list(map(int, (nodes / f"node{own}/distance").read_text().split()))
        cores = [_read_list(nodes / f"node{node}/cpulist") for node in _read_list(nodes / "online")]
        by_node = list(zip(distances, cores, strict=True))
    except (OSError, ValueError):
        return []
    limits = sorted(set(distances))
    return [{core for distance, cores in by_node if distance <= limit for core in cores} for limit in limits]
