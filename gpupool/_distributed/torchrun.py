"""What each process of an `options(ranks=n)` is told: all that `torchrun` would tell it, and which GPUs it sees."""

import uuid
from typing import NamedTuple

from gpupool._distributed import variables
from gpupool._protocol.messages import Setup

_CUDA = "CUDA_VISIBLE_DEVICES"
_HIP = "HIP_VISIBLE_DEVICES"


class Tries(NamedTuple):
    """How often the group has been retried, and how often it still may be."""

    made: int
    left: int


def setups_for(workers: list[Setup], port: int, tries: Tries) -> list[Setup]:
    """By rank, the first messages of the processes that take these workers' places. `port` is the store's."""
    size = len(workers)
    run_id = uuid.uuid4().hex
    gpus = [entry for one in workers if one.gpu_uuids for entry in one.environment[_CUDA].split(",")]
    has_mig = any(entry.startswith("MIG-") for entry in gpus)
    share_a_gpu = len(set(gpus)) < len(gpus) or has_mig  # instances may be of one card
    # Only then can `cuda:LOCAL_RANK` be each rank's own GPU. A process cannot use two MIG instances.
    have_one_each = len(gpus) == size and not share_a_gpu and all(one.gpu_uuids for one in workers)
    is_one_node = not gpus or have_one_each
    per_node = size if is_one_node else 1
    common = _of_the_job(size, port, run_id, tries) | variables.ON_LOOPBACK
    if not gpus:
        common |= variables.ON_CPU
    elif is_one_node:
        common[_CUDA] = ",".join(gpus)
        if workers[0].environment.get(_HIP) == workers[0].environment[_CUDA]:
            common[_HIP] = common[_CUDA]
    setups = []
    for rank, worker in enumerate(workers):
        environment = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"} | _without_other_launchers(worker.environment)
        environment |= common | variables.of_place(rank, size, per_node) | {"ROLE_RANK": str(rank)}
        if share_a_gpu:  # NCCL refuses that, unless it takes the ranks for different machines and uses its sockets
            environment |= {"NCCL_HOSTID": f"gpupool-{run_id}-{rank}", "NCCL_IB_DISABLE": "1"}
        setup = worker._replace(environment=environment, rank=rank, world_size=size, is_in_group=True)
        if gpus and is_one_node:
            setup = setup._replace(gpu_uuids=tuple(one.gpu_uuids[0] for one in workers), own_gpu=rank)
        setups.append(setup)
    return setups


def _without_other_launchers(environment: dict[str, str]) -> dict[str, str]:
    return {name: value for name, value in environment.items() if name not in variables.OF_OTHER_LAUNCHERS}


def _of_the_job(size: int, port: int, run_id: str, tries: Tries) -> dict[str, str]:
    return {
        "MASTER_ADDR": variables.LOCALHOST,
        "MASTER_PORT": str(port),
        "ROLE_NAME": "default",
        "ROLE_WORLD_SIZE": str(size),
        "TORCHELASTIC_ERROR_FILE": "",
        "TORCHELASTIC_MAX_RESTARTS": str(tries.made + tries.left),
        "TORCHELASTIC_RESTART_COUNT": str(tries.made),
        "TORCHELASTIC_RUN_ID": run_id,
        # Rank 0 then connects to the store like the others, and does not listen.
        "TORCHELASTIC_USE_AGENT_STORE": "True",
    }
