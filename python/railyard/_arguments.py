"""Checks the arguments of the package's functions, and converts them for the extension module."""

import array
import math
import numbers
import operator
import re
import time
from collections.abc import Iterable
from typing import Any, Literal, Protocol, SupportsIndex, TypeAlias

from . import _core, _process


class SupportsBuffer(Protocol):
    def __buffer__(self, flags: int, /) -> memoryview: ...


class SupportsDLPack(Protocol):
    def __dlpack_device__(self) -> tuple[Any, int]: ...


class HasCudaStream(Protocol):
    @property
    def cuda_stream(self) -> int: ...


Memory: TypeAlias = SupportsBuffer | SupportsDLPack
Indices: TypeAlias = Memory | Iterable[SupportsIndex]
Stream: TypeAlias = int | HasCudaStream | None
Rights: TypeAlias = Literal["none", "read", "write", "read_write"]

RIGHTS = ("none", "read", "write", "read_write")
DLPACK_CUDA = 2
DLPACK_DEFAULT_STREAM = 1


def type_error(name: str, expected: str, value: object) -> TypeError:
    return TypeError(f"{name} must be {expected}, not {type(value).__name__}")


def integer(name: str, value: Any, bits: int = 64, *, may_be_negative: bool = False) -> int:
    """Returns it as an unsigned word of that many bits."""
    try:
        number = operator.index(value)
    except TypeError:
        raise type_error(name, "an integer", value) from None
    end = 1 << bits
    least = -end // 2 if may_be_negative else 0
    if not least <= number < end:
        raise ValueError(f"{name} must be from {least} to {end - 1}, not {number}")
    return number % end


def handler_id(value: object) -> int:
    return integer("a handler's number", value, 16)


def choice(name: str, value: object, names: tuple[str, ...]) -> int:
    if value not in names:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, names))}, not {value!r}")
    return names.index(str(value))


def deadline_after(timeout: object, name: str = "timeout") -> float:
    if timeout is None:
        return math.inf
    if not isinstance(timeout, float | int | numbers.Real):
        raise type_error(name, "a number of seconds or None", timeout)
    if not float(timeout) >= 0:
        raise ValueError(f"{name} must be at least 0, not {timeout}")
    return time.monotonic() + float(timeout)


def small_bytes(name: str, value: Any) -> bytes:
    try:
        return value if type(value) is bytes else memoryview(value).tobytes()
    except TypeError:
        raise type_error(name, "bytes", value) from None


def stream_to_follow(stream: Stream, on_device: bool) -> int | None:
    """Kernels on the default stream may be filling device memory, unless another is named."""
    if stream is None:
        return 0 if on_device else None
    return integer("stream", getattr(stream, "cuda_stream", stream))


def _capsule_of(value: Any) -> object:
    # Its producer then orders the default stream behind the work that fills the tensor.
    is_cuda = value.__dlpack_device__()[0] == DLPACK_CUDA
    stream = {"stream": DLPACK_DEFAULT_STREAM} if is_cuda else {}
    try:
        return value.__dlpack__(max_version=(1, 0), **stream)
    except TypeError:  # DLPack 0 has no versions.
        return value.__dlpack__(**stream)


def _any_buffer(name: str, value: Any) -> _core.Buffer:
    try:
        view = memoryview(value)
    except (TypeError, BufferError):
        if hasattr(value, "__dlpack__"):
            return _core.Buffer.of_capsule(_capsule_of(value))
        expected = "bytes, an array or a tensor (the buffer protocol or DLPack)"
        raise type_error(name, expected, value) from None
    if "O" in view.format and "O" in re.sub(":[^:]*:", "", view.format):
        raise TypeError(f"{name} holds Python objects, which mean nothing as bytes")
    return _core.Buffer.of_memoryview(view)


def buffer_of(name: str, value: object, *, unless_read_only: str = "") -> _core.Buffer:
    """`unless_read_only` is the remedy, if read-only memory is to be refused."""
    buffer = _any_buffer(name, value)
    if not buffer.contiguous:
        raise ValueError(
            f"{name} is not contiguous in C order; use numpy.ascontiguousarray or Tensor.contiguous"
        )
    if unless_read_only and buffer.read_only:
        raise ValueError(f"{name} is read-only; {unless_read_only}")
    return buffer


def indices_of(name: str, value: Any) -> _core.Buffer:
    """A contiguous array of 32-bit or 64-bit integers on the host is read in place."""
    if isinstance(value, array.array | memoryview) or hasattr(value, "__dlpack__"):
        buffer = _any_buffer(name, value)
        if buffer.holds_indices and buffer.contiguous and not buffer.on_device:
            return buffer
        value = (value.flatten() if hasattr(value, "flatten") else value).tolist()
    if not isinstance(value, Iterable):
        raise type_error(name, "an array or a sequence of integers", value)
    items = list(value)
    if items and isinstance(items[0], bool | float):  # A mask is no list of indices.
        raise type_error(name, "integers", items[0])
    return _core.Buffer.of_memoryview(memoryview(array.array("q", items)))


def copy(to: Memory, source: Memory) -> None:
    """Copies the bytes of `source` to the start of `to`, whether each is the host's or a GPU's.

    It waits for the copy, but for no kernel.
    """
    _process.require_unforked()
    _core.copy(
        buffer_of("to", to, unless_read_only="copy into another"), buffer_of("source", source)
    )
