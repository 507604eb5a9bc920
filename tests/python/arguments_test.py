"""A wrong argument raises an error that says what is wrong."""

from typing import Any

import numpy
import pytest
from railyard import Node, PageList, RemotePageList, Session, copy
from support import OnlyDLPack, fails_with

each_protocol = pytest.mark.parametrize("wrap", [numpy.asarray, OnlyDLPack])


@pytest.mark.parametrize("value", ["text", 7, None, [1, 2]])
def test_what_is_no_memory(client: Node, session: Session, value: Any) -> None:
    complaint = f"must be bytes, an array or a tensor .*, not {type(value).__name__}"
    for use in (client.register, lambda x: session.call(1, x), lambda x: client.receive(x, 1)):
        with pytest.raises(TypeError, match=complaint):
            use(value)


def test_python_objects_are_no_memory(client: Node) -> None:
    for kind in (numpy.dtype(object), numpy.dtype([("name", object)])):
        with pytest.raises(TypeError, match="holds Python objects"):
            client.register(numpy.zeros(4, kind))
    assert client.register(numpy.zeros(4, [("Offset", "i4")])).size == 16


@each_protocol
def test_an_array_that_is_not_contiguous(client: Node, session: Session, wrap: Any) -> None:
    square = numpy.zeros((4, 4))
    for array in (square[::2], square.T, square[::-1]):
        for use in (client.register, lambda x: session.send(1, x), lambda x: client.receive(x, 1)):
            with pytest.raises(ValueError, match="not contiguous"):
                use(wrap(array))
    sizes = [
        client.register(wrap(each)).size
        for each in (square[1:2], square[:0, ::2], square[1, 1, ...])
    ]
    assert sizes == [32, 0, 8]


@each_protocol
def test_an_array_that_is_read_only(client: Node, session: Session, wrap: Any) -> None:
    array = numpy.zeros(8)
    array.flags.writeable = False
    region = client.register(wrap(array), "read")
    remote = RemotePageList(region.key, 8)
    for use in (
        lambda: client.register(wrap(array)),
        lambda: client.register(wrap(array), "write"),
        lambda: client.receive(wrap(array), 1),
        lambda: copy(wrap(array), bytes(8)),
        lambda: session.get(region, region.key),
        lambda: session.get_pages(PageList(region, 8), [0], remote),
    ):
        with pytest.raises(ValueError, match="is read-only"):
            use()
    with fails_with("access_denied"):
        PageList(region, 8).lease([0])


def test_other_arguments(client: Node, session: Session) -> None:
    node: Any = client
    over: Any = session
    region = client.allocate(8)
    key = region.key
    cases: list[tuple[type[Exception], str, Any]] = [
        (TypeError, "handler's number must be an integer, not str", lambda: over.call("1")),
        (ValueError, "from 0 to 65535, not 65536", lambda: over.send(65536)),
        (TypeError, "timeout must be a number", lambda: over.call(1, timeout="1s")),
        (ValueError, "timeout must be at least 0", lambda: over.call(1, timeout=-1)),
        (ValueError, "timeout must be at least 0", lambda: over.call(1, timeout=float("nan"))),
        (TypeError, "must be a Region, from Node.register", lambda: over.put(bytearray(8), key)),
        (TypeError, "key must be bytes, not Region", lambda: over.put(region, region)),
        (ValueError, "offset must be from 0", lambda: over.put(region, key, offset=-1)),
        (TypeError, "notify must be a pair", lambda: over.put(region, key, notify=1)),
        (TypeError, "pages must be a PageList", lambda: over.put_pages(region, [0], key)),
        (ValueError, "op must be one of 'add'", lambda: over.atomic("sub", key, 1)),
        (ValueError, "needs expected", lambda: over.atomic("compare_swap", key, 1)),
        (ValueError, "to 4294967295", lambda: over.atomic("add", key, 1 << 32, size=4)),
        (ValueError, "tag must be from 0", lambda: over.send_tagged(-1)),
        (ValueError, "rights must be one of", lambda: node.register(bytearray(8), "rw")),
        (TypeError, "a handler must be callable", lambda: node.on_call(1, b"reply")),
        (TypeError, "address must be a string", lambda: node.connect(("127.0.0.1", 1))),
        (ValueError, "delay must be at least 0", lambda: node.start_timer(-1)),
        (ValueError, "no worker 1", lambda: node.probe(1, worker=1)),
    ]
    for kind, complaint, use in cases:
        with pytest.raises(kind, match=complaint):
            use()
    with fails_with("bad_key"):
        session.put(region, key[:-1])
