"""Completion queues and timers."""

import asyncio
import select
import threading
import time
from typing import Any

import pytest
from railyard import CompletionQueue, Node, Session
from support import PATIENCE_S, fails_with, held_up


def take(queue: CompletionQueue, count: int) -> list[Any]:
    entries: list[Any] = []
    while len(entries) < count:
        batch = queue.take(PATIENCE_S)
        assert batch
        entries += batch
    return entries


def test_endings_come_in_batches(server: Node, session: Session) -> None:
    server.on_call(1, lambda request: request)
    queue = CompletionQueue()
    with held_up(session, server):
        for number in range(100):
            queue.watch(session.call_async(1, bytes([number])))
        assert queue.take(0.01) == []
        assert select.select([queue], [], [], 0)[0] == []
    session.call(1)
    assert select.select([queue], [], [], 0)[0] == [queue]
    batches = [queue.take(0) for _ in range(3)]
    assert [len(batch) for batch in batches] == [64, 36, 0]
    assert [call.result()[0] for batch in batches for call in batch] == list(range(100))
    assert select.select([queue], [], [], 0)[0] == []


def test_failures_and_past_endings_come_too(session: Session) -> None:
    queue = CompletionQueue()
    call = session.call_async(1)
    assert call.wait(PATIENCE_S)
    queue.watch(call, 0)
    assert queue.take(0) == [0]
    with fails_with("unknown_handler"):
        call.result()
    wrong: Any = session
    with pytest.raises(TypeError, match="must be an Operation"):
        queue.watch(wrong)


def test_messages_come_through_post(server: Node, session: Session) -> None:
    queue = CompletionQueue()
    server.on_message(1, queue.post)
    server.on_message(2, queue.post, with_session=True)
    session.send_async(1, b"one")
    session.send_async(2, b"two")
    first, (sender, second) = take(queue, 2)
    assert (first, second, sender.info.peer_name) == (b"one", b"two", session.node.name)


def test_a_handler_cannot_wait_for_a_queue(server: Node) -> None:
    with fails_with("handler_threw", "would_deadlock"):
        server.start_timer(0, CompletionQueue().take).result()


def test_a_timer_runs_on_its_worker_and_never_early() -> None:
    seen: list[tuple[int, float]] = []

    def note() -> None:
        seen.append((threading.get_ident(), time.monotonic()))

    with Node(workers=2) as node:
        start = time.monotonic()
        for worker in (0, 1, 0):
            node.start_timer(0.02, note, worker=worker).result()
    threads, times = zip(*seen)
    assert threads[0] == threads[2] and len({threading.get_ident(), *threads}) == 3
    assert times[0] >= start + 0.02


def test_a_timer_ends_unrun_if_it_is_cancelled_or_its_node_closes(server: Node) -> None:
    ran: list[None] = []
    cancelled, outlived = (server.start_timer(1000, lambda: ran.append(None)) for _ in range(2))
    cancelled.cancel()
    with fails_with("cancelled"):
        cancelled.result()
    server.close()
    with fails_with("shut_down"):
        outlived.result()
    assert not ran


def test_a_timer_can_be_awaited_or_start_a_coroutine(server: Node) -> None:
    async def main() -> None:
        rung = asyncio.Event()

        async def ring() -> None:
            rung.set()

        await server.start_timer(0)
        server.start_timer(0, ring)
        await asyncio.wait_for(rung.wait(), PATIENCE_S)

    asyncio.run(main())
