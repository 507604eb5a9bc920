"""Nodes, and the receives that they post."""

import json
import time
import weakref
from collections.abc import Awaitable, Callable
from concurrent.futures import Future
from functools import partial
from typing import Any, Literal, NamedTuple, Self, TypeAlias, overload

from . import _core, _process
from ._arguments import (
    RIGHTS,
    Memory,
    Rights,
    buffer_of,
    choice,
    deadline_after,
    handler_id,
    integer,
    small_bytes,
    type_error,
)
from ._errors import Error
from ._handlers import Handler, Kind, dispatcher
from ._memory import Region
from ._operation import Operation, blocking, started
from ._session import Session
from ._settings import Setting, settings_of

Reply: TypeAlias = Memory | Awaitable[Memory | None] | Future[Any] | None
SessionEvent: TypeAlias = Literal["up", "restarted", "down"]

EVERY_BIT = (1 << 64) - 1


class Envelope(NamedTuple):
    """Describes a tagged message. `size` is in bytes, and `data` is what its sender gave."""

    session: Session
    tag: int
    size: int
    data: int


class Claim:
    """A tagged message that `Node.claim` has set aside. Dropping this discards the message."""

    __module__ = "railyard"

    def __init__(self, node: "Node", worker: int, core: _core.ClaimedMessage) -> None:
        self.envelope = node._envelope_of(worker, core.envelope())
        self._node = node
        self._worker = worker
        self._core = core

    def _receive(self, buffer: Memory, *, timeout: float | None = None) -> Operation[Envelope]:
        """Receives the message into `buffer`, as `Node.receive` does."""
        self._node._require_open()
        submit = partial(self._core.receive, self._node._workers[self._worker])
        return self._node._receive_into(self._worker, submit, buffer, timeout)

    receive = blocking(_receive)
    receive_async = started(_receive)


