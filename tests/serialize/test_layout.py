import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from gpupool._serialize.layout import lay_out

SIDE = 512
MATRIX = np.arange(SIDE * SIDE, dtype=np.float32).reshape(SIDE, SIDE)
ROW = SIDE * 4


@pytest.mark.parametrize("matrix", [MATRIX, torch.from_numpy(MATRIX)], ids=["array", "tensor"])
@pytest.mark.parametrize(
    ("views", "sizes"),
    [
        pytest.param(lambda m: [m[3]], [ROW], id="a row"),
        pytest.param(lambda m: [m[:, 3]], [ROW], id="a column"),
        pytest.param(lambda m: [m[:8, :].T], [8 * ROW], id="transposed"),
        pytest.param(lambda m: [m[:0]], [0], id="empty"),
        pytest.param(lambda m: [m[0], m[-1]], [ROW, ROW], id="far apart"),
        pytest.param(lambda m: [m[:, 0], m[:, 1]], [ROW, ROW], id="interleaved"),
        pytest.param(lambda m: [m[2:6], m[:4]], [6 * ROW], id="overlapping"),
    ],
)
def test_only_the_bytes_of_the_views_travel(matrix, views, sizes):
    assert [len(span.read()) for span in lay_out(views(matrix))[1]] == sizes


def test_a_broadcast_travels_once():
    column = torch.from_numpy(MATRIX)[:, :1].expand(SIDE, 1000)
    assert [span.nbytes for span in lay_out([column])[1]] == [ROW]


slices = st.builds(slice, st.none() | st.integers(0, SIDE - 1), st.none(), st.sampled_from([1, 2, 100, -1, -100]))


@given(st.lists(st.tuples(slices, slices, st.booleans()), min_size=1, max_size=3))
def test_views_can_be_rebuilt_and_those_that_alias_still_do(cuts):
    views = [(MATRIX.T if transposed else MATRIX)[rows, columns] for rows, columns, transposed in cuts]
    specs, spans = lay_out(views)
    buffers = [span.read() for span in spans]
    copies = [np.ndarray(shape, "f4", buffers[index], offset, strides) for index, offset, shape, strides, *_ in specs]
    for view, copy in zip(views, copies, strict=True):
        assert np.array_equal(view, copy)
        assert np.shares_memory(copy, copies[0]) == np.shares_memory(view, views[0])


def test_a_span_goes_to_the_device_if_any_tensor_in_it_does():
    matrix = torch.from_numpy(MATRIX)
    moving = [matrix[0], matrix[10:, 0]]
    overlapping, elsewhere, interleaved = matrix[:2], matrix[5], matrix[10:, 1]
    specs, spans = lay_out([*moving, overlapping, elsewhere, interleaved, MATRIX[0]], set(map(id, moving)))
    assert [spans[spec.buffer].on_device for spec in specs] == [True, True, True, False, False, False]
    assert [lay_out([matrix], ids)[1][0].on_device for ids in ({id(matrix)}, ())] == [True, False]
