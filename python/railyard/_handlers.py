"""Runs the application's handlers, on a worker or in an event loop."""

import asyncio
import inspect
import logging
import weakref
from collections.abc import Awaitable
from concurrent.futures import Future
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

from . import _core
from ._arguments import integer, type_error
from ._errors import Error
from ._session import Session

if TYPE_CHECKING:
    from ._node import Node

Kind: TypeAlias = Literal["message", "call", "session", "accept", "timer"]

_log = logging.getLogger("railyard")


async def _awaited(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


class Handler:
    """A function of the application's, and the event loop that was running when it was set."""

    def __init__(self, kind: Kind, number: int, function: Any, with_session: bool) -> None:
        if not callable(function):
            raise type_error("a handler", "callable", function)
        self.kind = kind
        self._name = f"the {kind} handler" + (f" {number}" if kind in ("message", "call") else "")
        self._function = function
        self._with_session = with_session
        self._loop: asyncio.AbstractEventLoop | None = None
        try:
            self._loop = asyncio.get_running_loop()
        except RuntimeError:
            if inspect.iscoroutinefunction(function):
                raise TypeError("set a coroutine handler inside its running event loop") from None

    def run(
        self, node: "Node", worker: int, payload: bytes, delivery: _core.Delivery
    ) -> bytes | None:
        """Returns the reason for a failure, or None."""
        is_call = self.kind == "call"
        try:
            if self.kind == "timer":
                result = self._function()
            elif not self._with_session:
                result = self._function(payload)
            else:
                argument = payload.decode() if self.kind == "session" else payload
                result = self._function(Session(node, worker, delivery.session()), argument)
            if self.kind == "accept":
                if result is not True and result is not False:
                    raise type_error("an accept handler's result", "True or False", result)
                return None if result else b"its accept handler said no"
            if result is not None and type(result) is not bytes:
                # Only a reply is worth awaiting for an operation that the handler has started.
                if inspect.isawaitable(result) and (is_call or inspect.iscoroutine(result)):
                    result = self._start_task(result)
                if isinstance(result, Future):
                    delivery.retain()  # The peer is held back if too many are unfinished.
                    result.add_done_callback(partial(self._finish, node, delivery))
                    return None
            self._answer(node, delivery, result)
        except BaseException as error:
            if node._driver == "poll" and not isinstance(error, Exception):
                raise  # Ctrl-C and `sys.exit` are meant for the thread that polls.
            return self._fail(delivery, error)
        return None

    def _start_task(self, awaitable: Awaitable[Any]) -> Future[Any]:
        if self._loop is None or self._loop.is_closed():
            if inspect.iscoroutine(awaitable):
                awaitable.close()
            raise RuntimeError("a handler that awaits must be set in an event loop that still runs")
        return asyncio.run_coroutine_threadsafe(_awaited(awaitable), self._loop)

    def _finish(self, node: "Node", delivery: _core.Delivery, future: Future[Any]) -> None:
        try:
            if future.cancelled():
                raise Error(f"{self._name} was cancelled")
            self._answer(node, delivery, future.result())
        except BaseException as error:  # noqa: BLE001 - nobody waits for the future
            self._fail(delivery, error)

    def _answer(self, node: "Node", delivery: _core.Delivery, result: object) -> None:
        if self.kind == "call":
            delivery.reply(node._buffer_of("the reply", b"" if result is None else result))

    def _fail(self, delivery: _core.Delivery, error: BaseException) -> bytes:
        code, text = 0, f"{type(error).__name__}: {error}"
        has_caller = self.kind in ("call", "accept")
        if has_caller and isinstance(error, Error) and error.code == "application":
            code, text = integer("application_code", error.application_code, 32), error.detail
        else:
            _log.error("%s failed", self._name, exc_info=error)
        reason = text.encode(errors="backslashreplace")
        if self.kind == "call":
            delivery.fail(code, reason)
        return reason


def dispatcher(node: "Node", worker: int, kind: Kind, number: int) -> "_core.Dispatcher":
    """What the library holds instead of a handler, which often refers to its node. The collector
    could not see such a cycle, and the node would never close."""
    reference = weakref.ref(node)

    def dispatch(payload: bytes, delivery: _core.Delivery) -> bytes | None:
        owner = reference()
        if owner is None:
            return b"the node is closed"
        return owner._handlers[kind, number].run(owner, worker, payload, delivery)

    return dispatch
