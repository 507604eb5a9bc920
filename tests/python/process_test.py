"""Ctrl-C, garbage collection, exit and fork, each in a process of its own."""

import gc
import signal
import weakref

import pytest
from railyard import Node, Session
from support import eventually, run_script

PAIR = """
    import asyncio, concurrent.futures, gc, os, signal, sys, threading, time
    import railyard
    server, client = railyard.Node(net="tcp0(lo)"), railyard.Node(net="tcp0(lo)")
    server.on_call(1, lambda request: request)
    entered, released = threading.Event(), threading.Event()
    never = concurrent.futures.Future()
    server.on_call(2, lambda _: never)
    server.on_message(3, lambda _: entered.set() or released.wait())
    session = client.connect(server.address)
    buffer = bytearray(1 << 20)
    ours, theirs = client.register(buffer), server.register(bytearray(b"x" * len(buffer)))
"""

# The signal comes once the main thread is inside the package.
INTERRUPT = """
    def interrupt():
        main = threading.main_thread().ident
        while sys._current_frames()[main].f_code.co_name != "wait_until":
            time.sleep(0.001)
        os.kill(os.getpid(), signal.SIGINT)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    session.send_async(3)
    entered.wait()
    threading.Thread(target=interrupt).start()
"""


@pytest.mark.parametrize(
    "wait",
    [
        "session.call(1)",
        "session.get(ours, theirs.key)",
        "session.get_async(ours, theirs.key).result()",
        "client.receive(buffer, 1)",
        "client.connect(server.address, wait=True)",
    ],
)
def test_ctrl_c_interrupts_and_the_buffer_is_left_alone(wait: str) -> None:
    script = f"""
        try:
            {wait}
            sys.exit("it was not interrupted")
        except KeyboardInterrupt:
            released.set()
        server.on_message(4, lambda sender, _: sender.send_tagged_async(1, b"x"), with_session=True)
        session.send(4)
        assert session.call(1, b"usable") == b"usable"
        assert client.probe(1).size == 1
        assert not any(buffer)
    """
    assert run_script(PAIR, INTERRUPT, script).stderr == ""


def test_ctrl_c_ends_the_program() -> None:
    done = run_script(PAIR, INTERRUPT, "server.close(None)", status=-signal.SIGINT)
    assert done.stderr.endswith("KeyboardInterrupt\n")


def test_no_order_of_collection_matters() -> None:
    script = """
        import gc, random, railyard
        def everything():
            server, client = railyard.Node(), railyard.Node()
            server.on_call(1, lambda request: request)
            session = client.connect(server.address)
            ours, theirs = client.register(bytearray(1 << 22)), server.allocate(1 << 22)
            pages = railyard.PageList(theirs, 4096)
            lease = pages.lease(range(1024))
            session.send_tagged(2, b"claimed")
            return [
                server, client, session, ours, theirs, theirs.memory, pages, lease, server.claim(2),
                server.receive_async(bytearray(1 << 20), 1), session.call_async(1, bytearray(1 << 20)),
                session.put_async(ours, lease.key), session.get_async(ours, theirs.key),
            ]
        for seed in range(12):
            objects = everything()
            random.Random(seed).shuffle(objects)
            if seed % 2:
                objects.append(objects)
                del objects
                gc.collect()
            else:
                while objects:
                    objects.pop()
    """
    assert "Traceback" not in run_script(script).stderr


def test_a_node_that_only_its_handler_refers_to_is_collected(client: Node) -> None:
    class Service:
        def __init__(self) -> None:
            self.node = Node()
            self.node.on_call(1, lambda _: self.node.name.encode())

    service = Service()
    alive = weakref.ref(service)
    session = client.connect(service.node.address)
    assert session.call(1) == service.node.name.encode()
    del service
    eventually(lambda: gc.collect() >= 0 and alive() is None and session.error)


def test_a_session_keeps_its_node(server: Node) -> None:
    server.on_call(1, lambda request: request)
    session = Node().connect(server.address)
    gc.collect()
    assert session.call(1, b"alive") == b"alive"


