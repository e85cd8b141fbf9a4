"""`split_on_oom`: halving a batch until it fits."""

import pytest
import torch

from gpupool import split_on_oom
from tests.support.tasks import kept


def fits(rows, limit):
    """Fail as a device does that has room for `limit` rows, and keep a list of the sizes tried."""
    kept().setdefault("tried", []).append(len(rows))
    if len(rows) > limit:
        raise torch.OutOfMemoryError("full")
    return rows


def tried():
    return kept().pop("tried")


@split_on_oom
def doubled(rows):
    return fits(rows, 5) * 2


def test_split_on_oom_halves_joins_and_remembers(solo):
    batch = torch.arange(32).view(16, 2)
    sizes = []
    for _ in range(2):
        assert torch.equal(solo.submit(doubled, batch).result(), batch * 2)
        sizes.append(solo.submit(tried).result())
    assert sizes == [[16, 8, 4, 4, 4, 4], [4, 4, 4, 4]]
    assert doubled.__name__ == "doubled"


@pytest.mark.parametrize(
    "shape",
    [lambda x: x, lambda x: (x, x[:, 0]), lambda x: {"all": x, "first": x[:, 0]}],
    ids=["tensor", "tuple", "dict"],
)
def test_split_on_oom_joins_every_output_of_a_local_function(solo, shape):
    @split_on_oom
    def task(rows, more_rows, scale):
        return shape((fits(rows, 3) + more_rows) * scale)

    batches = [torch.rand(rows, 2) for rows in (13, 1, 7)]
    results = list(solo.map(task, batches, batches, [10] * 3))
    torch.testing.assert_close(results, [shape(batch * 20) for batch in batches])
    assert solo.submit(tried).result()[0] == 13


@pytest.mark.parametrize(
    "function",
    [
        lambda rows: fits(rows, 0),
        lambda rows: fits(rows, 4).mean(),
        lambda rows: fits(rows, 4).sum(dim=0),
        lambda rows: (fits(rows, 4), rows.mean().item()),
    ],
    ids=["one row is too much", "a scalar", "reduced over rows", "one output of two"],
)
def test_split_on_oom_raises_again_where_splitting_cannot_be_right(solo, function):
    error = solo.submit(split_on_oom(function), torch.rand(8, 3)).exception()
    assert type(error) is torch.OutOfMemoryError
    assert solo.submit(tried).result()[:2] == [8, 4]


def test_split_on_oom_lets_other_errors_through_at_once(solo):
    error = solo.submit(split_on_oom(lambda rows: fits(rows, 8) @ rows), torch.rand(8, 3)).exception()
    assert (type(error), solo.submit(tried).result()) == (RuntimeError, [8])


def test_named_rows_and_the_note_travel(solo):
    @split_on_oom(rows="clips")
    def centred(clips, finish):
        return finish([clip - clip.mean() for clip in fits(clips, 2)])

    clips = list(torch.rand(5, 9))
    torch.testing.assert_close(solo.submit(centred, clips, list).result(), [clip - clip.mean() for clip in clips])
    error = solo.submit(centred, clips, torch.cat).exception()
    assert type(error) is torch.OutOfMemoryError
    assert "Cutting clips: result has 18 rows for a piece of 2." in error.__notes__[0]
    assert solo.submit(tried).result()[:3] == [5, 3, 2]
