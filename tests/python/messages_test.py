"""Messages, calls and their handlers."""

import pickle
import queue
import select
import socket
import socketserver
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import numpy
import pytest
from railyard import Error, Node, Session
from support import (
    MIB,
    PATIENCE_S,
    OnlyDLPack,
    eventually,
    fails_with,
    held_up,
    on_each_net,
)


@on_each_net
@pytest.mark.parametrize("size", [0, 8, 8192, 8193, 3 * MIB + 1])
def test_a_call_returns_its_reply(server: Node, session: Session, size: int) -> None:
    server.on_call(1, lambda request: request[::-1])
    request = numpy.random.default_rng(size).bytes(size)
    assert session.call(1, request) == request[::-1]


def test_any_kind_of_memory_is_a_payload_or_a_reply(server: Node, session: Session) -> None:
    array = numpy.arange(6000, dtype=numpy.int16).reshape(60, 100)
    kinds: list[Any] = [array, OnlyDLPack(array), array.data, bytearray(array.tobytes())]
    server.on_call(1, lambda request: request)
    server.on_call(2, lambda request: kinds[request[0]])
    server.on_call(3, lambda request: None)
    for number, kind in enumerate(kinds):
        assert session.call(1, kind) == session.call(2, bytes([number])) == array.tobytes()
    assert session.call(3) == b""


def test_a_handler_may_reuse_the_array_that_it_has_returned(server: Node, session: Session) -> None:
    reply = numpy.zeros(4 * MIB, numpy.uint8)

    def fill(request: bytes) -> Any:
        reply[:] = request[0]
        return reply

    server.on_call(1, fill)
    calls = [session.call_async(1, bytes([value])) for value in range(5)]
    assert [call.result() for call in calls] == [bytes([value]) * reply.size for value in range(5)]


def test_messages_queue_in_order_past_the_queue_depth(server: Node, session: Session) -> None:
    received: list[bytes] = []
    server.on_message(1, received.append)
    sent = [b"%d" % number for number in range(5000)]
    with held_up(session, server):
        for payload in sent:
            session.send_async(1, payload)
    session.flush()
    assert received == sent


def test_a_full_backlog_refuses_or_waits(server: Node) -> None:
    server.on_message(1, lambda _: None)
    with Node(queue_depth=4, backlog=0) as client:
        session = client.connect(server.address)
        with held_up(session, server):
            with fails_with("try_again"):
                for _ in range(5):
                    session.send_async(1)
            with fails_with("timed_out") as caught:
                session.send(1, timeout=0.01)
            assert caught.value.outcome == "not_delivered"
        session.send(1)


def test_a_handler_is_in_place_once_it_is_set(server: Node, session: Session) -> None:
    with ThreadPoolExecutor(1) as pool:
        with held_up(session, server):
            setting = pool.submit(server.on_call, 1, lambda _: b"set")
            with pytest.raises(TimeoutError):
                setting.result(0.05)
        setting.result()
    assert session.call(1) == b"set"


def test_a_handler_can_set_another(server: Node, session: Session) -> None:
    server.on_call(1, lambda _: server.on_call(2, lambda _: b"second"))
    session.call(1)
    assert session.call(2) == b"second"


def test_a_handler_can_answer_its_sender(server: Node, client: Node, session: Session) -> None:
    echoes: queue.Queue[tuple[Session, bytes]] = queue.Queue()
    server.on_message(1, lambda sender, payload: sender.send_async(2, payload), with_session=True)
    client.on_message(2, lambda sender, payload: echoes.put((sender, payload)), with_session=True)
    session.send(1, b"ping")
    assert {echoes.get(timeout=PATIENCE_S)} == {(session, b"ping")}


def test_a_future_answers_later(server: Node, session: Session) -> None:
    futures: list[Future[bytes]] = [Future(), Future(), Future()]
    server.on_call(1, lambda request: futures[request[0]])
    calls = [session.call_async(1, bytes([number])) for number in range(3)]
    session.flush()
    assert not calls[0].wait(0.01)
    futures[1].set_exception(Error("no", application_code=4))
    futures[2].cancel()
    futures[0].set_result(b"late")
    assert calls[0].result() == calls[0].result() == b"late"
    with fails_with("application", "no") as caught:
        calls[1].result()
    assert caught.value.application_code == 4
    with fails_with("application", "cancelled"):
        calls[2].result()


