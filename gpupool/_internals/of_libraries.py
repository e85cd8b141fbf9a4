"""Private names of other libraries.

They have run on cloudpickle 3.0 and 3.1, NumPy 1.24 and 2, Triton 3.6, transformers 5.17 and 5.27, accelerate 1.16,
Lightning 2 and pydantic 2.14.
"""

import re
import sys
from typing import Any

import numpy as np
from cloudpickle.cloudpickle import _dynamic_class_reduce

# Gives pickle's six-part reduction of a class, by value.
reduce_class = _dynamic_class_reduce
# The generator behind the functions of `numpy.random`, and how to import it.
NUMPY_RANDOM = np.random.mtrand._rand
NUMPY_RANDOM_NAME = "numpy.random.mtrand", "_rand"

# A Triton kernel's attributes that its first launch sets: how to make what some held before it, and the others.
TRITON_UNTIL_LAUNCH: dict[str, type] = {"hash": type(None), "binder": type(None), "used_global_vals": dict}
TRITON_FROM_LAUNCH = frozenset({"CompiledKernel", "compile", "ASTSource", "make_backend"})

# In the command lines of processes that are started once, for all later use: by `multiprocessing` and loky, by torch
# for shared tensors and for `torch.compile`, and by Weights & Biases.
HELPER_COMMAND = re.compile(r"\.resource_tracker import main|torch_shm_manager|_inductor.compile_worker|wandb-core")

# The modules, the class and the method by which Lightning starts its other ranks, each as a new run of the script.
LIGHTNING_LAUNCHER_MODULES = [
    f"{package}.strategies.launchers.subprocess_script"
    for package in ("lightning.pytorch", "pytorch_lightning", "lightning.fabric", "lightning_fabric")
]
LIGHTNING_LAUNCH = "_SubprocessScriptLauncher", "_call_children_scripts"


def register_recordable_outputs(model_class: Any) -> None:
    """Tell transformers which of a model's layers give its hidden states and attentions, as its `__init__` does."""
    registry = vars(sys.modules["transformers.modeling_utils"]).get("_CAN_RECORD_REGISTRY")
    if isinstance(registry, dict):
        dict.__setitem__(registry, str(model_class), getattr(model_class, "_can_record_outputs", None))


def accelerate_states() -> list[dict[str, Any]]:
    """The dicts that all instances of each of accelerate's singletons share. There are none until it is imported."""
    module = sys.modules.get("accelerate.state")
    names = "PartialState", "AcceleratorState", "GradientState"
    return [] if module is None else [getattr(module, name)._shared_state for name in names]


# pydantic keeps the variables around a definition, for hints that it could not yet resolve. Those may be a script's
# every global or a function's every local, with the pool among them, and a complete definition has no use for them.


def drop_pydantic_scope(class_members: dict[str, Any]) -> None:
    if class_members.get("__pydantic_complete__") and class_members.get("__pydantic_parent_namespace__"):
        class_members["__pydantic_parent_namespace__"] = None


def reduce_validated_call(wrapper: Any) -> Any:
    """For the object behind a function that `pydantic.validate_call` has decorated."""
    if not getattr(wrapper, "__pydantic_complete__", False):
        return NotImplemented
    make, arguments, (attributes, slots), *_ = wrapper.__reduce_ex__(5)
    return make, arguments, (attributes, {**slots, "ns_resolver": None, "config_wrapper": None})
