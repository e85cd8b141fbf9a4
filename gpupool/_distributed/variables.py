"""The environment variables that tell a process, and the libraries in it, of its place in a group."""

from gpupool._os import ipc

LOCALHOST = "127.0.0.1"
# Another launcher's account of the caller, which is not true of a rank. Lightning may believe Slurm's over all others,
# and accelerate those of MPI, which `srun` sets too.
OF_OTHER_LAUNCHERS = frozenset(
    {"SLURM_LOCALID", "SLURM_NODEID", "SLURM_NPROCS", "SLURM_NTASKS", "SLURM_NTASKS_PER_NODE", "SLURM_PROCID"}
    | {"MV2_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE"}
)
# Without these, gloo and NCCL listen on the network.
ON_LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], ipc.LOOPBACK) if ipc.LOOPBACK else {}
# Or accelerate, and so Hugging Face's `Trainer`, would ignore a group that has no GPU and train a model in each rank.
ON_CPU = {"ACCELERATE_USE_CPU": "true"}


def of_place(rank: int, world_size: int, per_node: int) -> dict[str, str]:
    """`per_node` is how many ranks are told that they share a node, where each has a GPU by its local rank."""
    node, local_rank = divmod(rank, per_node)
    values = {
        "RANK": rank,
        "WORLD_SIZE": world_size,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": per_node,
        "NODE_RANK": node,
        "GROUP_RANK": node,
        "GROUP_WORLD_SIZE": world_size // per_node,
    }
    return {name: str(value) for name, value in values.items()}
