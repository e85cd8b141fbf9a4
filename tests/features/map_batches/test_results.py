"""Each item gets what a plain loop would give it, in order, whatever the items, the rows and the output are."""

import collections
import dataclasses
import itertools
import os
import sys
import types
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch import nn

from gpupool import GPUPoolError, current_worker, share
from tests.support.tasks import LARGE, identity

pytestmark = pytest.mark.contract

Pair = collections.namedtuple("Pair", "left right")


def describe(batch):
    """For each row, the whole batch's shape."""
    return [tuple(batch.shape)] * len(batch)


@pytest.mark.smoke
@pytest.mark.parametrize("postprocess", [None, lambda item, row: (item, row)], ids=["rows", "postprocessed"])
def test_a_captured_model_gives_each_item_what_a_plain_loop_would(pool, postprocess):
    model, shift = nn.Linear(3, 2), torch.rand(3)

    def load(n):
        return shift.numpy() * n  # the same tensor is on the GPU for `fn`

    results = pool.map_batches(
        lambda x: model(x + shift), range(50), batch_size=8, preprocess=load, postprocess=postprocess
    )
    expected = [model(shift * n + shift).detach() for n in range(50)]
    torch.testing.assert_close(list(results), list(enumerate(expected)) if postprocess else expected)


def test_each_stage_runs_where_it_should(solo):
    def here():
        return os.getpid(), torch.get_num_threads(), os.environ["CUDA_VISIBLE_DEVICES"] in ("", "-1")

    def fn(batch):
        assert batch["n"].device.type == current_worker().device.type
        return [(before, os.getpid()) for before in batch["where"]]

    results = solo.map_batches(
        fn, range(4), preprocess=lambda n: {"n": n, "where": [*here()]}, postprocess=lambda n, row: (*row, here())
    )
    for before, worker, after in results:
        assert worker == solo.submit(os.getpid).result() not in (before[0], after[0], os.getpid())
        assert (*before[1:], *after[1:]) == (1, True, 1, True)


def test_batches_are_full_and_rows_of_other_shapes_go_into_others(solo):
    assert list(solo.map_batches(describe, range(10), batch_size=4)) == [(4,)] * 8 + [(2,)] * 2
    shapes = solo.map_batches(describe, [1, 2, 1, 1], preprocess=np.zeros)
    assert list(shapes) == [(3, 1), (1, 2), (3, 1), (3, 1)]


def test_rows_are_stacked_by_their_nesting_and_arrays_become_tensors(solo):
    def row(n):
        big_endian = np.full(2, n, ">i2")
        return collections.UserDict(pair=Pair(n, n / 2), text=str(n), arrays=(big_endian, np.float32(n)), many=[n])

    def fn(batch):
        assert (type(batch), type(batch["pair"]), batch["text"], batch["many"]) == (dict, Pair, ["0", "1"], [[0], [1]])
        dtypes = [column.dtype for column in (*batch["pair"], *batch["arrays"])]
        assert dtypes == [torch.int64, torch.float64, torch.int16, torch.float32]
        return {"pair": batch["pair"], "text": batch["text"], "array": batch["arrays"][0].cpu().numpy()}

    _, second = solo.map_batches(fn, range(2), preprocess=row)
    assert (second["pair"], second["text"], second["array"].tolist()) == (Pair(1, 0.5), "1", [1, 1])


@pytest.mark.parametrize("size", [3, LARGE])
@pytest.mark.parametrize("postprocess", [None, lambda item, row: row], ids=["rows", "postprocessed"])
def test_each_result_has_only_its_own_bytes(solo, size, postprocess):
    results = solo.map_batches(
        torch.neg, range(9), batch_size=4, preprocess=lambda n: torch.full((size,), n), postprocess=postprocess
    )
    for n, result in enumerate(list(results)):
        assert (result.unique().tolist(), result.untyped_storage().nbytes()) == ([-n], result.nbytes)


@settings(max_examples=15)
@given(
    rows=st.lists(st.lists(st.integers(1, 9), max_size=6), max_size=40),
    batch_size=st.integers(1, 5),
    kind=st.sampled_from([list, lambda row: np.array(row, np.int32), lambda row: torch.tensor(row, dtype=torch.int16)]),
)
def test_padding_adds_only_its_value_after_each_row(pool, rows, batch_size, kind):
    results = pool.map_batches(identity, rows, batch_size=batch_size, preprocess=kind, pad=-1)
    for row, result in zip(rows, results, strict=True):
        assert result.tolist() == row + [-1] * (len(result) - len(row))


