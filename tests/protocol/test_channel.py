import contextlib
import ctypes
import errno
import itertools
import os
import socket

import pytest

from gpupool._os.ipc import Connection
from gpupool._os.memory import PAGE, Segment, system
from gpupool._protocol.channel import Channel
from gpupool._protocol.messages import Attach, Clear, Forget, Ready, Stop
from tests.support import leaks


@pytest.fixture
def ends():
    near, far = (Channel(Connection(sock)) for sock in socket.socketpair())
    with contextlib.closing(near), contextlib.closing(far):
        yield near, far


def deliver(near, far):
    """Neither end ever blocks."""
    messages = []
    while near.has_unsent or far.wait(0):
        near.flush(wait=False)
        messages += far.receive(wait=False)
    return messages


@pytest.mark.parametrize("piece", [1, 7, 50, 1000])
def test_messages_arrive_whole_however_the_bytes_are_cut(ends, piece):
    near, far = ends
    writes = [[Ready(), Clear(b"key")], [Stop()], [Forget(3), Clear(b"x" * 200)]]
    for messages in writes:
        for message in messages:
            near.put(message)
        near.flush(wait=True)
    data, received = os.read(far._connection.fileno(), 1 << 16), []
    for start in range(0, len(data), piece):
        os.write(near._connection.fileno(), data[start : start + piece])
        received += far.receive(wait=True)
    assert list(map(repr, received)) == list(map(repr, itertools.chain(*writes)))


def test_each_descriptor_arrives_once_with_its_own_message_though_the_socket_fills(ends):
    near, far = ends
    segments, filler = [Segment.create(PAGE) for _ in range(3)], Clear(os.urandom(3 << 20))
    for number, segment in enumerate(segments):
        ctypes.memset(segment.address, number, 1)
        near.put(filler)
        near.attach(segment)
        near.attach(segments[0])
    near.flush(wait=False)
    assert near.has_unsent
    messages = deliver(near, far)
    assert list(map(type, messages)) == [Clear, Attach] * 3
    assert set(messages[::2]) == {filler}
    for number, (segment, message) in enumerate(zip(segments, messages[1::2], strict=True)):
        theirs = Segment(message.size, message.fd)
        assert (message.id, ctypes.string_at(theirs.address, 1)[0]) == (segment.id, number)
        assert not os.get_inheritable(message.fd)


def test_the_peer_is_told_to_forget_a_segment_that_has_died(ends):
    near, far = ends
    segment = Segment.create(PAGE)
    near.attach(segment)
    (attach,) = deliver(near, far)
    os.close(attach.fd)
    del segment
    assert deliver(near, far) == [Forget(attach.id)]


def test_closing_drops_the_descriptor_of_a_message_that_never_ended(ends):
    near, far = ends
    with system.nameless_file("in flight") as file:
        socket.send_fds(near._connection._sock, [b"\1"], [file.fileno()])
    assert far.receive(wait=True) == []
    assert any("in flight" in name for name in leaks.descriptors())
    far.close()
    assert not any("in flight" in name for name in leaks.descriptors())


def test_last_words_come_before_the_end_even_if_the_peer_left_ours_unread(ends):
    near, far = ends
    for end in ends:
        end.put(Forget(1))
        end.flush(wait=True)
    far.close()
    assert near.receive(wait=True) == [Forget(1)]
    with pytest.raises(EOFError):
        near.receive(wait=True)
    near.put(Stop())
    with pytest.raises(ConnectionError):
        near.flush(wait=True)


def test_a_descriptor_for_which_macos_has_no_room_is_sent_later(ends, monkeypatch):
    def full(*_):
        raise OSError(errno.EMSGSIZE, "Message too long")

    near, far = ends
    near.attach(segment := Segment.create(PAGE))
    with monkeypatch.context() as patch:
        patch.setattr(socket.socket, "sendmsg", full)
        near.flush(wait=False)
    (message,) = deliver(near, far)
    os.close(message.fd)
    assert message.id == segment.id
