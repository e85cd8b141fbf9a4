"""When a batch waits for the clients that the last one answered."""

import concurrent.futures as cf

import pytest

from gpupool._features.batched import worker_rounds
from gpupool._features.batched.worker_rounds import Pace, Rounds
from gpupool._os.ipc import busy_wait
from tests.support.gates import PATIENCE
from tests.support.predictors import ask, outcomes
from tests.support.skips import needs_fork_server

MICROSECOND = 1e-6


class Service:
    """One function's rounds, on a clock of microseconds that only the test moves."""

    def __init__(self):
        self.rounds = Rounds()
        self.now = 0

    def run(self, clients, takes=400, kind="frame"):
        began = self.now * MICROSECOND
        self.now += takes
        ended = self.now * MICROSECOND
        self.rounds.on_batch(kind, clients, began, ended, sent_at=ended)

    def hear(self, client, after=100, kind="frame"):
        client.on_request(kind, (self.now + after) * MICROSECOND)

    def wait(self, after=0, kind="frame"):
        return round(self.rounds.seconds_to_wait(kind, (self.now + after) * MICROSECOND) / MICROSECOND)

    def quick_client(self, takes=400):
        client = Pace()
        self.run([client], takes)
        self.hear(client, after=1)
        return client


@pytest.fixture
def service():
    return Service()


def test_a_new_client_is_not_waited_for(service):
    assert service.wait() == 0
    service.run([Pace()])
    assert service.wait() == 0


def test_the_wait_ends_when_the_last_quick_client_is_back(service):
    first, second = service.quick_client(), service.quick_client()
    service.run([first, second, Pace()])
    service.hear(first)
    service.hear(first)
    assert service.wait() == 400
    service.hear(second)
    assert service.wait() == 0


def test_a_client_with_several_rows_is_expected_once(service):
    client = service.quick_client()
    service.run([client, client])
    service.hear(client)
    assert service.wait() == 0


def test_a_client_that_never_returns_is_waited_for_once(service):
    gone = service.quick_client()
    service.run([gone])
    assert [service.wait(after) for after in (0, 300, 500)] == [400, 100, 0]
    service.run([Pace()])
    assert service.wait() == 0


def test_a_client_of_an_earlier_batch_does_not_end_the_wait(service):
    late, quick = service.quick_client(), service.quick_client()
    service.run([late])
    service.run([quick])
    service.hear(late)
    assert service.wait() == 400


@pytest.mark.parametrize(
    "request_",
    [{"after": 500}, {"after": -1}, {"kind": "text"}],
    ids=["late", "before its answer", "of another kind"],
)
def test_a_client_is_judged_by_its_last_request(service, request_):
    client = service.quick_client()
    service.run([client])
    service.hear(client, **request_)
    service.run([client])
    assert service.wait() == 0
    service.hear(client)
    service.run([client])
    assert service.wait() == 400


def test_only_requests_of_the_same_kind_wait(service):
    service.run([service.quick_client()])
    assert service.wait(kind="text") == 0


@pytest.mark.parametrize(("earlier", "last", "wait"), [(50, 900, 50), (900, 50, 50), (30_000, 30_000, 1000)])
def test_the_wait_is_at_most_the_quickest_batch_and_a_millisecond(service, earlier, last, wait):
    service.run([service.quick_client(earlier)], last)
    assert service.wait() == wait


def test_a_quick_batch_of_another_kind_does_not_shorten_the_wait(service):
    service.run([Pace()], takes=50, kind="text")
    service.run([service.quick_client()])
    assert service.wait() == 400


def wait_without_limit():
    """In a worker: as if it had cores to spare, and its batches took longer than any test."""
    on_batch = Rounds.on_batch

    def on_long_batch(self, kind, clients, began, ended, sent_at):
        on_batch(self, kind, clients, began - 2 * PATIENCE, ended, sent_at)

    Rounds.on_batch = on_long_batch
    worker_rounds._LONGEST_WAIT = 2 * PATIENCE
    busy_wait._has_cores_to_spare = lambda: True


@needs_fork_server
class TestInAWorker:
    @pytest.fixture
    def pool(self, new_pool):
        return new_pool(initializer=wait_without_limit)

    @pytest.fixture
    def predict(self, pool, serve, fork, gate):
        """It answers with the batch's size. A quick client is due back, and comes when the gate opens."""
        predict = serve(pool, lambda batch: [len(batch)] * len(batch), max_batch_size=3)
        assert predict(0) == 1
        fork(lambda: [predict(0), predict(0), gate.hold(), predict(0)])
        gate.wait_for()
        return predict

    def test_a_call_shares_a_batch_with_the_client_that_was_due_back(self, predict, gate):
        future = predict.submit(0)
        assert not cf.wait([future], timeout=0.2).done
        gate.open()
        assert outcomes([future]) == [2]

    def test_a_full_batch_does_not_wait(self, predict):
        assert ask(predict, [0, 0, 0]) == [3, 3, 3]

    def test_a_call_of_another_shape_ends_the_wait(self, predict):
        assert ask(predict, [0, 0.5]) == [1, 1]

    def test_a_task_ends_the_wait(self, pool, predict):
        future = predict.submit(0)
        assert pool.submit(abs, -1).result(PATIENCE) == 1
        assert outcomes([future]) == [1]
