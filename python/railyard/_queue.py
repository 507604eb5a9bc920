"""Completion queues."""

import itertools
import select
import time
from typing import TYPE_CHECKING, Any

from . import _core, _process
from ._arguments import deadline_after, type_error

if TYPE_CHECKING:
    from ._operation import Operation


class CompletionQueue:
    """Tells a loop that has no asyncio which of its operations have ended, in batches.

    Any thread may use it, and it may serve several nodes. It polls none of them.
    """

    __module__ = "railyard"

    def __init__(self) -> None:
        _process.require_unforked()
        self._core = _core.CompletionQueue.create()
        self._numbers = itertools.count()
        self._entries: dict[int, Any] = {}

    def watch(self, operation: "Operation[Any]", context: object = None) -> None:
        """Adds `context`, or else the operation, to the queue once the operation has ended."""
        if not isinstance(getattr(operation, "_core", None), _core.Operation):
            raise type_error("operation", "an Operation, from a form in _async", operation)
        self._add(operation._core, operation if context is None else context)

    def post(self, *entry: object) -> None:
        """Adds its argument, or a tuple of several, at once. So it can be a message's handler."""
        self._add(_core.Operation(None), entry[0] if len(entry) == 1 else entry)

    def take(self, timeout: float | None = None) -> list[Any]:
        """Returns up to 64 of the oldest entries, or none if `timeout` passes without one."""
        deadline = deadline_after(timeout)
        while not (entries := self._take_waiting()) and time.monotonic() < deadline:
            _process.require_may_block()
            readable = select.poll()
            readable.register(self, select.POLLIN)
            readable.poll(max(_process.end_of_slice(deadline) - time.monotonic(), 0) * 1000)
        return entries

    def fileno(self) -> int:
        """A descriptor that is readable exactly while there are entries. Do not read or close it."""
        _process.require_unforked()
        return self._core.fileno()

    def _add(self, operation: _core.Operation, entry: object) -> None:
        _process.require_unforked()
        number = next(self._numbers)
        self._entries[number] = entry
        operation.watch(self._core, number)

    def _take_waiting(self) -> list[Any]:
        _process.require_unforked()
        return [self._entries.pop(number) for number in self._core.take()]