class Node:
    """A dataplane: rails, and workers that run on unpinned threads of their own.

    The keywords are the library's settings, such as `listen="0.0.0.0:7000"`, `peer_timeout="5s"`
    or `net=["shm", "tcp0(eth0)"]`. The others come from `RAILYARD_` variables. A server whose peers
    may be waiting for it passes `launch=False`, sets its handlers, and then calls `launch` or `poll`.

    Peers connect to `address`, the tools find the node by `name`, and `incarnation` tells this run
    from others. Any thread may use a node. It closes when it is collected, or at exit.
    """

    __module__ = "railyard"

    def __init__(self, *, launch: bool = True, **settings: Setting) -> None:
        self._lifetime = lifetime = _process.Lifetime(settings_of(settings))
        finalizer = weakref.finalize(
            self, lambda: lifetime.end(time.monotonic() + _process.DRAIN_S)
        )
        finalizer.atexit = False  # At exit, all the nodes drain at once.
        self._core = lifetime.node
        self.address, self.name, self.incarnation, count = self._core.identity()
        self._workers = [self._core.worker(index) for index in range(count)]
        self._handlers: dict[tuple[Kind, int], Handler] = {}
        self._dispatched: set[tuple[Kind, int]] = set()  # Every worker looks these up already.
        self._knows_gpus = self._core.setting("gpu-memory") != "off"
        self._driver: Literal["launch", "poll"] | None = None
        if launch:
            self.launch()

    def __repr__(self) -> str:
        return f"<railyard.Node {self.name} at {self.address}{', closed' if self.closed else ''}>"

    def launch(self) -> None:
        """Starts the workers of a node that was made with `launch=False`."""
        self._choose_driver("launch")
        self._core.launch()

    def poll(self, timeout: float | None = 0, *, worker: int = 0) -> int:
        """Runs a worker and its handlers on this thread, for a node made with `launch=False`.

        It waits up to `timeout` seconds for work, and says how much it did. Any thread may poll,
        one at a time. From the first poll on, the blocking forms poll their worker too, but
        awaiting does not. Nothing moves while no thread polls.
        """
        _process.require_may_block()
        polled, deadline = self._workers[self._worker_index(worker)], deadline_after(timeout)
        while True:
            self._choose_driver("poll")
            work = polled.poll(_process.end_of_slice(deadline))
            if work or time.monotonic() >= deadline:
                return work

    def start_timer(
        self, delay: float, handler: Callable[[], object] | None = None, *, worker: int = 0
    ) -> Operation[None]:
        """Runs `handler()` on a worker after `delay` seconds, as `on_message` runs its own.

        The operation ends then, unless it is cancelled. A handler keeps the node alive meanwhile.
        """
        self._require_running()
        worker, when = self._worker_index(worker), deadline_after(delay, "delay")
        dispatch = None
        if handler is not None:
            dispatch = partial(Handler("timer", 0, handler, False).run, self, worker)
        submit = partial(_core.start_timer, self._workers[worker], when, dispatch)
        operation: Operation[None] = Operation(self, self._polled(worker), submit)
        operation._start()
        return operation

    @property
    def closed(self) -> bool:
        """Whether the node has stopped."""
        return self._lifetime.is_over()

    def close(self, timeout: float | None = _process.DRAIN_S) -> bool:
        """Gives what is under way `timeout` seconds to end, fails the rest, and stops the node.

        It says whether nothing was cut short. Inside a handler it does not wait, and says False.
        """
        return self._lifetime.end(deadline_after(timeout))

    def close_async(self, timeout: float | None = _process.DRAIN_S) -> Operation[bool]:
        """Starts `close`, and returns its `Operation`. Coroutine handlers can finish meanwhile."""
        _process.require_unforked()
        self._lifetime.begin_end(deadline_after(timeout))
        operation: Operation[bool] = Operation(self, None, None)
        operation._core = self._lifetime.shutdown
        return operation

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.close_async()

    def status(self) -> dict[str, Any]:
        """Returns what `railyard status --json` prints: rails, peers, workers, regions and more."""
        self._require_open()
        status: dict[str, Any] = json.loads(self._core.status())
        return status

    def reload_cluster_keys(self) -> None:
        """Reads the key file again."""
        self._require_open()
        self._core.reload_cluster_keys()

    @overload
    def on_message(self, number: int, handler: Callable[[bytes], object]) -> None: ...

    @overload
    def on_message(
        self,
        number: int,
        handler: Callable[[Session, bytes], object],
        *,
        with_session: Literal[True],
    ) -> None: ...

    def on_message(self, number: int, handler: Any, *, with_session: bool = False) -> None:
        """Has `handler(payload)`, or `handler(session, payload)`, take the messages to `number`.

        It runs as in `on_call`. If it raises an exception, the send fails with "handler_threw".
        A coroutine's message counts as handled once its task is scheduled.
        """
        self._set_handler("message", handler_id(number), handler, with_session)

    @overload
    def on_call(self, number: int, handler: Callable[[bytes], Reply]) -> None: ...

    @overload
    def on_call(
        self,
        number: int,
        handler: Callable[[Session, bytes], Reply],
        *,
        with_session: Literal[True],
    ) -> None: ...

    def on_call(self, number: int, handler: Any, *, with_session: bool = False) -> None:
        """Has `handler(request)`, or `handler(session, request)`, answer the calls to `number`.

        A plain function runs on a worker and holds it up, so it must be quick, and cannot use the
        blocking forms. It may return a `concurrent.futures.Future` of the reply. A coroutine runs
        in the event loop that set it. An exception fails the call with "application".

        Outside a handler, this returns once every worker has the new one.
        """
        self._set_handler("call", handler_id(number), handler, with_session)

    def on_session(self, handler: Callable[[Session, SessionEvent], object]) -> None:
        """Tells `handler(session, event)` of "up", "down" and a peer that has "restarted"."""
        self._set_handler("session", 0, handler, True)

    def on_accept(self, handler: Callable[[Session, bytes], bool]) -> None:
        """Lets `handler(session, greeting)` admit each new session with True, or reject it.

        The text of an exception reaches the peer.
        """
        self._set_handler("accept", 0, handler, True)

    def _connect(
        self,
        address: str,
        *,
        wait: bool = False,
        greeting: bytes = b"",
        worker: int = 0,
        peer_worker: int | None = None,
        timeout: float | None = None,
    ) -> Operation[Session]:
        """Opens a session to `HOST[:PORT]`, and returns it once it is up.

        With `wait`, it waits for a peer that has not started, where it would otherwise fail.
        """
        self._require_running()
        if not isinstance(address, str):
            raise type_error("address", 'a string such as "10.0.0.5:7000"', address)
        deadline = deadline_after(timeout)
        core = self._workers[self._worker_index(worker)].connect(
            address,
            None if peer_worker is None else integer("peer_worker", peer_worker, 32),
            small_bytes("greeting", greeting),
            bool(wait),
        )
        session = Session(self, worker, core)
        submit = partial(core.flush, deadline)
        operation: Operation[Session] = Operation(session, session._polled, submit, deadline)
        operation._convert = lambda _: session
        operation._undo = core.close
        return operation

    connect = blocking(_connect)
    connect_async = started(_connect)

    def register(self, memory: Memory, rights: Rights = "read_write") -> Region:
        """Makes a region of a contiguous array or tensor, on the CPU or a GPU, with no copy.

        The region keeps the object alive. `rights` says what peers may do with its key.
        """
        self._require_open()
        number = choice("rights", rights, RIGHTS)
        remedy = "register it with rights='read'" if "write" in rights else ""
        buffer = self._buffer_of("the memory", memory, remedy)
        region = Region(self, self._core.register(buffer, number), buffer.size, buffer.on_device)
        region._registered = memory
        region._is_read_only = buffer.read_only
        return region

    def allocate(self, size: int, device: str = "cpu", rights: Rights = "read_write") -> Region:
        """Makes a region of `size` new bytes, on "cpu" or on a device such as "cuda:0".

        Host memory is zeroed, and peers on this host map it, which makes a put or get one `memcpy`.
        """
        self._require_open()
        size, device = integer("size", size), str(device)
        on_device = device != "cpu"
        core = self._core.allocate(
            size, device if on_device else "", choice("rights", rights, RIGHTS)
        )
        region = Region(self, core, size, on_device)
        region._gpu = int(device.partition(":")[2]) if on_device else None
        return region

    def _receive(
        self,
        buffer: Memory,
        tag: int,
        *,
        mask: int = EVERY_BIT,
        session: Session | None = None,
        worker: int = 0,
        timeout: float | None = None,
    ) -> Operation[Envelope]:
        """Receives the first tagged message whose tag equals `tag` in the bits of `mask`.

        It must come by `session` if that is given, and otherwise by any session of `worker`. One
        that is longer than `buffer` fills that, and raises "truncated".
        """
        worker, wanted = self._filter(tag, mask, session, worker)
        submit = partial(_core.receive, self._workers[worker], wanted)
        return self._receive_into(worker, submit, buffer, timeout)

    receive = blocking(_receive)
    receive_async = started(_receive)

    def _probe(
        self,
        tag: int,
        *,
        mask: int = EVERY_BIT,
        session: Session | None = None,
        worker: int = 0,
        timeout: float | None = None,
    ) -> Operation[Envelope]:
        """Describes the message that such a `receive` would get, and leaves it to be received."""
        worker, wanted = self._filter(tag, mask, session, worker)
        submit = partial(_core.probe, self._workers[worker], wanted, deadline_after(timeout))
        operation: Operation[Envelope] = Operation(self, self._polled(worker), submit, must_end=True)
        operation._convert = partial(self._envelope_of, worker)
        return operation

    probe = blocking(_probe)
    probe_async = started(_probe)

    def _claim(
        self,
        tag: int,
        *,
        mask: int = EVERY_BIT,
        session: Session | None = None,
        worker: int = 0,
        timeout: float | None = None,
    ) -> Operation[Claim]:
        """Sets aside the message that `probe` describes, to be received once its size is known."""
        worker, wanted = self._filter(tag, mask, session, worker)
        submit = partial(_core.claim, self._workers[worker], wanted, deadline_after(timeout))
        operation: Operation[Claim] = Operation(self, self._polled(worker), submit, must_end=True)
        operation._convert = partial(Claim, self, worker)
        return operation

    claim = blocking(_claim)
    claim_async = started(_claim)

    def _require_open(self) -> None:
        if self._lifetime.is_over():
            _process.require_unforked()
            raise Error("the node is closed", "shut_down", "not_delivered")

    def _require_running(self) -> None:
        self._require_open()
        if self._driver is None:
            detail = "the node's workers do not run yet; call launch or poll first"
            raise Error(detail, "invalid_argument")

    def _choose_driver(self, driver: Literal["launch", "poll"]) -> None:
        self._require_open()
        if self._driver not in (None, driver):
            detail = "a node is either launched or polled; for poll, make it with launch=False"
            raise Error(detail, "in_use")
        self._driver = driver

    def _polled(self, worker: int) -> _core.Worker | None:
        return self._workers[worker] if self._driver == "poll" else None

    def _worker_index(self, worker: int) -> int:
        if integer("worker", worker) >= len(self._workers):
            raise ValueError(f"the node has no worker {worker}; raise the setting workers")
        return worker

    def _buffer_of(self, name: str, memory: object, unless_read_only: str = "") -> _core.Buffer:
        buffer = buffer_of(name, memory, unless_read_only=unless_read_only)
        if not self._knows_gpus and buffer.on_device:
            raise ValueError(f"{name} is on a GPU, but the node has gpu-memory=off; use auto")
        return buffer

    def _set_handler(self, kind: Kind, number: int, function: object, with_session: bool) -> None:
        self._require_open()
        self._handlers[kind, number] = Handler(kind, number, function, with_session)
        if (kind, number) in self._dispatched:
            return
        for index, worker in enumerate(self._workers):
            dispatch = dispatcher(self, index, kind, number)
            if kind == "message":
                _core.on_message(worker, number, dispatch)
            elif kind == "call":
                _core.on_call(worker, number, dispatch)
            elif kind == "session":
                _core.on_session(worker, dispatch)
            else:
                _core.on_accept(worker, dispatch)
        # A worker could otherwise read a message that is sent next before it takes the handler.
        if self._driver and not _core.in_callback():
            for index in range(len(self._workers)):
                self.start_timer(0, worker=index).result()
            self._dispatched.add((kind, number))

    def _filter(
        self, tag: int, mask: int, session: Session | None, worker: int
    ) -> tuple[int, _core.Filter]:
        self._require_running()
        if session is not None and not isinstance(session, Session):
            raise type_error("session", "a Session or None", session)
        if session is not None and session.node is not self:
            raise ValueError("the session belongs to another node")
        bits = integer("tag", tag), integer("mask", mask, may_be_negative=True)
        wanted = _core.Filter.create(*bits, None if session is None else session._core)
        return self._worker_index(worker if session is None else session._worker), wanted

    def _receive_into(
        self, worker: int, submit: Callable[..., None], memory: Memory, timeout: float | None
    ) -> Operation[Envelope]:
        buffer = self._buffer_of("the buffer", memory, "receive into a bytearray or an array")
        submit = partial(submit, buffer, deadline_after(timeout))
        operation: Operation[Envelope] = Operation(self, self._polled(worker), submit, borrowed=buffer, must_end=True)
        operation._convert = partial(self._envelope_of, worker)
        return operation

    def _envelope_of(self, worker: int, fields: tuple[_core.Session, int, int, int]) -> Envelope:
        return Envelope(Session(self, worker, fields[0]), *fields[1:])
