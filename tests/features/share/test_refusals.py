"""What cannot be shared as writable is refused, since writes to it would be lost in silence."""

import numpy as np
import pytest
import torch

from gpupool import share

pytestmark = [pytest.mark.also_portable, pytest.mark.also_windows]


class Copying:
    def __init__(self):
        self.weight = torch.ones(2)

    def __deepcopy__(self, memo):
        return Copying()


@pytest.mark.parametrize(
    "odd", [Copying(), np.ma.ones(2), torch.eye(2).to_sparse()], ids=["copying", "masked", "sparse"]
)
def test_a_part_that_would_not_be_live_is_an_error(odd):
    with pytest.raises(TypeError, match="shared as writable"):
        share([torch.ones(2), odd], writable=True)
