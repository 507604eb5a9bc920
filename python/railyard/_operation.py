"""Operations, and the ways to wait for one."""

import asyncio
import functools
import inspect
import math
import time
import weakref
from collections.abc import Callable, Generator
from typing import Any, Generic, ParamSpec, TypeVar

from . import _core, _process
from ._arguments import deadline_after
from ._errors import Error
from ._queue import CompletionQueue

P = ParamSpec("P")
T = TypeVar("T")

# A worker reports a timeout within this, and knows the outcome better, unless it is in a handler.
GRACE_S = 0.25
RETRY_S = 0.001


class _Waker:
    """Wakes the tasks of one event loop when their operations end."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.queue = CompletionQueue()
        loop.add_reader(self.queue.fileno(), self._wake)

    def _wake(self) -> None:
        for future in self.queue._take_waiting():
            if not future.cancelled():
                future.set_result(None)


# Only its loop keeps a waker alive, since a waker's futures refer to the loop.
_wakers: "weakref.WeakValueDictionary[weakref.ref[Any], _Waker]" = weakref.WeakValueDictionary()


def _end_of(operation: _core.Operation) -> asyncio.Future[None]:
    loop = asyncio.get_running_loop()
    waker = _wakers.get(weakref.ref(loop))
    if waker is None:
        waker = _wakers[weakref.ref(loop)] = _Waker(loop)
    future = loop.create_future()
    waker.queue._add(operation, future)
    return future


class Operation(Generic[T]):
    """An operation that is under way, as the methods that end in `_async` return.

    Await it, or call `result`. If the waiting is interrupted or its task is cancelled, the operation
    is cancelled, and the exception comes once its memory is left alone. One that you drop goes on,
    and keeps its memory alive. If it then fails, so does the session's next `flush`.
    """

    __module__ = "railyard"
    __slots__ = (
        "_convert",
        "_core",
        "_deadline",
        "_must_end",
        "_owner",
        "_polled",
        "_submit",
        "_undo",
    )

    def __init__(
        self,
        owner: object,
        polled: _core.Worker | None,
        submit: Callable[[_core.Operation], None] | None,
        deadline: float = math.inf,
        *,
        borrowed: object = None,
        must_end: bool = False,
    ) -> None:
        # With `must_end`, a wait that is given up goes on until the library has let go.
        self._owner = owner
        self._polled = polled  # A worker with no thread of its own, which a wait must poll.
        self._submit = submit
        self._deadline = deadline
        self._must_end = must_end
        self._core = _core.Operation(borrowed)
        self._convert: Callable[[Any], T] | None = None
        self._undo: Callable[[], None] | None = None

    def done(self) -> bool:
        """Says whether the operation has ended."""
        _process.require_unforked()
        return self._core.done()

    def cancel(self) -> None:
        """Has the operation end soon with "cancelled", unless it is too late for that."""
        _process.require_unforked()
        if not self._core.done():
            self._core.cancel()
            if self._undo:
                self._undo()

    def wait(self, timeout: float | None = None) -> bool:
        """Waits for at most `timeout` seconds, and says whether the operation has ended.

        It never cancels the operation.
        """
        deadline = deadline_after(timeout)
        if self.done():
            return True
        _process.require_may_block()
        return _process.wait_until(self._core, deadline, self._polled)

    def result(self) -> T:
        """Waits until the operation has ended, and returns its result or raises its `Error`."""
        if not self.done():
            _process.require_may_block()
        return self._run()

    def __await__(self) -> Generator[Any, None, T]:
        if not self.done():
            try:
                yield from _end_of(self._core)
            except asyncio.CancelledError:
                self.cancel()
                if self._must_end:
                    yield from _end_of(self._core)
                raise
        return self._outcome()

    def _start(self) -> None:
        if self._submit:
            self._submit(self._core)
            self._submit = None

    def _start_when_there_is_room(self) -> None:
        while self._submit:
            try:
                self._start()
            except Error as error:
                if error.code != "try_again":
                    raise
                if time.monotonic() >= self._deadline:
                    raise Error("the queue stayed full", "timed_out", "not_delivered") from None
                if self._polled:
                    self._polled.poll(time.monotonic() + RETRY_S)
                else:
                    time.sleep(RETRY_S)

    def _run(self) -> T:
        try:
            self._start_when_there_is_room()
            limit = math.inf if self._must_end else self._deadline + GRACE_S
            if not _process.wait_until(self._core, limit, self._polled):
                detail = "the deadline passed while the worker was held up, as by a slow handler"
                raise Error(detail, "timed_out", "unknown")
        except BaseException:
            self.cancel()
            if self._must_end:
                _process.wait_until(self._core, math.inf, self._polled)
            raise
        return self._outcome()

    def _outcome(self) -> T:
        try:
            value: T = self._core.result()
        except Error:
            if self._undo:
                self._undo()
            raise
        return self._convert(value) if self._convert else value


def _named(form: Any, describe: Callable[..., Any], suffix: str) -> None:
    form.__name__ = describe.__name__.lstrip("_") + suffix
    form.__qualname__ = f"{describe.__qualname__.partition('.')[0]}.{form.__name__}"


def blocking(describe: Callable[P, Operation[T]]) -> Callable[P, T]:
    """Makes the blocking form of a method that returns an operation which has not started."""

    @functools.wraps(describe)
    def form(*args: P.args, **kwargs: P.kwargs) -> T:
        _process.require_may_block()
        return describe(*args, **kwargs)._run()

    _named(form, describe, "")
    signature = inspect.signature(describe)
    (result,) = signature.return_annotation.__args__
    form.__dict__["__signature__"] = signature.replace(return_annotation=result)
    return form


def started(describe: Callable[P, Operation[T]]) -> Callable[P, Operation[T]]:
    """Makes the form that starts the operation, and returns it."""

    @functools.wraps(describe)
    def form(*args: P.args, **kwargs: P.kwargs) -> Operation[T]:
        operation = describe(*args, **kwargs)
        operation._start()
        return operation

    _named(form, describe, "_async")
    form.__doc__ = f"Starts `{describe.__name__.lstrip('_')}`, and returns its `Operation`."
    return form
