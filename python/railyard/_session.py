"""Sessions, and the operations that they carry."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Self, TypeAlias

from . import _core, _process
from ._arguments import (
    Indices,
    Memory,
    Stream,
    choice,
    deadline_after,
    handler_id,
    indices_of,
    integer,
    small_bytes,
    stream_to_follow,
    type_error,
)
from ._errors import Error
from ._memory import PageList, Region, RemotePageList
from ._operation import Operation, blocking, started

if TYPE_CHECKING:
    from ._node import Node

AtomicOp: TypeAlias = Literal["add", "swap", "compare_swap", "and", "or", "xor"]
Notification: TypeAlias = tuple[int, bytes] | None

ATOMIC_OPS = ("add", "swap", "compare_swap", "and", "or", "xor")


class SessionInfo(NamedTuple):
    """Describes a session's peer, and the lane that small messages take now."""

    peer: str
    peer_name: str
    peer_incarnation: int
    peer_worker: int
    peer_workers: int
    local_nid: str
    peer_nid: str
    driver: str
    encrypted: bool


def _notification(notify: object) -> Notification:
    if notify is None:
        return None
    if not isinstance(notify, tuple) or len(notify) != 2:
        raise type_error("notify", "a pair of a handler's number and bytes", notify)
    return handler_id(notify[0]), small_bytes("a notification", notify[1])


def _require_writable(local: Region | PageList) -> None:
    # The library sees only the pages' protection, and `bytes` lie in writable pages.
    if local._is_read_only:
        raise ValueError("the region is read-only; get into one of writable memory")


