"""Starting, connecting, inspecting and closing."""

import os
import socket
import threading
from pathlib import Path
from typing import Any

import pytest
from railyard import Node, PageList, Session
from support import PATIENCE_S, eventually, fails_with, held_up, run_script


def test_keywords_are_settings(tmp_path: Path) -> None:
    key_file = tmp_path / "key"
    key_file.write_text("0123456789abcdef" * 4)
    key_file.chmod(0o600)
    name = f"python-{os.getpid()}"
    with Node(
        name=name, net=["shm", "tcp0(lo)"], workers=2, checksums=True, key_file=key_file
    ) as node:
        status = node.status()
        assert (status["name"], status["address"], node.name) == (name, node.address, name)
        assert [rail["driver"] for rail in status["rails"]] == ["shm", "tcp"]
        assert len(status["workers"]) == 2
        node.reload_cluster_keys()


def test_a_bad_setting_is_named() -> None:
    with fails_with("bad_config", "lisen"):
        Node(lisen="127.0.0.1:0")
    with fails_with("bad_config", "peer-timeout"):
        Node(peer_timeout="soon")
    with pytest.raises(TypeError, match="the setting workers must be"):
        Node(workers=[1])


def test_the_status_counts_handlers_and_regions(server: Node, session: Session) -> None:
    server.on_call(7, lambda request: request)
    session.call(7)
    with server.allocate(4096):
        assert [region["size"] for region in server.status()["regions"]] == [4096]
    handlers = [{"id": 7, "kind": "call", "runs": 1}]
    eventually(lambda: server.status()["workers"][0]["handlers"] == handlers)


def test_a_connect_waits_only_if_asked(client: Node) -> None:
    with socket.socket() as reserved:
        reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        with fails_with("unreachable"):
            client.connect(address)
        with fails_with("timed_out"):
            client.connect(address, wait=True, timeout=0.05)
        connecting = client.connect_async(address, wait=True)
        assert not connecting.wait(0.15)
    with Node(listen=address, launch=False) as server:
        with fails_with("invalid_argument", "call launch or poll"):
            server.connect(client.address)
        server.on_call(1, lambda _: b"here")
        server.launch()
        assert connecting.result().call(1) == b"here"


def test_a_closed_node_says_so(server: Node, client: Node, session: Session) -> None:
    region = client.register(bytearray(8))
    pages = PageList(region, 8)
    lease = pages.lease([0])
    receiving = client.receive_async(bytearray(8), 1)
    client.close()
    assert client.closed and not server.closed
    with fails_with("shut_down"):
        receiving.result()
    uses: list[Any] = [
        client.status,
        session.flush,
        lambda: client.connect(server.address),
        lambda: client.register(bytearray(8)),
        lambda: client.allocate(8),
        lambda: client.on_message(1, print),
        lambda: client.probe(1),
        lambda: client.start_timer(0),
        client.poll,
        lambda: session.call_async(1),
        lambda: session.put(region, region.key),
        lambda: session.atomic("add", region.key, 1),
        lambda: pages.lease([0]),
    ]
    for use in uses:
        with fails_with("shut_down", "the node is closed"):
            use()
    lease.revoke()
    region.close()
    client.close()


def test_a_close_lets_operations_end(server: Node, client: Node, session: Session) -> None:
    received: list[bytes] = []
    server.on_message(1, received.append)
    for _ in range(100):
        session.send_async(1)
    assert client.close(PATIENCE_S)
    assert len(received) == 100


def test_a_close_outwaits_no_handler(server: Node, session: Session) -> None:
    with held_up(session, server):
        assert not server.close(0)
        assert server.closed


def test_a_handler_can_close_its_node(server: Node, session: Session) -> None:
    server.on_message(1, lambda _: server.close())
    session.send_async(1)
    eventually(lambda: server.closed)


def test_no_thread_that_runs_python_is_pinned(server: Node, session: Session) -> None:
    allowed = os.sched_getaffinity(os.getppid())
    seen = [os.sched_getaffinity(0)]
    server.on_message(1, lambda _: seen.append(os.sched_getaffinity(0)))
    session.send(1)
    later = threading.Thread(target=lambda: seen.append(os.sched_getaffinity(0)))
    later.start()
    later.join()
    assert seen == [allowed] * 3


def test_nodes_leave_no_thread_or_descriptor() -> None:
    run_script("""
        import os, time, railyard
        def use():
            with railyard.Node() as server, railyard.Node() as client:
                server.on_call(1, lambda request: request)
                client.connect(server.address).call(1)
        def counts():
            return [len(os.listdir(f"/proc/self/{what}")) for what in ("task", "fd")]
        use()
        before = counts()
        for _ in range(5):
            use()
        while any(now > then for now, then in zip(counts(), before)):
            time.sleep(0.01)
    """)