def test_an_exception_fails_its_operation(
    server: Node, session: Session, caplog: pytest.LogCaptureFixture
) -> None:
    def refuse(_: bytes) -> None:
        raise Error("no such key", application_code=2)

    server.on_call(1, refuse)
    with fails_with("application", "no such key") as caught:
        session.call(1)
    assert (caught.value.application_code, caught.value.outcome) == (2, "delivered")
    assert vars(pickle.loads(pickle.dumps(caught.value))) == vars(caught.value)
    assert not caplog.records

    wrong: Any = "text"
    server.on_call(2, lambda _: wrong)
    server.on_message(2, lambda _: 1 // 0)
    with fails_with("application", "TypeError: the reply must be bytes"):
        session.call(2)
    with fails_with("handler_threw"):
        session.send(2)
    with fails_with("unknown_handler"):
        session.call(3)
    assert caplog.messages == ["the call handler 2 failed", "the message handler 2 failed"]
    assert "ZeroDivisionError" in caplog.text


def test_a_handler_cannot_block(server: Node, session: Session) -> None:
    server.on_call(1, lambda sender, _: sender.call(1), with_session=True)
    with fails_with("application", "would_deadlock"):
        session.call(1)


def test_a_flush_reports_the_failure_of_a_dropped_operation(session: Session) -> None:
    session.send_async(1)
    with fails_with("unknown_handler"):
        session.flush()
    with fails_with("unknown_handler"):
        session.send(1)
    session.flush()


def test_a_call_times_out_or_is_cancelled(server: Node, session: Session) -> None:
    never: Future[bytes] = Future()
    server.on_call(1, lambda _: never)
    server.on_call(2, lambda _: Future())
    with fails_with("no_reply"):
        session.call(2)
    with fails_with("timed_out"):
        session.call(1, timeout=0.02)
    call = session.call_async(1)
    call.cancel()
    with fails_with("cancelled"):
        call.result()
    never.cancel()


def test_a_call_times_out_while_its_own_worker_is_held_up(server: Node) -> None:
    session = server.connect(server.address)
    with held_up(session, server), fails_with("timed_out"):
        session.call(1, timeout=0.01)


def test_threads_share_a_session(server: Node, session: Session) -> None:
    server.on_call(1, lambda request: request)
    requests = [b"%d" % number for number in range(1000)]
    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(lambda request: session.call(1, request), requests)) == requests


def test_each_worker_runs_the_handlers_and_keeps_its_thread_locals(client: Node) -> None:
    local = threading.local()

    def count(_: bytes) -> bytes:
        local.calls = getattr(local, "calls", 0) + 1
        return bytes([local.calls])

    with Node(workers=2) as server:
        server.on_call(1, count)
        sessions = [client.connect(server.address, peer_worker=worker) for worker in (0, 1)]
        assert [sessions[worker].call(1)[0] for worker in (0, 0, 1, 0, 1)] == [1, 2, 1, 3, 2]


def test_a_session_reports_its_events(server: Node, client: Node) -> None:
    events: list[str] = []
    server.on_session(lambda _, event: events.append(event))
    with client.connect(server.address) as session:
        assert (session.info.peer_name, session.info.driver) == (server.name, "shm")
        assert session.error is None
    eventually(lambda: events == ["up", "down"] and session.error)
    with fails_with("closed"):
        session.send(1)


@pytest.mark.parametrize("net", ["tcp0(lo)"])
def test_a_session_says_whether_it_is_encrypted(server: Node, session: Session) -> None:
    """Loopback goes in the clear, unless a proxy may be one end of a tunnel."""

    class Relay(socketserver.BaseRequestHandler):
        def handle(self) -> None:
            near, (host, port) = self.request, server.address.split(":")
            with socket.create_connection((host, int(port))) as far, suppress(ConnectionError):
                while data := (source := select.select([near, far], [], [])[0][0]).recv(MIB):
                    (far if source is near else near).sendall(data)

    assert not session.info.encrypted
    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Relay) as proxy:
        proxy.daemon_threads = True
        threading.Thread(target=proxy.serve_forever, args=(0.01,), daemon=True).start()
        with Node(net="tcp0(lo)") as distant:
            info = distant.connect(f"127.0.0.1:{proxy.server_address[1]}").info
        proxy.shutdown()
    assert info.encrypted


def test_only_true_admits_a_session(server: Node, client: Node) -> None:
    verdicts: dict[bytes, Any] = {b"friend": True, b"foe": False, b"forgotten": None}
    server.on_accept(lambda _, greeting: verdicts[greeting])
    client.connect(server.address, greeting=b"friend")
    for greeting, text in [(b"foe", "said no"), (b"forgotten", "True or False"), (b"", "KeyError")]:
        with fails_with("rejected", text):
            client.connect(server.address, greeting=greeting)
