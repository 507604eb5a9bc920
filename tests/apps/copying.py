"""What the tests of railyard cp share."""

import contextlib
import os
import socket
import stat
import subprocess
import threading
from collections.abc import Iterator
from pathlib import Path

from harness import ProgramTest, Word

# Root would not notice a read-only directory.
WITHOUT_PRIVILEGE: list[Word] = []
if os.geteuid() == 0:
    WITHOUT_PRIVILEGE = ["setpriv", "--bounding-set=-dac_override,-dac_read_search,-fowner"]


def describe(top: Path) -> dict[str, object]:
    """All that a copy keeps."""
    found: dict[str, object] = {}
    waiting = [top]
    while waiting:
        path = waiting.pop()
        about = path.lstat()
        contents: object = None
        if stat.S_ISDIR(about.st_mode):
            waiting += path.iterdir()
        else:
            contents = path.readlink() if path.is_symlink() else hash(path.read_bytes())
        found[str(path.relative_to(top))] = (oct(about.st_mode), about.st_mtime_ns, contents)
    return found


class CopyTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.addCleanup(subprocess.check_call, ["chmod", "-R", "u+rwX", self.scratch])
        self.near, self.far = self.scratch.resolve() / "near", self.scratch.resolve() / "far"
        self.near.mkdir()
        self.far.mkdir()
        self.serve()

    def serve(self, *more: Word) -> None:
        exports = [f"--export={export}" for export in ("rw=far,rw", "ro=far", "ram=mem:3M")]
        self.server = self.daemon(*exports, "--peer-timeout=2m", *more, wrapper=WITHOUT_PRIVILEGE)
        self.url = f"ry://{self.server.address}"

    def copy(self, *words: Word) -> dict[str, int]:
        result: dict[str, int] = self.json_of("railyard", "cp", *words, wrapper=WITHOUT_PRIVILEGE)
        return result

    def refused(self, pattern: str, *words: Word) -> str:
        process = self.start("railyard", "cp", *words, wrapper=WITHOUT_PRIVILEGE)
        errors = self.finish(process, 1)[1]
        self.assertRegex(errors, pattern)
        return errors

    def named(self, path: str | Path, url: str = "") -> str:
        """As the client must name it."""
        text, far = str(path), str(self.far)
        return f"{url or self.url}/rw{text[len(far) :]}" if text.startswith(far) else text

    def both_ways(self) -> Iterator[tuple[Path, Path]]:
        """An empty directory to copy from, and one to copy to."""
        for origin, goal in ((self.near, self.far), (self.far, self.near)):
            (origin / "origin").mkdir(exist_ok=True)
            (goal / "goal").mkdir(exist_ok=True)
            yield origin / "origin", goal / "goal"


class Relay(contextlib.AbstractContextManager["Relay"]):
    """Stands between one client and a test's daemon. At byte `at` of either direction it damages
    that byte, or holds that direction until it is released."""

    def __init__(self, address: str, at: int, damage: bool = False) -> None:
        host, port = address.split(":")
        self.target, self.at, self.damage = (host, int(port)), at, damage
        self.passed = [0, 0]
        self.released = threading.Event()
        self.listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"ry://127.0.0.1:{self.listener.getsockname()[1]}"
        threading.Thread(target=self.accept, daemon=True).start()

    def __exit__(self, *_: object) -> None:
        self.released.set()
        self.listener.shutdown(socket.SHUT_RDWR)
        self.listener.close()

    def accept(self) -> None:
        with contextlib.suppress(OSError):
            while True:
                threading.Thread(target=self.join, args=self.listener.accept(), daemon=True).start()

    def join(self, client: socket.socket, _: object) -> None:
        with contextlib.suppress(OSError), client, socket.create_connection(self.target) as daemon:
            for each in (client, daemon):
                each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            back = threading.Thread(target=self.forward, args=(daemon, client, 1), daemon=True)
            back.start()
            self.forward(client, daemon, 0)
            back.join()

    def forward(self, origin: socket.socket, goal: socket.socket, direction: int) -> None:
        with contextlib.suppress(OSError):
            while data := bytearray(origin.recv(1 << 16)):
                ahead = self.at - self.passed[direction]
                self.passed[direction] += len(data)
                if self.damage and 0 <= ahead < len(data):
                    data[ahead] ^= 1
                elif not self.damage and ahead < len(data):
                    self.released.wait()
                goal.sendall(data)
        with contextlib.suppress(OSError):
            goal.shutdown(socket.SHUT_RDWR)
