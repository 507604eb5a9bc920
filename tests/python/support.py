"""What the tests share."""

import subprocess
import sys
import textwrap
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pytest
import railyard

ROOT = Path(__file__).resolve().parents[2]
PATIENCE_S = 60
MIB = 1 << 20

on_each_net = pytest.mark.parametrize("net", ["shm", "tcp0(lo)"])


@contextmanager
def fails_with(
    code: str, text: str | None = None
) -> Iterator[pytest.ExceptionInfo[railyard.Error]]:
    with pytest.raises(railyard.Error, match=text) as caught:
        yield caught
    assert caught.value.code == code, caught.value


def eventually(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def run(*words: str | Path, status: int = 0) -> subprocess.CompletedProcess[str]:
    """Runs Python in a process of its own."""
    done = subprocess.run(
        [sys.executable, *words],
        capture_output=True,
        text=True,
        timeout=4 * PATIENCE_S,
        check=False,
    )
    assert done.returncode == status, done.stdout + done.stderr
    return done


def run_script(*parts: str, status: int = 0) -> subprocess.CompletedProcess[str]:
    return run("-X", "dev", "-c", "\n".join(map(textwrap.dedent, parts)), status=status)


@contextmanager
def held_up(session: railyard.Session, server: railyard.Node) -> Iterator[None]:
    """Keeps the server's worker in a handler."""
    entered, released = threading.Event(), threading.Event()

    def hold(_: bytes) -> None:
        entered.set()
        released.wait(PATIENCE_S)

    server.on_message(999, hold)
    session.send_async(999)
    assert entered.wait(PATIENCE_S)
    try:
        yield
    finally:
        released.set()


class OnlyDLPack:
    """Hides an array's buffer protocol, as a tensor has none."""

    def __init__(self, array: Any) -> None:
        self.array = array

    def __dlpack__(self, **options: Any) -> Any:
        return self.array.__dlpack__(**options)

    def __dlpack_device__(self) -> tuple[int, int]:
        return 1, 0
