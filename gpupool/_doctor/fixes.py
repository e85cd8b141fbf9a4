"""What a user can do about each problem."""

INSTALL_TORCH = "Install a build of torch that suits this GPU and its driver: https://pytorch.org/get-started/locally/"
MAKE_ROOM = "See who is using it with `nvidia-smi`, or leave it out with devices=[...]."
FREE_MEMORY = "Close other programs, or raise the container's memory limit."
CHECK_VISIBLE = "Unset that variable, or list in it only GPUs that `nvidia-smi -L` shows."
CHECK_DRIVER = (
    "Check that `nvidia-smi` works. After an update of the driver, reboot; in a container, start it with `--gpus all`."
)
CHECK_LINKS = (
    "Run again with NCCL_DEBUG=INFO. If NCCL_P2P_DISABLE=1 cures a sum, or a copy between GPUs is wrong, ask the "
    "administrator about ACS and the IOMMU. In a container, raise --shm-size."
)
CHECK_TORCH = "Check that `python -c 'import torch; print(torch.ones(1))'` works, and if not, reinstall torch."

# By a phrase of the error. The first that matches counts.
_FIXES = {
    "GPUPOOL_MAX_LOCKED": "Unset GPUPOOL_MAX_LOCKED, or set it to a number of bytes.",
    "built without CUDA": INSTALL_TORCH,
    "no kernel image": INSTALL_TORCH,
    "too old": "Update the GPU's driver, or install a build of torch for an older CUDA.",
    "busy or unavailable": f"The GPU may be in exclusive mode, which admits one process. {MAKE_ROOM}",
    "out of memory": MAKE_ROOM,
    "MemoryError": FREE_MEMORY,
    "Too many open files": "Raise the limit with `ulimit -n 4096`.",
    "_VISIBLE_DEVICES": CHECK_VISIBLE,
}


def for_error(cause: str, usual_fix: str) -> str:
    return next((fix for phrase, fix in _FIXES.items() if phrase in cause), usual_fix)