def test_a_handler_may_drop_the_last_reference_to_its_node(client: Node) -> None:
    nodes = [Node()]
    nodes[0].on_message(1, lambda _: nodes.clear())
    session: Session = client.connect(nodes[0].address)
    session.send_async(1)
    eventually(lambda: session.error)


EXITS = {
    "idle": "",
    "under_way": """
        pending = [session.put_async(ours, theirs.key) for _ in range(200)]
        pending += [session.call_async(2), client.receive_async(buffer, 1)]
    """,
    "in_a_cycle": "cycle = [server, client, session, ours]; cycle.append(cycle)",
    "daemons_that_wait": """
        def forever(work):
            while True:
                try:
                    work()
                except railyard.Error:
                    pass
        waiting = client.receive_async(bytearray(1), 2)
        for work in (
            lambda: session.call(1, buffer),
            lambda: client.receive(buffer, 1),
            lambda: client.register(bytearray(1 << 20)),
            lambda: railyard.copy(buffer, bytes(1 << 20)),
            waiting.result,
            client.status,
            railyard.Node,
        ):
            threading.Thread(target=forever, args=(work,), daemon=True).start()
        time.sleep(0.1)
    """,
    "a_handler_that_sleeps": "session.send_async(3); entered.wait()",
    "a_handler_that_spins": """
        def spin(_):
            entered.set()
            while True:
                time.sleep(0)
        server.on_message(4, spin)
        session.send_async(4)
        entered.wait()
    """,
    "daemons_that_poll": """
        polled = railyard.Node(net="tcp0(lo)", launch=False)
        polled.on_call(1, lambda request: entered.set())
        polled.poll()
        caller = client.connect_async(polled.address)
        def forever(work):
            try:
                while True:
                    work()
            except railyard.Error:
                pass
        for work in (polled.poll, lambda: polled.probe(1), lambda: caller.result().call(1)):
            threading.Thread(target=forever, args=(work,), daemon=True).start()
        entered.wait()
    """,
    "a_timer_that_waits": "client.start_timer(1000, print)",
    "a_task_that_waits": """
        async def main():
            asyncio.ensure_future(session.call_async(2))
            await session.flush_async()
        asyncio.run(main())
    """,
    "a_late_finalizer": """
        class Late:
            def __del__(self, node=client, Error=railyard.Error):
                try:
                    node.status()
                except Error:
                    node.close()
        late = Late()
    """,
}


@pytest.mark.parametrize("state", EXITS)
def test_an_exit_keeps_its_status(state: str) -> None:
    assert "Traceback" not in run_script(PAIR, EXITS[state], "sys.exit(7)", status=7).stderr


def test_an_exit_delivers_what_was_sent(server: Node) -> None:
    received: list[bytes] = []
    server.on_message(1, received.append)
    run_script(f"""
        import railyard, railyard._process
        railyard._process.DRAIN_S = 60
        session = railyard.Node().connect("{server.address}")
        for _ in range(100):
            session.send_async(1, bytes(100_000))
    """)
    assert len(received) == 100


def test_a_forked_child_is_told_to_spawn() -> None:
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)
        pending = session.call_async(2)
        lease = railyard.PageList(ours, 8).lease([0])
        queue = railyard.CompletionQueue()
        child = os.fork()
        if child == 0:
            for use in (
                railyard.Node, client.status, pending.result, pending.wait, lease.revoke,
                lambda: session.call(1), lambda: client.register(buffer), lambda: session.info,
                client.poll, lambda: client.start_timer(0), queue.take, queue.post,
            ):
                try:
                    use()
                except railyard.Error as error:
                    assert error.code == "shut_down" and "spawn" in str(error), error
                else:
                    sys.exit(f"{use} worked")
            with client, session, ours:
                del server, theirs, pending, lease
                gc.collect()
            sys.exit(5)
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 5
        session.get(ours, theirs.key)
        assert session.call(1, buffer) == theirs.memory
        server.close(0)
    """
    run_script(PAIR, script)


def test_a_child_that_was_forked_before_the_first_node_has_its_own() -> None:
    run_script("""
        import os, railyard
        child = os.fork()
        with railyard.Node() as node:
            node.connect(node.address)
        assert child == 0 or os.waitpid(child, 0)[1] == 0
    """)
