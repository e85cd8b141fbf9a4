"""A slice of Arrow data travels alone."""

import pytest

from gpupool._serialize.pickler import PickledValue

pa = pytest.importorskip("pyarrow")

ROWS = range(20_000)
COLUMNS = {
    "numbers": lambda: pa.array([row or None for row in ROWS]),
    "flags": lambda: pa.array([row % 3 == 0 for row in range(2_000_000)]),
    "text": lambda: pa.array([f"the text of row {row}" for row in ROWS]),
    "views": lambda: COLUMNS["text"]().cast(pa.string_view()),
    "lists": lambda: pa.array([[row, row] for row in ROWS]),
    "structs": lambda: pa.array([{"id": row, "words": [str(row)]} for row in ROWS]),
    "categories": lambda: pa.array([str(row % 3) for row in ROWS]).dictionary_encode(),
    "tensors": lambda: pa.array([[row] * 4 for row in ROWS], pa.list_(pa.int64(), 4)).cast(
        pa.fixed_shape_tensor(pa.int64(), [2, 2])
    ),
}
HOLDERS = {
    "array": lambda column: column,
    "chunked": lambda column: pa.chunked_array([column[:1030], column[1030:]]),
    "batch": lambda column: pa.record_batch({"a": column}, metadata={"kept": "yes"}),
    "table": lambda column: pa.table({"a": column}, metadata={"kept": "yes"}),
}


def size(value):
    return len(PickledValue(value, "it").data)


@pytest.mark.parametrize("column", COLUMNS)
def test_a_slice_is_small_and_equal(solo, column):
    whole = COLUMNS[column]()
    for name, hold in HOLDERS.items():
        part = hold(whole).slice(1001, 64)
        assert size(part) < 6000, name
        got = solo.submit(lambda part: part, part).result()
        assert got.equals(part), name
        assert not hasattr(part, "schema") or got.schema.metadata == {b"kept": b"yes"}


def test_a_slice_that_a_task_returns_is_small(solo):
    assert solo.submit(lambda: pa.array(range(100_000))[5:8]).result().get_total_buffer_size() < 1000


def test_rows_of_a_dataframe_with_arrow_columns(solo):
    pd = pytest.importorskip("pandas")
    text = COLUMNS["text"]().to_pylist()
    frame = pd.DataFrame({"text": pd.array(text, "string[pyarrow]"), "id": pd.array(ROWS, "int64[pyarrow]")}, text)
    part = frame.iloc[1001:1065]
    assert size(part) < 10_000
    pd.testing.assert_frame_equal(solo.submit(lambda part: part, part).result(), part)
