"""What only a GPU shows of `stream`. Its other tests also use one where there is one."""

import pytest
import torch

pytestmark = pytest.mark.gpu

# 64 MiB of float32 takes far longer to cross the link than to overwrite.
HUGE = 2**24


def test_a_producer_may_overwrite_a_large_item_that_is_still_leaving_the_gpu(solo):
    def produce():
        buffer = torch.empty(HUGE, device="cuda")
        for number in range(6):
            yield buffer.fill_(number)

    extremes = [[edge.item() for edge in item.aminmax()] for item in solo.stream(produce, buffersize=4)]
    assert extremes == [[number] * 2 for number in range(6)]
