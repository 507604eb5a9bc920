"""Awaiting operations, and handlers that are coroutines."""

import asyncio
import gc
import os

import numpy
import pytest
from railyard import Error, Node, PageList, Session
from support import fails_with


def test_calls_overlap_and_coroutines_answer_them() -> None:
    count = 2000

    async def main() -> None:
        loop, everyone = asyncio.get_running_loop(), asyncio.Barrier(count)

        async def answer(request: bytes) -> bytes:
            assert asyncio.get_running_loop() is loop
            await everyone.wait()
            return request

        async with Node(queue_depth=count) as client, Node() as server:
            server.on_call(1, answer)
            session = await client.connect_async(server.address)
            requests = [b"%d" % number for number in range(count)]
            replies = await asyncio.gather(*(session.call_async(1, each) for each in requests))
            assert replies == requests
        assert client.closed and server.closed

    asyncio.run(main())


def test_coroutines_start_in_order_and_fail_their_calls(server: Node, session: Session) -> None:
    async def refuse(_: bytes) -> None:
        raise Error("busy", application_code=9)

    async def main() -> None:
        inbox: asyncio.Queue[bytes] = asyncio.Queue()
        server.on_message(1, inbox.put)
        server.on_call(1, refuse)
        for number in range(100):
            session.send_async(1, bytes([number]))
        assert [(await inbox.get())[0] for _ in range(100)] == list(range(100))
        with fails_with("application", "busy"):
            await session.call_async(1)

    with pytest.raises(TypeError, match="inside its running event loop"):
        server.on_call(1, refuse)
    asyncio.run(main())
    with fails_with("application", "an event loop that still runs"):
        session.call(1)


def test_a_cancelled_task_has_its_buffer_back(server: Node, session: Session) -> None:
    async def main() -> None:
        buffer = bytearray(4)
        receiving = server.receive_async(buffer, 1)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(receiving, 0.01)
        assert receiving.done()
        await session.send_tagged_async(1, b"late")
        assert (await server.probe_async(1)).size == 4
        assert buffer == bytes(4)

    asyncio.run(main())


def test_a_close_waits_for_a_coroutine(server: Node, session: Session) -> None:
    async def main() -> None:
        entered = asyncio.Event()

        async def slow(_: bytes) -> bytes:
            entered.set()
            await asyncio.sleep(0.05)
            server.allocate(4)  # The node is usable until its calls are answered.
            return b"done"

        server.on_call(1, slow)
        call = session.call_async(1)
        await entered.wait()
        assert await server.close_async(None)
        assert await call == b"done"

    asyncio.run(main())


def test_memory_moves_and_a_lease_ends(server: Node, client: Node, session: Session) -> None:
    async def main() -> None:
        theirs, ours = server.register(numpy.zeros(2, int)), client.register(numpy.ones(1, int))
        async with PageList(theirs, 8).lease([1]) as lease:
            await session.put_async(ours, lease.key)
            assert await session.atomic_async("add", lease.key, 2) == 1
        with fails_with("bad_key"):
            await session.get_async(ours, lease.key)
        assert theirs.memory.tolist() == [0, 3]

    asyncio.run(main())


def test_loops_come_and_go_under_operations(server: Node, session: Session) -> None:
    async def leave_one_waiting() -> None:
        waiting = asyncio.ensure_future(server.probe_async(1))
        await session.flush_async()
        assert not waiting.done()

    def descriptors_after_a_loop() -> int:
        asyncio.run(leave_one_waiting())
        gc.collect()
        links = (os.path.realpath(f"/proc/self/fd/{fd}") for fd in os.listdir("/proc/self/fd"))
        return sum("eventfd" in link for link in links)

    first = descriptors_after_a_loop()
    assert min([descriptors_after_a_loop() for _ in range(20)][10:]) <= first + 1
