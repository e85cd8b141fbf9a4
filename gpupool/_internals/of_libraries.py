"""Private names of other libraries. They have run on cloudpickle 3.0 and 3.1, NumPy 1.24 and 2, and Triton 3.6."""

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