def test_padding_batches_like_lengths_together_with_a_value_for_each_field(solo):
    results = solo.map_batches(
        identity, [1, 5, 2, 6], batch_size=2, preprocess=lambda n: {"ids": [7] * n, "mask": [1] * n}, pad={"ids": 9}
    )
    got = [(row["ids"].tolist(), row["mask"].tolist()) for row in results]
    assert got[:2] == [([7, 9], [1, 0]), ([7] * 5 + [9], [1] * 5 + [0])]


def test_a_pad_value_that_the_dtype_cannot_hold_is_an_error(solo):
    with pytest.raises(ValueError, match="cannot pad uint8 with -1"):
        list(solo.map_batches(identity, [np.ones(1, np.uint8)], pad=-1))


@pytest.mark.parametrize("sort_by", [len, lambda text: len(text)], ids=["in the GPU worker", "in a CPU worker"])
def test_sort_by_batches_like_with_like(solo, sort_by):
    results = solo.map_batches(
        lambda batch: ["".join(batch)] * 2, ["aaa", "b", "cccc", "d"], batch_size=2, sort_by=sort_by
    )
    assert list(results) == ["aaacccc", "bd", "aaacccc", "bd"]


def test_a_scripts_classes_pass_from_each_stage_to_the_next(new_pool, cell):
    cell(
        """
        @dataclasses.dataclass
        class Item:
            n: int

        @dataclasses.dataclass
        class Batch:
            x: torch.Tensor
            def scaled(self):
                return self.x * SCALE

        @dataclasses.dataclass
        class Output:
            value: int
            def shifted(self):
                return Item(self.value + SHIFT)

        SCALE, SHIFT = 10, 1
        collate = lambda rows: Batch(torch.tensor([row.n for row in rows]))
        fn = lambda batch: [Output(value) for value in batch.scaled().tolist()]
        finish = lambda item, row: row.shifted()
        """,
        dataclasses=dataclasses,
        torch=torch,
    )
    items = map(cell.Item, range(5))
    results = new_pool().map_batches(cell.fn, items, batch_size=2, collate_fn=cell.collate, postprocess=cell.finish)
    assert list(results) == [cell.Item(10 * n + 1) for n in range(5)]


class Squares(torch.utils.data.Dataset):
    def __init__(self, data):
        self.data = data

    def __len__(self):
        return 5

    def __getitem__(self, index):
        assert current_worker().device.type == "cpu" and self.data.is_cpu
        return self.data[index] ** 2


def refilling():
    buffer = {"x": np.zeros(1)}
    for n in range(5):
        buffer["x"][0] = n * n
        yield buffer


SQUARES = [0, 1, 4, 9, 16]
SOURCES = {
    "a dataset": (lambda: Squares(torch.arange(LARGE)), int),
    "a shared dataset": (lambda: Squares(share(torch.arange(LARGE))), int),
    "a tensor": (lambda: torch.tensor(SQUARES), int),
    "large views of shared data": (lambda: share(torch.tensor(SQUARES).repeat(LARGE, 1).T.contiguous()), torch.max),
    "paths": (lambda: [Path("a", str(n)) for n in SQUARES], lambda path: int(path.name)),
    "a generator that refills its buffer": (refilling, lambda item: int(item["x"][0])),
    "a DataFrame": (lambda: pytest.importorskip("pandas").DataFrame({"x": SQUARES}), lambda row: row["x"]),
    "an Arrow table": (lambda: pytest.importorskip("pyarrow").table({"x": SQUARES}), lambda row: row["x"]),
    "an Arrow column": (lambda: pytest.importorskip("pyarrow").chunked_array([SQUARES]), int),
}


@pytest.mark.parametrize(("make", "preprocess"), SOURCES.values(), ids=SOURCES)
def test_every_kind_of_input(pool, make, preprocess):
    assert list(pool.map_batches(torch.Tensor.tolist, make(), batch_size=2, preprocess=preprocess)) == SQUARES


def test_postprocess_gets_a_datasets_item_and_not_its_index(solo):
    results = solo.map_batches(torch.neg, Squares(torch.arange(5)), postprocess=lambda item, row: int(item - row))
    assert list(results) == [2 * n for n in SQUARES]


def test_one_call_reads_another_on_one_worker(solo):
    inner = solo.map_batches(torch.neg, itertools.count(), batch_size=4, preprocess=int)
    outer = solo.map_batches(lambda x: (2 * x).tolist(), inner, batch_size=3, preprocess=int)
    assert list(itertools.islice(outer, 30)) == [-2 * n for n in range(30)]
    outer.close()
    inner.close()


def test_no_items(solo):
    assert list(solo.map_batches(identity, [], preprocess=int)) == []


@pytest.mark.parametrize("fn", [lambda x: x[1:], torch.sum, lambda x: None])
def test_the_wrong_number_of_rows_is_a_clear_error(solo, fn):
    with pytest.raises(GPUPoolError, match="for a batch of 4"):
        list(solo.map_batches(fn, range(4)))


