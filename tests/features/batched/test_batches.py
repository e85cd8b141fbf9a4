"""How calls become a batch, and how a batch becomes answers."""

import collections
import concurrent.futures as cf
import functools

import numpy as np
import pytest
import torch

from gpupool import GPUPoolError, current_worker
from tests.support.gates import PATIENCE
from tests.support.predictors import ask, failure, outcomes
from tests.support.tasks import LARGE, SMALL, identity, kept
from tests.support.tensors import assert_identical, noise

pytestmark = [pytest.mark.also_portable, pytest.mark.also_windows]

Step = collections.namedtuple("Step", "frame reward")


def describe(batch):
    if isinstance(batch, torch.Tensor):
        return "tensor", batch.dtype, tuple(batch.shape), batch.device.type == current_worker().device.type
    if isinstance(batch, np.ndarray):
        return "array", batch.dtype, batch.shape
    if isinstance(batch, dict):
        return {key: describe(value) for key, value in batch.items()}
    return tuple(map(describe, batch)) if isinstance(batch, tuple) else batch


def sizes(batch):
    return [len(batch)] * len(batch)


@pytest.mark.parametrize(
    ("value", "batch"),
    [
        (torch.ones(2, 5, dtype=torch.half), ("tensor", torch.half, (3, 2, 5), True)),
        (torch.tensor(1.0), ("tensor", torch.float32, (3,), True)),
        (np.ones((2, 5), np.uint8), ("array", np.uint8, (3, 2, 5))),
        (7, ("tensor", torch.int64, (3,), True)),
        (0.1, ("tensor", torch.float64, (3,), True)),
        ("text", ["text"] * 3),
        (None, [None] * 3),
        (
            {"seen": (np.ones(4), 7), "goal": "left"},
            {"seen": (("array", np.float64, (3, 4)), ("tensor", torch.int64, (3,), True)), "goal": ["left"] * 3},
        ),
    ],
    ids=["tensor", "scalar tensor", "array", "int", "float", "string", "None", "nested"],
)
def test_what_the_function_is_given(solo, serve, value, batch):
    assert ask(serve(solo, lambda got: [describe(got)] * 3, exactly=3), [value] * 3) == [batch] * 3


def test_each_argument_and_keyword_is_a_batch_of_its_own(solo, serve):
    predict = serve(solo, lambda a, b, *, c, d: 1000 * a + 100 * b + 10 * c + d, exactly=2)
    assert outcomes([predict.submit(1, 2, c=3, d=4), predict.submit(5, 6, c=7, d=8)]) == [1234, 5678]
    assert outcomes([predict.submit(1, 2, d=4, c=3), predict.submit(5, 6, d=8, c=7)]) == [1234, 5678]


def test_each_caller_gets_its_own_row_in_the_shape_that_was_returned(solo, serve):
    def policy(x, names):
        return x * 2, {"array": x.cpu().numpy(), "names": [name.upper() for name in names]}

    predict = serve(solo, policy, exactly=3)
    for k, answer in enumerate(outcomes([predict.submit(torch.full((2,), k), "abc"[k]) for k in range(3)])):
        assert type(answer) is tuple and list(answer[1]) == ["array", "names"]
        assert_identical(answer[0], torch.full((2,), 2 * k))
        np.testing.assert_array_equal(answer[1]["array"], np.full(2, k), strict=True)
        assert answer[1]["names"] == "ABC"[k]


def test_a_named_tuple_keeps_its_names(solo, serve):
    answer = serve(solo, lambda step: Step(step.frame + 1, -step.reward))(Step(np.zeros(2), 1.5))
    assert (answer.frame.tolist(), answer.reward) == ([1, 1], -1.5)


@pytest.mark.parametrize("size", [0, SMALL, LARGE])
@pytest.mark.parametrize("dtype", [torch.bool, torch.uint8, torch.bfloat16, torch.float32, torch.complex64], ids=str)
def test_tensors_come_back_bit_for_bit(solo, serve, dtype, size):
    rows = [noise(size, dtype, seed) for seed in range(3)]
    for got, row in zip(ask(serve(solo, identity, exactly=3), rows), rows, strict=True):
        assert_identical(got, row)


