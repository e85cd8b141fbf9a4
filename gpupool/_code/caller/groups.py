"""Finding the values that share mutable objects, and so must be pickled together."""

from typing import NamedTuple

from gpupool._code.caller.pickler import MutableIds


class Group(NamedTuple):
    """Values that are connected by the mutable objects that they share."""

    indices: list[int]
    # Whether any two have a tensor's or an array's memory in common.
    shares_storage: bool


def connected_groups(all_ids: list[MutableIds]) -> list[Group]:
    """In the order of their last members."""
    # A union-find: each value leads to a later one of its group, or to itself.
    later = list(range(len(all_ids)))

    def last_of_group(index: int) -> int:
        while later[index] != index:
            later[index] = later[later[index]]
            index = later[index]
        return index

    def join(index: int, ids: set[int], holders: dict[int, int]) -> bool:
        """`holders` has a value that holds each id so far. Returns whether any was there."""
        others = {holders[id] for id in holders.keys() & ids}
        for other in others:
            later[last_of_group(other)] = index
        holders.update(dict.fromkeys(ids, index))
        return bool(others)

    object_holders: dict[int, int] = {}
    storage_holders: dict[int, int] = {}
    sharing_storage = set()
    for index, ids in enumerate(all_ids):
        join(index, ids.objects, object_holders)
        if join(index, ids.storages, storage_holders):
            sharing_storage.add(index)
    members: dict[int, list[int]] = {}
    for index in range(len(all_ids)):
        members.setdefault(last_of_group(index), []).append(index)
    return [Group(indices, not sharing_storage.isdisjoint(indices)) for _, indices in sorted(members.items())]