def test_that_error_names_the_member_at_fault(solo):
    with pytest.raises(GPUPoolError, match=r"no rows, for a batch of 4, in its result\['more'\]\[1\]\. "):
        list(solo.map_batches(lambda x: {"logits": (x, x), "more": (x, x.sum())}, range(4)))


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        ({"items": "text"}, "one str"),
        ({"items": Path("photos")}, "iterdir"),
        ({"items": 3}, "items"),
        ({"fn": None}, "function"),
        ({"batch_size": 0}, "batch_size"),
        ({"cpu_workers": 0}, "cpu_workers"),
        ({"preprocess": "load"}, "preprocess"),
        ({"pad": True}, "pad"),
        ({"pad": {"ids": "0"}}, "pad"),
        ({"pad": 0, "collate_fn": list}, "collate_fn"),
        ({"max_errors": 1}, "return_exceptions"),
        ({"max_errors": -1, "return_exceptions": True}, "max_errors"),
        ({"checkpoint": True}, "checkpoint"),
    ],
)
def test_a_bad_argument_is_refused_at_the_call(solo, arguments, named):
    with pytest.raises((TypeError, ValueError), match=named):
        solo.map_batches(**{"fn": identity, "items": [1], **arguments})


@pytest.mark.parametrize("stage", ["preprocess", "collate_fn", "dataset", "postprocess"])
def test_a_stage_may_refill_what_it_has_returned(pool, stage):
    def refill(n, row=None, kept={}):  # noqa: B006
        array, tensor, numbers = kept.setdefault("buffers", (np.zeros(2), torch.zeros(2), [0]))
        array[:] = tensor[:] = numbers[0] = n
        return {"array": array[1:], "pair": (tensor, numbers)}

    class Refilling(torch.utils.data.Dataset):
        def __len__(self):
            return 5

        def __getitem__(self, index):
            return refill(index)

    options = {
        "preprocess": {"preprocess": refill},
        "collate_fn": {"preprocess": refill, "collate_fn": list},
        "dataset": {"preprocess": lambda item: 0, "postprocess": lambda item, row: item},
        "postprocess": {"postprocess": refill},
    }
    results = pool.map_batches(identity, Refilling() if stage == "dataset" else range(5), **options[stage])
    got = [(float(row["array"][0]), float(row["pair"][0][0]), row["pair"][1]) for row in results]
    assert got == [(n, n, [n]) for n in range(5)]


def test_items_and_results_that_refer_to_themselves_arrive_whole(pool):
    def family(*_):
        parent = {"children": []}
        parent["children"] += [{"parent": parent}, {"parent": parent}]
        return [parent]

    def is_whole(value):
        return value[0]["children"][1]["parent"] is value[0]

    assert list(pool.map_batches(lambda rows: list(map(is_whole, rows)), map(family, range(2)))) == [True, True]
    assert all(map(is_whole, pool.map_batches(identity, range(2), postprocess=family)))


def test_an_iterators_item_keeps_the_fields_that_its_tuple_does_not_show(pool):
    status = os.stat(__file__)
    assert list(pool.map_batches(identity, iter([status]), preprocess=lambda one: str(one.st_mtime_ns))) == [
        str(status.st_mtime_ns)
    ]


def test_a_stage_is_called_even_if_it_is_false(pool):
    class Cache(dict):
        def __call__(self, item, row=0):
            return item + int(row) + 1

    assert list(pool.map_batches(identity, [1, 2], preprocess=Cache(), postprocess=Cache())) == [4, 6]


def test_pad_that_names_no_field_is_an_error(pool):
    rows = [{"input_ids": [5]}, {"input_ids": [5, 6]}]
    with pytest.raises(ValueError, match=r"pad has values for \['input_id'\].*\['input_ids'\]"):
        list(pool.map_batches(identity, rows, pad={"input_id": 1}))
    first, _ = pool.map_batches(identity, rows, pad={"input_ids": 1, "labels": -100})
    assert first["input_ids"].tolist() == [5, 1]


@pytest.mark.parametrize("key", [None, np.ones(2)], ids=["None", "array"])
def test_a_key_that_cannot_be_sorted_fails_its_item(pool, key):
    results = list(pool.map_batches(describe, range(4), sort_by=lambda n: n or key, return_exceptions=True))
    assert isinstance(results[0], TypeError) and "sort_by returned" in str(results[0])
    assert results[1:] == [(3,)] * 3


def test_a_dict_of_splits_is_refused(pool, monkeypatch):
    splits = type("DatasetDict", (dict,), {})
    monkeypatch.setitem(sys.modules, "datasets", types.SimpleNamespace(DatasetDict=splits))
    with pytest.raises(TypeError, match=r"Pass one of its splits: \['train'\]"):
        pool.map_batches(identity, splits(train=[1]))
