"""Private names of cloudpickle, which have run on 3.0 and 3.1, and of NumPy, which have run on 1.24 and 2."""

import numpy as np
from cloudpickle.cloudpickle import _dynamic_class_reduce

# Gives pickle's six-part reduction of a class, by value.
reduce_class = _dynamic_class_reduce
# The generator behind the functions of `numpy.random`, and how to import it.
NUMPY_RANDOM = np.random.mtrand._rand
NUMPY_RANDOM_NAME = "numpy.random.mtrand", "_rand"
