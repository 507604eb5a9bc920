"""Tagged messages."""

import numpy
import pytest
from railyard import Node, Session
from support import MIB, fails_with, on_each_net


@on_each_net
@pytest.mark.parametrize("size", [0, 8, 3 * MIB])
def test_a_message_lands_in_its_buffer(server: Node, session: Session, size: int) -> None:
    payload = numpy.random.default_rng(size).bytes(size)
    buffer = numpy.zeros(size + 1, numpy.uint8)
    sending = session.send_tagged_async(1 << 63, payload, data=5)
    envelope = server.receive(buffer, 1 << 63)
    sending.result()
    assert (envelope.tag, envelope.size, envelope.data) == (1 << 63, size, 5)
    assert envelope.session.info.peer_name == session.node.name
    assert buffer.tobytes() == payload + b"\0"


def test_a_synchronous_message_waits_for_its_receive(server: Node, session: Session) -> None:
    sending = session.send_tagged_async(1, b"a", synchronous=True)
    server.probe(1)
    session.flush()
    assert not sending.done()
    server.receive(bytearray(1), 1)
    sending.result()


def test_a_receive_matches_by_mask_and_session(
    server: Node, client: Node, session: Session
) -> None:
    other = client.connect(server.address)
    session.send_tagged(0x11, b"a")
    session.send_tagged(0x21, b"b")
    other.send_tagged(0x99, b"c")
    other.send_tagged(0x12, b"d")
    buffer = bytearray(1)
    from_other = server.receive(buffer, 0x99).session
    assert server.receive(buffer, 0x10, mask=0xF0, session=from_other).tag == 0x12
    assert server.receive(buffer, 0x20, mask=~0xF).tag == 0x21
    assert server.receive(buffer, 0, mask=0).tag == 0x11
    assert buffer == b"a"
    with pytest.raises(ValueError, match="another node"):
        server.receive(buffer, 0, session=session)


def test_a_probe_leaves_a_message_and_a_claim_takes_it(server: Node, session: Session) -> None:
    with fails_with("timed_out"):
        server.probe(1, timeout=0)
    session.send_tagged(1, b"first")
    session.send_tagged(1, b"second")
    assert server.probe(1, timeout=0).size == 5
    claim = server.claim(1)
    assert server.probe(1).size == 6
    buffer = bytearray(claim.envelope.size)
    assert claim.receive(buffer) == claim.envelope
    assert buffer == b"first"
    with fails_with("invalid_argument"):
        claim.receive(buffer)


def test_a_receive_is_truncated_cancelled_or_timed_out(server: Node, session: Session) -> None:
    buffer = bytearray(3)
    receiving = server.receive_async(buffer, 1)
    receiving.cancel()
    with fails_with("cancelled"):
        receiving.result()
    with fails_with("timed_out"):
        server.receive(buffer, 1, timeout=0.01)
    session.send_tagged(1, b"too long")
    assert buffer == bytes(3)
    with fails_with("truncated"):
        server.receive(buffer, 1)
    assert buffer == b"too"