def test_views_and_tensors_in_a_graph_are_sent_by_their_values(solo, serve):
    grid = torch.arange(12.0).reshape(3, 4)
    predict = serve(solo, identity)
    for row in (grid.T, grid[1:, ::2], grid[0].expand(2, 4), grid.clone().requires_grad_() * 2):
        assert_identical(predict(row), row.detach())
    for row in (grid.numpy().T, grid.numpy()[::-1], np.array(["ab", "c"])):
        np.testing.assert_array_equal(predict(row), row, strict=True)


def test_a_module_is_a_function_and_its_answers_are_detached(solo, serve):
    model, rows = torch.nn.Linear(3, 2), torch.rand(4, 3)
    answers = ask(serve(solo, model, exactly=4), rows)
    assert not any(answer.requires_grad for answer in answers)
    torch.testing.assert_close(torch.stack(answers), model(rows).detach())


def test_a_partials_arguments_are_not_batched(solo, serve):
    assert serve(solo, functools.partial(torch.add, other=torch.arange(2)))(torch.tensor([5, 5])).tolist() == [5, 6]


def test_a_function_from_a_cell_has_its_globals(solo, serve, cell):
    cell("SCALE = 3\ndef policy(x): return SCALE * x")
    assert serve(solo, cell.policy)(2) == 6


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_request_is_copied_at_once_and_never_altered(solo, serve, size):
    predict, frame, futures = serve(solo, lambda x: x.neg_(), exactly=3), torch.empty(size), []
    for k in (1, 2, 3):
        futures.append(predict.submit(frame.fill_(k)))
    assert [answer.unique().tolist() for answer in outcomes(futures)] == [[-1], [-2], [-3]]
    assert frame.unique().tolist() == [3]


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_an_answer_is_writable_and_outlasts_later_calls_and_the_predictor(solo, serve, size):
    predict = serve(solo, identity)
    answers = [predict(torch.full((size,), k)) for k in range(4)] + [predict(np.full(size, k)) for k in range(4, 8)]
    predict.close()
    for k, answer in enumerate(answers):
        answer += 1
        assert (answer == k + 1).all()


@pytest.mark.parametrize("size", [SMALL, LARGE])
def test_a_batch_that_the_function_keeps_is_not_overwritten(solo, serve, size):
    def remember(batch):
        kept().setdefault(size, []).append(batch)
        return [[int(old.max()) for old in kept()[size]]]

    predict = serve(solo, remember)
    assert [predict(np.full(size, k)) for k in range(4)][-1] == [0, 1, 2, 3]


@pytest.mark.parametrize(
    "kinds",
    [
        (torch.ones(2), torch.ones(3)),
        (np.ones((2, 3)), np.ones((3, 2))),
        (torch.ones(2), torch.ones(2, dtype=torch.int32)),
        (torch.ones(2), np.ones(2, np.float32)),
        (1, 1.5),
        ({"a": 1}, {"b": 1}),
        ((1,), (1, 2)),
    ],
    ids=["length", "shape", "dtype", "library", "number", "keys", "tuple"],
)
def test_calls_of_different_shapes_go_into_different_batches(solo, serve, kinds):
    predict = serve(solo, lambda batch: [describe(batch)] * 2, exactly=2)
    apart = [ask(predict, [kind] * 2)[0] for kind in kinds]
    assert apart[0] != apart[1] and not any(isinstance(answer, Exception) for answer in apart)
    assert ask(predict, kinds * 2) == apart * 2


