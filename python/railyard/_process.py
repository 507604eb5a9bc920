"""What a signal, a fork and the interpreter's exit do to the nodes of a process."""

import atexit
import os
import threading
import time

from . import _core
from ._errors import Error

DRAIN_S = 1.0
# After a shutdown's deadline, the workers take this long at most to fence their lanes. Only a
# handler that does not return holds them up for longer.
STOP_S = 2.5
# A wait looks up this often, so that the interpreter can run its signal handlers.
SLICE_S = 0.05

_lifetimes: set["Lifetime"] = set()  # of the nodes that may still run
_starting = threading.RLock()  # An exit must not take OpenSSL apart under a node that is starting.
_has_started_node = False
_is_forked = False
_is_exiting = False


def require_unforked() -> None:
    if _is_forked:
        raise Error(
            "this process was forked from one that had started a node, and can use none; start it "
            "with multiprocessing.get_context('spawn'), or fork before the first node starts",
            "shut_down",
            "not_delivered",
        )


def require_may_block() -> None:
    if _core.in_callback():
        raise Error(
            "a handler cannot wait, since it holds up its worker; use the form that ends in _async, "
            "a coroutine, or another thread",
            "would_deadlock",
            "not_delivered",
        )


def end_of_slice(deadline: float) -> float:
    return min(deadline, time.monotonic() + SLICE_S)


def wait_until(
    operation: _core.Operation, deadline: float, polled: _core.Worker | None = None
) -> bool:
    while not operation.wait(end_of_slice(deadline), polled):
        if time.monotonic() >= deadline:
            return False
    return True


class Lifetime:
    """Starts a node, and sees that it ends before the interpreter does."""

    def __init__(self, settings: list[tuple[str, bytes]]) -> None:
        global _has_started_node
        require_unforked()
        self.shutdown = _core.Operation(None)
        self.is_ending = False
        self.is_given_up = False
        _has_started_node = True
        with _starting:
            if _is_exiting:
                raise Error("the interpreter is exiting, so no node can start", "shut_down")
            self.node = _core.Node(settings)
            _lifetimes.difference_update([each for each in _lifetimes.copy() if each.has_stopped()])
            _lifetimes.add(self)

    def has_stopped(self) -> bool:
        return self.is_ending and self.shutdown.done()

    def is_over(self) -> bool:
        return _is_forked or self.is_given_up or self.has_stopped()

    def begin_end(self, deadline: float) -> None:
        self.node.shutdown(deadline, self.shutdown)
        self.is_ending = True

    def end(self, deadline: float) -> bool:
        """Says whether the node has ended, with nothing cut short."""
        if _is_forked:
            return False
        self.begin_end(deadline)
        if _core.in_callback():
            return False
        if not self.is_given_up and not wait_until(self.shutdown, deadline + STOP_S):
            self.is_given_up = True
        return self.shutdown.done() and bool(self.shutdown.result())


def _enter_child() -> None:
    global _is_forked
    _is_forked = _has_started_node


def _end_all() -> None:
    global _is_exiting
    if _is_forked:
        return
    _is_exiting = True
    try:
        with _starting:
            lifetimes = _lifetimes.copy()
        deadline = time.monotonic() + DRAIN_S
        for lifetime in lifetimes:
            lifetime.begin_end(deadline)
        for lifetime in lifetimes:
            lifetime.end(deadline)
    finally:
        _core.shut_out_threads()


os.register_at_fork(after_in_child=_enter_child)
atexit.register(_end_all)
