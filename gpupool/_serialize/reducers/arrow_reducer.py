"""A slice of an Arrow array travels without the rest of its buffers, which Arrow's own pickle takes whole.

Tables, batches, chunked arrays and pandas' columns all pickle as their arrays.
"""

import sys
from typing import Any

# Less than this is not worth a copy.
_LEAST_WASTE = 1024
_WITHOUT_VIEWS = {"string_view": "large_string", "binary_view": "large_binary"}


def reduce_array(array: Any) -> Any:
    arrow = sys.modules["pyarrow"]
    whole = array.get_total_buffer_size()
    if whole < _LEAST_WASTE or not getattr(array, "is_cpu", True):
        return NotImplemented
    if plain := _WITHOUT_VIEWS.get(str(array.type)):
        # Any copy of views still points into all the text.
        compact = array.cast(plain).cast(array.type)
    elif whole - _own_bytes(array) < _LEAST_WASTE:
        return NotImplemented
    else:
        compact = arrow.concat_arrays([array])
    return compact.__reduce__() if compact.get_total_buffer_size() < whole else NotImplemented


def _own_bytes(array: Any) -> int:
    try:
        return int(array.nbytes)
    except (TypeError, NotImplementedError):  # Arrow cannot count those of some nested types
        return 0
