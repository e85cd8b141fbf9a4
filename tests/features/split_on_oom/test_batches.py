"""What `split_on_oom` cuts and joins. It needs no pool, so these run in this process, against the unsplit call."""

import collections
import dataclasses
import gc
import itertools
import types
import weakref

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from gpupool import split_on_oom
from gpupool._features.split_on_oom import splitter


@pytest.fixture(autouse=True, scope="module")
def quick_collections():
    """With torch imported a collection takes a tenth of a second, and these tests run out of memory very often."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(splitter, "gc", types.SimpleNamespace(collect=lambda: None))
        yield


class Device:
    """Has room for so much, and records what it was asked for."""

    def __init__(self, room=float("inf")):
        self.room = room
        self.asked = []

    def need(self, size):
        self.asked.append(size)
        if size > self.room:
            raise torch.OutOfMemoryError("full")


def rand(*shape):
    return torch.rand(*shape, dtype=torch.float64, generator=torch.Generator().manual_seed(next(SEEDS)))


SEEDS = itertools.count()


def split(function, room, *args, rows=None, **kwargs):
    """`function` takes `need` first. Returns what it gives on a small device, which the whole must not fit on."""
    device = Device(room)
    result = split_on_oom(types.MethodType(function, device.need), rows=rows)(*args, **kwargs)
    assert device.asked[0] > room
    return result


def assert_splits(function, room, *args, rows=None, **kwargs):
    expected = function(Device().need, *args, **kwargs)
    result = split(function, room, *args, rows=rows, **kwargs)
    assert type(result) is type(expected)
    torch.testing.assert_close(result, expected)


def refusal(function, room, *args, kind=torch.OutOfMemoryError):
    with pytest.raises(kind) as caught:
        split(function, room, *args)
    return caught.value.__notes__[-1]


def centre(need, clips):
    need(sum(clip.numel() for clip in clips))
    return [clip - clip.mean() for clip in clips]


@pytest.mark.parametrize("kind", [list, tuple])
@pytest.mark.parametrize("shape", [(40,), (1, 40), (6, 7), (4,), (8,)])
@pytest.mark.parametrize(("count", "fit"), [(2, 1), (3, 2), (8, 1), (8, 2), (8, 4)])
def test_equally_long_clips_are_cut_as_a_list(kind, shape, count, fit):
    clips = kind(rand(*shape) for _ in range(count))
    assert_splits(lambda need, clips: kind(centre(need, clips)), fit * clips[0].numel(), clips)


@pytest.mark.parametrize("room", [40, 100])
def test_the_function_sees_only_whole_clips(room):
    def embed(need, clips, labels):
        assert all(len(clip) == 40 for clip in clips)
        seen.extend(map(len, clips))
        return torch.stack(centre(need, clips))[:, :3] + torch.tensor(labels)[:, None]

    seen = []
    assert_splits(embed, room, [rand(40) for _ in range(9)], list(range(9)))
    assert set(seen) == {40}


def test_clips_of_any_length_and_samples_of_any_form_are_rows():
    assert_splits(centre, 30, [rand(length) for length in (10, 10, 25, 3, 10)])
    assert_splits(centre, 110, [rand(3, width) for width in (10, 25, 3, 10)])
    assert_splits(lambda need, pairs: centre(need, [a * n for a, n in pairs]), 20, [(rand(10), n) for n in range(6)])
    assert_splits(lambda need, rows: centre(need, [row["a"] for row in rows]), 20, [{"a": rand(10)} for _ in range(6)])
    assert_splits(lambda need, fade, clips: centre(need, [c * fade for c in clips]), 20, rand(10), list(rand(6, 10)))


@pytest.mark.parametrize("count", [1, 2, 6])
def test_a_clip_that_does_not_fit_is_not_cut_in_time(count):
    note = refusal(centre, 20, [rand(40) for _ in range(count)])
    assert "Cutting clips: one row does not fit" in note
    assert "rows=" in note


def test_clips_stacked_time_first_are_not_cut_in_time():
    note = refusal(lambda need, clips: torch.stack(centre(need, clips), dim=1), 80, list(rand(4, 40)))
    assert "result has 40 rows for a piece of 2" in note


def test_a_warm_up_with_zeros_does_not_decide_how_real_clips_are_cut():
    device = Device(40)
    function = split_on_oom(lambda clips: centre(device.need, clips))
    function([torch.zeros(40), torch.zeros(40)])
    clips = [rand(40).float(), rand(40).float()]
    torch.testing.assert_close(function(clips), centre(Device().need, clips))


def test_a_bad_clip_raises_its_own_error():
    def strict(need, clips):
        result = centre(need, clips)
        if any(len(clip) > 30 for clip in clips):
            raise ValueError("too long")
        return result

    assert "too long" in refusal(strict, 80, list(rand(4, 40)), kind=ValueError)


Pair = collections.namedtuple("Pair", "a b")


def unpacked(need, pair):
    a, b = pair
    need(len(a))
    return a.sum(dim=-1) + b.reshape(len(b), -1).sum(dim=-1)


def summed(need, members):
    need(sum(map(len, members)) // 2)
    return sum(members)


def against_the_first(need, members):
    need(sum(map(len, members)) // 2)
    return [member - members[0] for member in members]


@pytest.mark.parametrize("room", [2, 6])
@pytest.mark.parametrize("kind", [list, tuple, lambda members: Pair(*members)], ids=["list", "tuple", "named"])
def test_fields_are_cut_together(kind, room):
    assert_splits(unpacked, room, kind([rand(12, 3), torch.arange(12)]))
    assert_splits(unpacked, room, kind([rand(12, 3), rand(12, 5)]))
    for function in unpacked, summed, against_the_first:
        assert_splits(function, room, kind([rand(12, 3), rand(12, 3)]))


def test_where_only_one_row_fits_either_way_the_results_must_agree():
    assert_splits(unpacked, 1, [rand(12, 3), rand(12, 3)])
    assert_splits(lambda need, clips: need(sum(map(len, clips))) or [c * 2 for c in clips], 2, list(rand(2, 2, 9)))
    assert "cannot be tested" in refusal(centre, 18, list(rand(2, 2, 9)))


@pytest.mark.parametrize("bad", [0, 7])
def test_a_bad_row_among_fields_raises_its_own_error(bad):
    def strict(need, pair):
        result = unpacked(need, pair)
        if pair[0].isnan().any():
            raise ArithmeticError
        return result

    x = rand(8, 3)
    x[bad] = torch.nan
    with pytest.raises(ArithmeticError):
        split(strict, 2, [x, rand(8, 3)])


def test_an_argument_that_was_left_whole_is_cut_once_it_has_rows():
    @split_on_oom
    def label(x, names):
        Device(2).need(len(x))
        return [names[row % len(names)] for row in range(len(x))]

    assert label(rand(6), ["a"]) == ["a"] * 6
    assert label(rand(6), list("abcdef")) == list("abcdef")


def test_other_forms_of_fields():
    assert_splits(lambda need, batch: need(len(batch[0])) or batch[0] * 2, 4, [rand(12, 3)])
    assert_splits(summed, 20, list(rand(7, 12, 3)))
    assert_splits(lambda need, pair: need(len(pair[0])) or pair[0] @ pair[1], 4, [rand(12, 3), rand(3, 5)])
    assert_splits(lambda need, x, pair: x + unpacked(need, pair), 4, rand(12), [rand(12, 3), rand(12, 3)])
    assert_splits(lambda need, d: unpacked(need, d.values()), 4, {"a": rand(12, 3), "b": rand(12, 3)})


def test_a_random_function_gets_the_only_cut_that_it_runs_with():
    def noisy(need, pair):
        return unpacked(need, pair) + torch.rand(len(pair[0]))

    pair = [rand(12, 3) * 100, rand(12, 3) * 100]
    torch.testing.assert_close(split(noisy, 4, pair), unpacked(Device().need, pair), atol=1, rtol=0)


def test_a_random_function_that_runs_with_two_cuts_must_be_told():
    def noisy(need, clips):
        return [clip + torch.rand_like(clip) / 10 for clip in centre(need, clips)]

    clips = list(rand(6, 10))
    assert "rows=" in refusal(noisy, 30, clips)
    torch.testing.assert_close(split(noisy, 30, clips, rows="clips"), centre(Device().need, clips), atol=0.1, rtol=0)


@pytest.mark.parametrize("room", [2, 4])
@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (lambda x, w: x @ w, [(8, 8), (8, 8)]),
        (lambda x, w: x @ w.T, [(8, 8), (8, 8)]),
        (lambda x, w: x @ w.T, [(8, 3), (8, 3)]),
        (lambda x, w: (x @ w.T).amax(dim=1), [(8, 8), (8, 8)]),
        (lambda x, bias: x + bias, [(8, 8), (8,)]),
        (lambda x, mask: (x @ x.mT * mask).sum(dim=2), [(8, 8, 3), (8, 8)]),
        (lambda x, mask: x * mask, [(8, 8), (8, 8)]),
        (lambda x, w, y: x @ w + y[:, None], [(8, 8), (8, 8), (8,)]),
    ],
    ids=["weight", "transposed", "keys", "best key", "bias", "causal mask", "padding mask", "weight and labels"],
)
def test_a_weight_as_long_as_the_batch_is_left_whole(function, shapes, room):
    assert_splits(lambda need, x, *rest: need(len(x)) or function(x, *rest), room, *(rand(*s) for s in shapes))


def test_a_bias_is_not_broadcast_over_single_rows():
    assert "rows=" in refusal(lambda need, x, bias: need(len(x)) or x + bias, 1, rand(4, 4), rand(4))
    assert_splits(lambda need, x, bias: need(len(x)) or x + bias, 1, rand(4, 4), rand(4), rows="x")


@pytest.mark.parametrize("kind", [list, tuple])
def test_a_setting_as_long_as_the_batch_is_left_whole_and_names_are_cut(kind):
    assert_splits(lambda need, x, scales: need(len(x)) or x * sum(scales), 2, rand(4, 3), kind([1, 2, 3, 4]))
    names = kind("a" * length for length in range(6))
    assert_splits(lambda need, x, names: need(len(x)) or x + torch.tensor(list(map(len, names))), 2, rand(6), names)


def test_a_method_does_not_cut_its_instance_unless_that_is_the_batch():
    @dataclasses.dataclass
    class Model:
        weight: torch.Tensor

        @split_on_oom
        def best(self, x):
            Device(2).need(len(x))
            return (x @ self.weight.T).amax(dim=1)

        @split_on_oom
        def doubled(self):
            Device(2).need(len(self.weight))
            return self.weight * 2

    model = Model(rand(6, 3))
    for x in rand(6, 3), rand(9, 3):
        torch.testing.assert_close(model.best(x), (x @ model.weight.T).amax(dim=1))
    assert torch.equal(model.doubled(), model.weight * 2)


TEXTS = ["a", "bb", "ccc", "a b", "b", "c c c", "a a"]


def lengths(need, texts):
    need(len(texts))
    return [len(text) for text in texts]


def test_batches_without_arrays():
    assert_splits(lengths, 2, tuple(TEXTS))
    assert_splits(lengths, 1, [[1, 2], [3, 4], [5, 6]])
    assert_splits(lambda need, d: {"n": lengths(need, d["text"]), "id": d["id"]}, 2, {"text": TEXTS, "id": [*range(7)]})
    assert_splits(lambda need, pair: (lengths(need, pair[0]), pair[1]), 2, (TEXTS, [*range(7)]))
    assert_splits(lambda need, texts, bias: torch.tensor(lengths(need, texts))[:, None] + bias, 2, TEXTS, rand(5))
    assert_splits(lambda need, options, x: need(len(x)) or x * len(options), 2, TEXTS, rand(5))
    assert "No argument is" in refusal(lambda need, size: need(size), 2, 8)


@pytest.mark.parametrize("index", [None, list("gfedcba"), [0, 1, 0, 1, 0, 1, 0], np.arange(7.0)[::-1]])
def test_pandas(index):
    pd = pytest.importorskip("pandas")
    frame = pd.DataFrame({"text": TEXTS, "n": range(7)}, index=index)
    for function in [
        lambda need, rows: rows.assign(length=lengths(need, rows.text)),
        lambda need, rows: pd.DataFrame({"length": lengths(need, rows.text)}),
    ]:
        pd.testing.assert_frame_equal(split(function, 2, frame), function(Device().need, frame))
    pd.testing.assert_series_equal(split(lambda need, n: need(len(n)) or n * 2, 2, frame.n), frame.n * 2)
    pd.testing.assert_index_equal(split(lambda need, n: need(len(n)) or n.index, 2, frame.n), frame.index, exact=False)
    assert "different widths" in refusal(lambda need, rows: need(len(rows)) or pd.get_dummies(rows.text), 2, frame)


def test_arrow():
    pa = pytest.importorskip("pyarrow")
    values = [None, None, 1, 2, 3, None, 4]
    for make in [
        pa.array,
        lambda values: pa.chunked_array([pa.array(values)]),
        lambda values: pa.table({"n": values}),
        lambda values: pa.record_batch({"n": values}),
    ]:

        def remake(need, rows, make=make):
            need(len(rows))
            return make((rows["n"] if hasattr(rows, "schema") else rows).to_pylist())

        result = split(remake, 2, make(values))
        assert type(result) is type(make(values))
        assert result.equals(make(values))


def test_a_masked_array_keeps_its_mask():
    result = split(lambda need, x: need(len(x)) or np.ma.masked_less(x, 3), 2, np.arange(6))
    assert result.tolist() == [None, None, None, 3, 4, 5]


def test_a_tokenizers_batch_and_a_models_output():
    transformers = pytest.importorskip("transformers")
    tokenizers = pytest.importorskip("tokenizers")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "a": 1, "b": 2, "c": 3}, unk_token="?"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="?")
    config = transformers.BertConfig(
        vocab_size=4, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8
    )
    model = transformers.BertModel(config).eval()

    def tokenize(need, texts, width=7):
        need(len(texts))
        return tokenizer(texts, padding="max_length", max_length=width, return_tensors="pt")

    def encode(need, batch):
        need(len(batch.input_ids))
        return model(**batch, output_hidden_states=True)

    def word_ids(need, batch):
        need(len(batch.input_ids))
        return [batch.word_ids(row) for row in range(len(batch.input_ids))]

    for width in 5, 7:  # the second is square
        batch = tokenize(Device().need, TEXTS, width)
        assert_splits(encode, 2, batch)
        assert split(word_ids, 2, batch) == word_ids(Device().need, batch)
    output = split(encode, 2, batch)
    assert output.last_hidden_state is output["last_hidden_state"]
    assert_splits(tokenize, 2, TEXTS)
    assert word_ids(Device().need, split(tokenize, 2, TEXTS)) == word_ids(Device().need, batch)
    unpadded = tokenizer(TEXTS)
    assert split(word_ids, 2, unpadded) == word_ids(Device().need, unpadded)


def test_outputs_that_cannot_be_joined_are_named():
    def padded(need, clips):
        need(len(clips))
        return {"audio": torch.nn.utils.rnn.pad_sequence(clips, batch_first=True)}

    note = refusal(padded, 2, [rand(length) for length in (5, 6, 7, 9)])
    assert "result.audio has different widths in different pieces, (6,) and (" in note
    assert "result.loss is one Tensor" in refusal(lambda need, x: need(len(x)) or {"loss": x.mean()}, 2, rand(8))


@pytest.mark.parametrize(
    ("function", "room"),
    [
        (lambda x: x.sum(dim=0), 4),
        (lambda x: (x.min().item(), x.max().item()), 2),
        (lambda x: [x.min().item(), x.max().item()], 2),
        (lambda x: (x.mean(),), 1),
        (lambda x: torch.stack([x, x]), 2),
    ],
    ids=["a sum", "a tuple", "a list", "a tuple of one", "layers first"],
)
def test_an_output_that_is_as_long_as_a_piece_by_chance_is_not_joined(function, room):
    assert "result" in refusal(lambda need, x: need(len(x)) or function(x), room, rand(8, 4))


def test_outputs_whose_shapes_fit_both_ways():
    assert_splits(lambda need, x: need(len(x)) or list(x * 2), 4, rand(8, 4))
    assert_splits(lambda need, x: need(len(x)) or [x, x * 2], 2, rand(8, 2))
    assert_splits(lambda need, x: need(len(x)) or x.max(dim=1), 2, rand(8, 2))
    assert_splits(lambda need, x: need(len(x)) or (x * 2,), 1, rand(4, 2))


def test_rows_names_what_to_cut():
    def best(need, batch, extra=None):
        need(len(batch["x"]))
        return (batch["x"] @ batch["keys"].T).amax(dim=1)

    assert_splits(best, 2, {"keys": rand(6, 3), "x": rand(6, 3)}, rows=["batch.x", "extra"])
    assert_splits(against_the_first, 1, [rand(6, 3), rand(6, 3)], rows="members.*")
    assert_splits(lambda need, d: unpacked(need, d.values()), 2, d={"a": rand(6, 3), "b": rand(6)}, rows="d")
    layer = torch.nn.Linear(3, 2).double()
    layer.register_forward_pre_hook(lambda _, inputs: Device(2).need(len(inputs[0])))
    x = rand(6, 3)
    torch.testing.assert_close(split_on_oom(rows="input")(layer)(x), x @ layer.weight.T + layer.bias)


def test_bad_rows_are_refused():
    def add(x, y):
        return x + y

    with pytest.raises(ValueError, match="names 'z', but the function's arguments are x, y"):
        split_on_oom(add, rows="z")
    for rows in 0, [], [1]:
        with pytest.raises(TypeError, match="name of an argument"):
            split_on_oom(add, rows=rows)
    with pytest.raises(TypeError, match="write rows="):
        split_on_oom("x")
    with pytest.raises(ValueError, match="x has 2, y has 1"):
        split_on_oom(add, rows=["x", "y"])(rand(2), rand(1))
    with pytest.raises(ValueError, match="names y, and this call has no rows there"):
        split_on_oom(add, rows="y")(rand(2), 1)


def test_a_write_before_the_memory_ran_out_is_warned_of_once(notices):
    function = split_on_oom(lambda x: Device(2).need(len(x.clamp_(0, 1))) or x)
    function(rand(8))
    function(rand(8, 2))
    assert len(notices("wrote to its arguments")) == 1


def test_a_write_after_the_memory_was_found_gives_no_warning(notices):
    function = split_on_oom(lambda x: Device(2).need(len(x)) or x.add_(1))
    assert function(torch.zeros(100)).tolist() == [1] * 100
    assert not notices()


def test_testing_a_cut_writes_to_no_row_twice(notices):
    def double(need, clips):
        need(len(clips))
        return [clip.mul_(2) for clip in clips]

    clips = list(rand(6, 5))
    expected = [clip * 2 for clip in clips]
    torch.testing.assert_close(split(double, 2, clips), expected)
    assert not notices()


def test_a_memory_error_is_split_too():
    def hungry(x):
        np.empty(2**60 if len(x) > 2 else 1, dtype="uint8")
        return x * 2

    assert split_on_oom(hungry)(np.arange(5)).tolist() == [0, 2, 4, 6, 8]


def test_what_a_failed_attempt_held_is_free_for_the_next(monkeypatch):
    monkeypatch.setattr(splitter, "gc", gc)
    held = []

    @split_on_oom
    def task(x):
        assert not any(reference() is not None for reference in held)
        cycle = [torch.ones(1)]
        cycle.append(cycle)
        if len(x) > 2:
            held.append(weakref.ref(cycle[0]))
        Device(2).need(len(x))
        return x

    assert task(torch.arange(8)).tolist() == list(range(8))


def weighed(device):
    return split_on_oom(lambda rows: device.need(sum(rows)) or rows)


def test_the_size_grows_back_after_each_huge_row():
    device = Device(100)
    function = weighed(device)
    for _ in range(12):
        huge = [100] + [1] * 31
        assert function(huge) == huge
        for _ in range(3):
            function([1] * 32)
        device.asked.clear()
        for _ in range(200):
            function([1] * 32)
        assert device.asked == [32] * 200


@pytest.mark.parametrize(("room", "length"), [(5, 7), (5, 64), (40, 64), (1, 3), (9, 100)])
def test_a_size_that_never_fits_is_seldom_tried(room, length):
    device = Device(room)
    function = weighed(device)
    for _ in range(200):
        assert function([1] * length) == [1] * length
    assert sum(size > room for size in device.asked) <= 14
    assert len(device.asked) <= 200 * (2 * length // room + 1)


def test_a_remembered_size_does_not_fail_a_call_that_fits_or_hide_its_error():
    device = Device(2)
    function = split_on_oom(lambda x, finish: device.need(len(x)) or finish(x))
    function(torch.ones(8), torch.neg)
    device.room = 8
    assert function(torch.ones(8), torch.sum) == 8
    assert function(torch.ones(0), torch.neg).shape == (0,)
    with pytest.raises(ZeroDivisionError):
        function(torch.ones(8), lambda x: 1 / 0)


@dataclasses.dataclass
class Record:
    x: object
    y: object


# How to make an argument of two matrices with the same rows, and how the function gets them back.
FORMS = {
    "list of fields": (lambda x, y: [x, y], lambda batch: Pair(*batch)),
    "tuple of fields": (lambda x, y: (x, y), lambda batch: (batch[0], batch[1])),
    "dict": (lambda x, y: {"x": x, "y": y.numpy()}, lambda batch: (batch["x"], torch.tensor(batch["y"]))),
    "dataclass": (Record, lambda batch: (batch.x, batch.y)),
    "dict of clips": (lambda x, y: {"x": list(x), "y": list(y)}, lambda batch: map(torch.stack, batch.values())),
    "tuple of clips": (lambda x, y: (list(x), list(y)), lambda batch: map(torch.stack, batch)),
    "samples": (lambda x, y: list(zip(x, y, strict=True)), lambda batch: map(torch.stack, zip(*batch, strict=True))),
}
RESULTS = {
    "tensor": lambda z: z,
    "array": lambda z: z.numpy(),
    "rows": list,
    "numbers": lambda z: z.tolist(),
    "fields": lambda z: [z, z[:, 0]],
    "nested": lambda z: {"all": (z, None), "first": z[:, 0].tolist()},
}


@settings(max_examples=250)
@given(
    st.sampled_from(sorted(FORMS)),
    st.sampled_from(sorted(RESULTS)),
    st.integers(2, 6),
    st.lists(st.tuples(st.integers(1, 12), st.integers(1, 6)), min_size=1, max_size=3),
)
def test_any_call_gives_what_it_does_unsplit_or_says_why_not(form, result, width, calls):
    """The sizes are small, so that they often coincide."""
    make, unpack = FORMS[form]

    def function(need, batch):
        x, y = unpack(batch)
        need(x.numel())
        return RESULTS[result](x.softmax(dim=1) + y.cumsum(dim=1))

    device = Device()
    decorated = split_on_oom(types.MethodType(function, device.need))
    for length, fit in calls:
        x, y = torch.rand(2, length, width, dtype=torch.float64, generator=torch.Generator().manual_seed(length))
        device.room = fit * width
        try:
            actual = decorated(make(x, y))
        except Exception as error:
            assert fit == 1 or length <= 4, error.__notes__
            assert "rows=" in error.__notes__[-1]
        else:
            torch.testing.assert_close(actual, function(Device().need, make(x, y)))