class Session:
    """The ordered, exactly-once conversation with one worker of a peer, from `Node.connect`.

    Any thread may use it. One that is down stays down: connect again. The side that connected
    closes it when it is collected.

    Every `timeout` is in seconds, and None sets no limit. GPU memory waits for the work that is in
    `stream`, which is a `torch.cuda.Stream` or a handle, and by default the default stream.
    """

    __module__ = "railyard"

    def __init__(self, node: "Node", worker: int, core: _core.Session) -> None:
        self.node = node
        self._worker = worker
        self._polled = node._polled(worker)
        self._core = core

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Session) and self._core.identity() == other._core.identity()

    def __hash__(self) -> int:
        return hash(self._core.identity())

    @property
    def info(self) -> SessionInfo:
        """The peer's address and name, and the rail in use."""
        _process.require_unforked()
        return SessionInfo(*self._core.info())

    @property
    def error(self) -> Error | None:
        """Why the session is down, or None if it is not."""
        _process.require_unforked()
        try:
            self._core.check()
        except Error as error:
            return error.with_traceback(None)
        return None

    def close(self) -> None:
        """Refuses new operations, and goes down once the others have ended. It does not wait."""
        self._core.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _message(
        self, submit: Callable[..., None], payload: Memory, stream: Stream, timeout: float | None
    ) -> Operation[Any]:
        self.node._require_open()
        buffer = self.node._buffer_of("the payload", payload)
        after = stream_to_follow(stream, buffer.on_device)
        deadline = deadline_after(timeout)
        is_borrowed = after is not None or buffer.size > _core.small_message_size
        return Operation(
            self,
            self._polled,
            partial(submit, buffer, after, deadline),
            deadline,
            borrowed=buffer if is_borrowed else None,
            must_end=is_borrowed and type(payload) is not bytes,
        )

    def _send(
        self,
        handler: int,
        payload: Memory = b"",
        *,
        stream: Stream = None,
        timeout: float | None = None,
    ) -> Operation[None]:
        """Sends a message, and returns once the peer's `on_message` handler has run."""
        return self._message(
            partial(self._core.send, handler_id(handler)), payload, stream, timeout
        )

    send = blocking(_send)
    send_async = started(_send)

    def _call(
        self,
        handler: int,
        request: Memory = b"",
        *,
        stream: Stream = None,
        timeout: float | None = None,
    ) -> Operation[bytes]:
        """Sends a request to the peer's `on_call` handler, and returns the reply."""
        return self._message(
            partial(self._core.call, handler_id(handler)), request, stream, timeout
        )

    call = blocking(_call)
    call_async = started(_call)

    def _send_tagged(
        self,
        tag: int,
        payload: Memory = b"",
        *,
        data: int = 0,
        synchronous: bool = False,
        stream: Stream = None,
        timeout: float | None = None,
    ) -> Operation[None]:
        """Sends a message for the peer's `Node.receive`, and returns once the peer has it.

        One of more than 8 KiB may wait here for its receive, and a `synchronous` one always does.
        `data` goes in the envelope.
        """
        envelope = integer("tag", tag), integer("data", data)
        submit = partial(self._core.send_tagged, *envelope, bool(synchronous))
        return self._message(submit, payload, stream, timeout)

    send_tagged = blocking(_send_tagged)
    send_tagged_async = started(_send_tagged)

    def _transfer(
        self,
        submit: Callable[..., None],
        local: Region | PageList,
        notify: Notification,
        stream: Stream,
        timeout: float | None,
    ) -> Operation[None]:
        self.node._require_open()
        after = stream_to_follow(stream, local._on_device)
        deadline = deadline_after(timeout)
        submit = partial(submit, _notification(notify), after, deadline)
        return Operation(self, self._polled, submit, deadline, borrowed=local, must_end=True)

    def _range(
        self, is_put: bool, region: Region, key: bytes, offset: int, remote: int, size: int | None
    ) -> Callable[..., None]:
        if not isinstance(region, Region):
            raise type_error("region", "a Region, from Node.register", region)
        offset = integer("offset", offset)
        return partial(
            self._core.transfer_range,
            is_put,
            region._core,
            offset,
            small_bytes("key", key),
            integer("remote_offset", remote),
            max(region.size - offset, 0) if size is None else integer("size", size),
        )

    def _put(
        self,
        region: Region,
        key: bytes,
        *,
        offset: int = 0,
        remote_offset: int = 0,
        size: int | None = None,
        notify: Notification = None,
        stream: Stream = None,
        timeout: float | None = None,
    ) -> Operation[None]:
        """Writes `size` bytes of a region, by default all from `offset` on, to a peer's memory.

        It returns once they are visible there. With `notify=(handler, payload)`, that message
        reaches the peer after the bytes, and has been handled too.
        """
        submit = self._range(True, region, key, offset, remote_offset, size)
        return self._transfer(submit, region, notify, stream, timeout)

    put = blocking(_put)
    put_async = started(_put)

    def _get(
        self,
        region: Region,
        key: bytes,
        *,
        offset: int = 0,
        remote_offset: int = 0,
        size: int | None = None,
        notify: Notification = None,
        stream: Stream = None,
        timeout: float | None = None,
    ) -> Operation[None]:
        """Reads a peer's memory into a region. The arguments are those of `put`."""
        submit = self._range(False, region, key, offset, remote_offset, size)
        _require_writable(region)
        return self._transfer(submit, region, notify, stream, timeout)

    get = blocking(_get)
    get_async = started(_get)

    def _pages(
        self,
        is_put: bool,
        pages: PageList,
        indices: Indices,
        remote: RemotePageList,
        remote_indices: Indices | None,
    ) -> Callable[..., None]:
        if not isinstance(pages, PageList):
            raise type_error("pages", "a PageList", pages)
        if not isinstance(remote, RemotePageList):
            raise type_error("remote_pages", "a RemotePageList", remote)
        return partial(
            self._core.transfer_pages,
            is_put,
            pages._core,
            indices_of("indices", indices),
            remote._core,
            None if remote_indices is None else indices_of("remote_indices", remote_indices),
        )

    def _put_pages(
        self,
        pages: PageList,
        indices: Indices,
        remote_pages: RemotePageList,
        remote_indices: Indices | None = None,
        *,
        notify: Notification = None,
        stream: Stream = None,
        timeout: float | None = None,
    ) -> Operation[None]:
        """Writes page `indices[i]` to the peer's page `remote_indices[i]`, for each i, in one `put`.

        By default the remote indices count from 0, which suits a lease.
        """
        submit = self._pages(True, pages, indices, remote_pages, remote_indices)
        return self._transfer(submit, pages, notify, stream, timeout)

    put_pages = blocking(_put_pages)
    put_pages_async = started(_put_pages)

    def _get_pages(
        self,
        pages: PageList,
        indices: Indices,
        remote_pages: RemotePageList,
        remote_indices: Indices | None = None,
        *,
        notify: Notification = None,
        stream: Stream = None,
        timeout: float | None = None,
    ) -> Operation[None]:
        """Reads the peer's pages into ours. The arguments are those of `put_pages`."""
        submit = self._pages(False, pages, indices, remote_pages, remote_indices)
        _require_writable(pages)
        return self._transfer(submit, pages, notify, stream, timeout)

    get_pages = blocking(_get_pages)
    get_pages_async = started(_get_pages)

    def _atomic(
        self,
        op: AtomicOp,
        key: bytes,
        operand: int,
        *,
        remote_offset: int = 0,
        expected: int | None = None,
        size: Literal[4, 8] = 8,
        timeout: float | None = None,
    ) -> Operation[int]:
        """Changes an aligned word of `size` bytes in a peer's host memory, exactly once.

        It returns the word's old value, unsigned. Only "compare_swap" takes `expected`.
        """
        self.node._require_open()
        if size not in (4, 8):
            raise ValueError(f"size must be 4 or 8, not {size!r}")
        number = choice("op", op, ATOMIC_OPS)
        if (op == "compare_swap") == (expected is None):
            raise ValueError("compare_swap needs expected, and no other op takes it")
        deadline = deadline_after(timeout)
        submit = partial(
            self._core.atomic,
            number,
            small_bytes("key", key),
            integer("remote_offset", remote_offset),
            integer("operand", operand, 8 * size, may_be_negative=True),
            integer("expected", expected or 0, 8 * size, may_be_negative=True),
            size,
            deadline,
        )
        return Operation(self, self._polled, submit, deadline)

    atomic = blocking(_atomic)
    atomic_async = started(_atomic)

    def _flush(self, *, timeout: float | None = None) -> Operation[None]:
        """Makes a round trip, which ends after every earlier put, get, atomic and message.

        It fails if an `Operation` of this object has failed, and was dropped without being asked.
        """
        self.node._require_open()
        deadline = deadline_after(timeout)
        return Operation(self, self._polled, partial(self._core.flush, deadline), deadline)

    flush = blocking(_flush)
    flush_async = started(_flush)