@pytest.mark.parametrize("options", [{}, {"max_batch_size": 4}], ids=str)
def test_a_batch_is_whatever_has_arrived_up_to_its_limit(solo, serve, gate, options):
    predict = serve(solo, lambda batch: gate.hold(sizes(batch)), **options)
    alone = predict.submit(0)
    gate.wait_for()
    waiting = [predict.submit(k) for k in range(70)]
    gate.open()
    assert alone.result() == 1
    assert max(outcomes(waiting)) == options.get("max_batch_size", 64)


def test_with_a_timeout_a_batch_waits_until_it_is_full(solo, serve):
    predict = serve(solo, sizes, max_batch_size=2, batch_timeout=2 * PATIENCE)
    first = predict.submit(0)
    assert not cf.wait([first], timeout=0.2).done
    assert outcomes([first, predict.submit(1)]) == [2, 2]


def test_a_batch_that_waits_holds_up_no_task(solo, serve):
    predict = serve(solo, sizes, exactly=2)
    assert ask(predict, [0, 1]) == [2, 2]
    predict.submit(2)
    assert solo.submit(abs, -1).result(PATIENCE) == 1


def test_a_batch_that_never_fills_runs_when_its_time_is_up(solo, serve):
    assert ask(serve(solo, sizes, batch_timeout=0.05), [0]) == [1]


def test_predictors_on_one_pool_are_apart(solo, serve):
    negate, square = serve(solo, torch.neg), serve(solo, torch.square)
    assert outcomes([predict.submit(3) for predict in (negate, square) * 3]) == [-3, 9] * 3
    negate.close()
    assert square(4) == 16


@pytest.mark.parametrize("bad", [{0}, {5}, {2, 7}, set(range(8))], ids=str)
def test_a_bad_request_fails_alone_with_its_own_error(solo, serve, bad):
    def picky_policy(batch):
        for k in bad.intersection(batch.tolist()):
            raise KeyError(k)
        return batch

    answers = ask(serve(solo, picky_policy, exactly=8), range(8))
    assert [repr(got) if k in bad else int(got) for k, got in enumerate(answers)] == [
        f"KeyError({k})" if k in bad else k for k in range(8)
    ]
    assert "picky_policy" in str(answers[min(bad)].__cause__)


def test_the_halves_of_a_failed_batch_are_as_they_were_sent(solo, serve):
    def policy(batch):
        batch += 10
        if len(batch) > 1:
            raise torch.OutOfMemoryError("full")
        return batch

    assert ask(serve(solo, policy, exactly=4), range(4)) == [10, 11, 12, 13]


@pytest.mark.parametrize(
    "policy",
    [lambda x: x[1:], lambda x: x.repeat(2), lambda x: x.sum(), lambda x: [], lambda x: (x, {"short": x[1:]})],
    ids=["too few", "too many", "a scalar", "an empty list", "one part"],
)
def test_the_wrong_number_of_rows_is_a_clear_error(solo, serve, policy):
    for error in ask(serve(solo, policy, exactly=2), [1, 2]):
        assert isinstance(error, GPUPoolError) and "rows" in str(error)


@pytest.mark.parametrize(
    "make",
    [
        lambda: torch.empty(2**30 + 1, dtype=torch.uint8),
        lambda: np.empty(2**30 + 1, np.uint8),
        lambda: {"a": torch.empty(2**27 + 1), "b": torch.empty(2**27 + 1)},
    ],
    ids=["tensor", "array", "in all"],
)
def test_a_request_past_the_limit_is_refused(solo, serve, make):
    predict = serve(solo, identity)
    error = failure(predict, make())
    assert isinstance(error, ValueError) and "GiB" in str(error)
    assert predict(1) == 1


@pytest.mark.parametrize(
    "options", [{"max_batch_size": 0}, {"max_batch_size": 1.5}, {"batch_timeout": -1}, {"batch_timeout": "1"}], ids=str
)
def test_a_bad_setting_is_refused_at_once(solo, options):
    with pytest.raises((ValueError, TypeError), match=next(iter(options))):
        solo.batched(identity, **options)


def test_only_a_callable_can_be_batched(solo):
    with pytest.raises(TypeError):
        solo.batched("policy")
