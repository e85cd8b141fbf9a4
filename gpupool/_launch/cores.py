"""Choosing the cores that each worker keeps to, on a machine with several NUMA nodes."""

from collections.abc import Sequence

from gpupool._launch.devices import Placement
from gpupool._os import affinity


def choose_cores(places: Sequence[Placement], share: int) -> list[tuple[int, ...]]:
    """By rank: the allowed cores nearest to the worker's GPUs, among which it can have its whole `share` of cores.

    So being near costs a worker no cores. The only worker of a pool, whose share is all of them, runs anywhere.
    """
    allowed = affinity.allowed()
    around = {place: _neighbourhoods(place) for place in set(places)}
    homes = [around[place][0] for place in places if around[place]]

    def choose(place: Placement) -> set[int]:
        for cores in around[place]:
            neighbours = sum(not home.isdisjoint(cores) for home in homes)
            if len(cores & allowed) >= share * neighbours:
                return cores & allowed
        return allowed

    return [tuple(sorted(choose(place))) for place in places]


def _neighbourhoods(place: Placement) -> list[set[int]]:
    """Those of all its GPUs together. A node that has only memory gives none."""
    of_each = [affinity.neighbourhoods(gpu.identity.bus_id) for gpu in place.gpus]
    joined = [set[int]().union(*level) for level in zip(*of_each, strict=False)]
    return [cores for cores in joined if cores]
