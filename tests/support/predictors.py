"""Predictors and client processes that belong to one test, and ways to say what a batch was."""

import contextlib
import multiprocessing

import pytest

from tests.support.forms import WINDOWS
from tests.support.gates import PATIENCE


# Autouse puts it before `gates`, so the gates open before these predictors are closed.
@pytest.fixture(autouse=True)
def serve():
    """Makes predictors, and closes them at the end. With `exactly`, a batch waits until it has that many rows."""
    with contextlib.ExitStack() as stack:

        def make(executor, function, exactly=None, **options):
            if exactly:
                options = {"max_batch_size": exactly, "batch_timeout": 2 * PATIENCE}
            return stack.enter_context(contextlib.closing(executor.batched(function, **options)))

        yield make


class Client(multiprocessing.get_context(None if WINDOWS else "fork").Process):
    """A fork of this process that calls `function`."""

    def __init__(self, function):
        super().__init__()
        self.function = function
        self.reader, self.writer = multiprocessing.Pipe(duplex=False)

    def run(self):
        self.writer.send(self.function())

    def result(self):
        assert self.reader.poll(PATIENCE), "the client is stuck"
        return self.reader.recv()


@pytest.fixture
def fork():
    """Starts clients, and ends them at the end."""
    if WINDOWS:
        pytest.skip("its clients are forks, and Windows has no fork")
    started = []

    def start(function):
        client = Client(function)
        client.start()
        started.append(client)
        client.writer.close()
        return client

    yield start
    for client in started:
        client.kill()
        client.join()
        client.reader.close()
        client.close()


def outcomes(futures):
    """Each call's answer, or its error."""
    return [future.exception(PATIENCE) or future.result() for future in futures]


def ask(predict, requests):
    """Make all of the calls at once."""
    return outcomes([predict.submit(request) for request in requests])


def failure(predict, *args):
    """The error of a call, whether `submit` raises it or its future does."""
    try:
        future = predict.submit(*args)
    except Exception as error:
        return error
    return future.exception(PATIENCE)


def assert_closed(predict):
    error = failure(predict, 1)
    assert isinstance(error, RuntimeError) and "closed" in str(error), repr(error)
    with pytest.raises(RuntimeError, match="closed"):
        predict(1)
