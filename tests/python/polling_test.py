"""Workers that the application's own threads poll."""

import signal
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import pytest
from railyard import Node, PageList, Session
from support import MIB, PATIENCE_S, fails_with, on_each_net, run_script


@pytest.fixture
def polled(net: str) -> Iterator[Node]:
    with Node(net=net, launch=False, queue_depth=4, backlog=0) as node:
        node.poll()
        yield node


def session_to(polled: Node, client: Node) -> Session:
    connecting = client.connect_async(polled.address, timeout=PATIENCE_S)
    while not connecting.done():
        polled.poll(0.01)
    return connecting.result()


def test_handlers_run_only_in_a_poll_and_on_its_thread(polled: Node, client: Node) -> None:
    threads: list[threading.Thread] = []
    polled.on_message(1, lambda _: threads.append(threading.current_thread()))
    session = session_to(polled, client)

    def poll_for_one() -> None:
        count = len(threads)
        while len(threads) == count:
            polled.poll(None)

    pollers = [threading.Thread(target=poll_for_one, daemon=True) for _ in range(5)]
    for poller in pollers:
        assert not session.send_async(1).wait(0.02)
        poller.start()
        poller.join(PATIENCE_S)
    assert threads == pollers


@on_each_net
def test_the_blocking_forms_poll(polled: Node, server: Node) -> None:
    server.on_call(1, lambda request: request)
    server.on_message(2, lambda sender, _: sender.send_tagged_async(3, b"back"), with_session=True)
    session = polled.connect(server.address)
    ours, theirs = polled.register(bytearray(b"x" * MIB)), server.register(bytearray(MIB))
    session.put(ours, theirs.key)
    assert theirs.memory == ours.memory
    session.send(2)
    assert polled.claim(3).receive(ours.memory).size == 4
    PageList(ours, 8).lease([0]).revoke()
    with fails_with("try_again"):
        for _ in range(5):
            session.call_async(1)
    assert session.call(1, b"room") == b"room"


def test_threads_take_turns(polled: Node, server: Node) -> None:
    word = server.allocate(8)
    session = polled.connect(server.address)
    with ThreadPoolExecutor(4) as pool:
        tickets = pool.map(lambda _: session.atomic("add", word.key, 1), range(400))
        assert sorted(tickets) == list(range(400))


def test_a_node_is_launched_or_polled(polled: Node, server: Node) -> None:
    for use in (server.poll, polled.launch):
        with fails_with("in_use", "either launched or polled"):
            use()


def test_a_handler_cannot_poll(polled: Node) -> None:
    with fails_with("handler_threw", "would_deadlock"):
        polled.start_timer(0, polled.poll).result()


def test_ctrl_c_inside_a_handler_reaches_the_poll(polled: Node, client: Node) -> None:
    def interrupted(_: bytes) -> None:
        raise KeyboardInterrupt

    polled.on_call(1, interrupted)
    call = session_to(polled, client).call_async(1, timeout=PATIENCE_S)
    with pytest.raises(KeyboardInterrupt) as caught:
        while not call.done():
            polled.poll(0.01)
    while not call.done():
        polled.poll(0.01)
    with fails_with("no_reply"):
        call.result()
    assert caught.traceback[-1].name == "interrupted"


def test_ctrl_c_ends_an_idle_poll() -> None:
    script = """
        import os, signal, threading, railyard
        signal.signal(signal.SIGINT, signal.default_int_handler)
        node = railyard.Node(launch=False)
        threading.Timer(0.1, os.kill, (os.getpid(), signal.SIGINT)).start()
        while True:
            node.poll(None)
    """
    assert run_script(script, status=-signal.SIGINT).stderr.endswith("KeyboardInterrupt\n")
