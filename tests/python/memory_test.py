"""Regions, puts, gets and atomics."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy
import pytest
from railyard import Node, Session
from support import MIB, OnlyDLPack, eventually, fails_with, held_up, on_each_net


@on_each_net
@pytest.mark.parametrize("wrap", [numpy.asarray, OnlyDLPack])
def test_transfers_use_the_arrays_themselves(
    server: Node, client: Node, session: Session, wrap: Any
) -> None:
    ours, theirs = numpy.arange(MIB, dtype=numpy.float32), numpy.zeros((1024, 1024), numpy.float32)
    local, remote = client.register(wrap(ours)), server.register(wrap(theirs))
    assert local.size == 4 * MIB
    session.put(local, remote.key)
    assert (theirs.ravel() == numpy.arange(MIB)).all()
    theirs += 1
    session.get(local, remote.key)
    assert (ours == numpy.arange(MIB) + 1).all()


def test_a_part_moves_before_its_notification(server: Node, client: Node, session: Session) -> None:
    theirs = bytearray(b"........")
    seen: list[tuple[bytes, bytes]] = []
    server.on_message(1, lambda payload: seen.append((payload, bytes(theirs))))
    local, remote = client.register(b"abcdefgh", "read"), server.register(theirs)
    session.put(local, remote.key, offset=1, remote_offset=4, size=2, notify=(1, b"two"))
    session.put(local, remote.key, offset=5, notify=(1, b"the rest"))
    assert seen == [(b"two", b"....bc.."), (b"the rest", b"fgh.bc..")]
    with fails_with("out_of_range"):
        session.put(local, remote.key, remote_offset=1)


def test_a_key_has_its_rights_until_its_region_closes(
    server: Node, client: Node, session: Session
) -> None:
    local = client.register(bytearray(4))
    with server.register(b"read", "read") as remote:
        key = remote.key
        session.get(local, key)
        assert local.memory == b"read"
        with fails_with("access_denied"):
            session.put(local, key)
    with fails_with("bad_key"):
        session.get(local, key)
    with pytest.raises(ValueError, match="the region is closed"):
        _ = remote.key


@pytest.mark.parametrize("wrap", [numpy.asarray, OnlyDLPack])
def test_a_region_keeps_its_array_and_no_longer(client: Node, wrap: Any) -> None:
    for close in (True, False):
        array = numpy.zeros(8)
        alive = weakref.ref(array)
        regions = [client.register(wrap(array))]
        del array
        gc.collect()
        assert alive() is not None
        if close:
            regions[0].close()
        else:
            regions.clear()
        assert alive() is None


def test_registered_memory_cannot_be_resized(client: Node) -> None:
    memory = bytearray(8)
    with client.register(memory), pytest.raises(BufferError):
        memory.extend(bytes(MIB))
    memory.extend(bytes(MIB))


@on_each_net
def test_a_dropped_operation_keeps_its_memory(server: Node, client: Node, session: Session) -> None:
    received: list[bytes] = []
    server.on_message(1, received.append)
    remote = server.register(numpy.zeros(MIB, numpy.uint8))
    arrays = [numpy.full(MIB, 7, numpy.uint8), numpy.full(MIB, 8, numpy.uint8)]
    alive = [weakref.ref(array) for array in arrays]
    with held_up(session, server):
        session.put_async(client.register(arrays[0]), remote.key)
        session.send_async(1, arrays[1])
        arrays.clear()
        gc.collect()
        assert alive[1]() is not None
    session.flush()
    assert (remote.memory == 7).all() and received == [b"\x08" * MIB]
    eventually(lambda: all(each() is None for each in alive))


@pytest.mark.parametrize("net", ["tcp0(lo)"])
def test_closing_a_region_cancels_its_get(server: Node, client: Node, session: Session) -> None:
    ours = bytearray(8)
    local, remote = client.register(ours), server.register(b"too late", "read")
    with held_up(session, server):
        getting = session.get_async(local, remote.key)
        local.close()
        with fails_with("cancelled"):
            getting.result()
    session.flush()
    assert ours == bytes(8)


def test_allocated_memory_outlives_its_region_in_an_array(server: Node, session: Session) -> None:
    remote = server.allocate(4096)
    words, raw = numpy.frombuffer(remote.memory, numpy.uint32), numpy.from_dlpack(remote.memory)
    session.put(session.node.register(numpy.full(1024, 0x01010101, numpy.uint32)), remote.key)
    with pytest.raises(BufferError, match="still points into"):
        remote.close()
    del remote
    server.close()
    assert (words == 0x01010101).all() and (raw == 1).all() and raw.size == 4096


@on_each_net
def test_each_atomic_returns_the_old_value(server: Node, session: Session) -> None:
    words = numpy.array([0, 10], numpy.uint64)
    region = server.register(words)

    def change(op: Any, operand: int, expected: int | None = None) -> int:
        return session.atomic(op, region.key, operand, remote_offset=8, expected=expected)

    assert [change("add", 5), change("add", -3), change("swap", 0b1100)] == [10, 15, 12]
    assert [change("and", 0b0110), change("or", 0b0001), change("xor", 0b0011)] == [12, 4, 5]
    assert [change("compare_swap", 1, 0), change("compare_swap", 2, 6)] == [6, 6]
    assert session.atomic("add", region.key, -1, size=4) == 0
    assert words.tolist() == [0xFFFFFFFF, 2]


def test_atomics_of_many_threads_each_count_once(server: Node, session: Session) -> None:
    region = server.allocate(8)
    with ThreadPoolExecutor(4) as pool:
        tickets = pool.map(lambda _: session.atomic("add", region.key, 1), range(400))
        assert sorted(tickets) == list(range(400))
