"""railyard cp, and the exports of railyardd."""

import contextlib
import os
import random
import signal
import subprocess
from pathlib import Path

from harness import MIB, ProgramTest


def is_writing_in(pid: int, directory: Path) -> bool:
    for link in Path(f"/proc/{pid}/fd").iterdir():
        with contextlib.suppress(FileNotFoundError):
            if link.readlink().parent == directory and link.stat().st_size > 0:
                return True
    return False


class CopyTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.near, self.far = self.scratch.resolve() / "near", self.scratch.resolve() / "far"
        self.near.mkdir()
        self.far.mkdir()
        self.serve()

    def serve(self) -> None:
        exports = ["rw=far,rw", "ro=far", "ram=mem:3M"]
        self.server = self.daemon(*(f"--export={export}" for export in exports))
        self.url = f"ry://{self.server.address}"

    def copy(self, source: str | Path, destination: str | Path) -> None:
        self.succeeds("railyard", "cp", source, destination)

    def refused(self, pattern: str, source: str | Path, destination: str | Path) -> None:
        self.fails(1, pattern, "railyard", "cp", source, destination)


class Copies(CopyTest):
    def test_there_and_back(self) -> None:
        source, back = self.near / "source", self.near / "back"
        for net in ("shm", "tcp0(lo)"):
            for size, mode in ((20 * MIB + 1, 0o640), (MIB, 0o755), (1, 0o600), (0, 0o666)):
                contents = random.randbytes(size)
                source.write_bytes(contents)
                source.chmod(mode)
                remote = f"{self.url}/rw/a file"
                for ends, made in (
                    ([str(source), remote], self.far / "a file"),
                    ([remote, str(back)], back),
                ):
                    result = self.json_of("railyard", "cp", *ends, "--net", net)
                    self.assertEqual(result["bytes"], size)
                    self.assertGreater(result["seconds"], 0)
                    self.assertTrue(made.read_bytes() == contents, f"{made}, {size} bytes")
                    self.assertEqual(made.stat().st_mode & 0o7777, mode)
        self.assertEqual(os.listdir(self.far), ["a file"])

    def test_a_directory_takes_the_name_of_the_source(self) -> None:
        (self.scratch / "file").write_text("contents")
        for directory in ("a", "b"):
            (self.far / directory).mkdir()
        for path in ("rw", "rw/a", "rw/b/"):
            self.copy("file", f"{self.url}/{path}")
            self.assertEqual((self.far / path[3:] / "file").read_text(), "contents")
        self.copy(f"{self.url}/ro/a/file", self.near)
        self.assertEqual((self.near / "file").read_text(), "contents")
        self.refused("absent.*No such file", "file", f"{self.url}/rw/absent/")
        self.refused("absent.*No such file", f"{self.url}/ro/file", "absent/")

    def test_a_local_link_is_followed(self) -> None:
        (self.far / "file").write_text("new")
        (self.near / "target").write_text("old")
        (self.near / "link").symlink_to("target")
        self.copy(f"{self.url}/ro/file", self.near / "link")
        self.assertEqual((self.near / "target").read_text(), "new")

    def test_memory(self) -> None:
        contents = random.randbytes(2 * MIB + 5)
        (self.near / "fits").write_bytes(contents)
        (self.near / "large").write_bytes(bytes(3 * MIB + 1))
        self.copy(self.near / "fits", f"{self.url}/ram")
        self.refused("do not fit", self.near / "large", f"{self.url}/ram")
        self.refused("holds no files", self.near / "fits", f"{self.url}/ram/file")
        self.copy(f"{self.url}/ram", self.near)
        self.assertTrue((self.near / "ram").read_bytes() == contents.ljust(3 * MIB, b"\0"))


class Refusals(CopyTest):
    def test_wrong_usage(self) -> None:
        self.fails(2, "ry://", "railyard", "cp", "a", "b")
        self.fails(2, "ry://", "railyard", "cp", f"{self.url}/ro/a", f"{self.url}/rw/b")
        self.fails(2, "incomplete", "railyard", "cp", self.url, "b")

    def test_what_is_absent_or_read_only(self) -> None:
        (self.near / "file").write_text("contents")
        self.refused("'absent'.*No such file", "absent", f"{self.url}/rw/")
        self.refused("'ro/absent'.*No such file", f"{self.url}/ro/absent", "copy")
        self.refused("no export 'other'.*'ram', 'ro', 'rw'", f"{self.url}/other/file", "copy")
        self.refused("read-only", self.near / "file", f"{self.url}/ro/")
        self.assertEqual(os.listdir(self.far), [])

    def test_nothing_leads_out_of_an_export(self) -> None:
        outside, source = self.near / "outside", self.scratch / "source"
        outside.write_text("private")
        source.write_text("intruder")
        (self.far / "relative").symlink_to("../near/outside")
        (self.far / "absolute").symlink_to(outside)
        (self.far / "door").symlink_to("../near")
        paths = ("../near/outside", outside, "relative", "absolute", "door/outside", "door/new")
        for path in paths:
            self.refused(f"'{path}' leads out", f"{self.url}/rw/{path}", self.near / "copy")
            self.refused(f"'{path}' leads out", source, f"{self.url}/rw/{path}")
        self.assertEqual(os.listdir(self.near), ["outside"])
        self.assertEqual(outside.read_text(), "private")

        (self.far / "inside").write_text("public")
        (self.far / "sub").mkdir()
        (self.far / "sub/link").symlink_to("../inside")
        self.copy(f"{self.url}/ro/sub/link", self.near / "copy")
        self.assertEqual((self.near / "copy").read_text(), "public")

    def test_only_regular_files(self) -> None:
        for directory in (self.near, self.far):
            os.mkfifo(directory / "fifo")
            (directory / "file").write_text("contents")
        self.refused("not a regular file", f"{self.url}/rw/fifo", self.near / "file")
        self.refused("not a regular file", f"{self.url}/rw/file", self.near / "fifo")
        self.refused("not a regular file", self.near / "fifo", f"{self.url}/rw/file")
        self.refused("not a regular file", self.near / "file", f"{self.url}/rw/fifo")
        self.refused("is a directory", self.near, f"{self.url}/rw/")
        self.refused("is a directory", f"{self.url}/rw/", self.near)


class Failures(CopyTest):
    """Whatever happens, the destination is the old file, and nothing lies beside it."""

    def begin(self, upload: bool) -> "subprocess.Popen[str]":
        """Returns once a long copy has written something."""
        origin, self.goal = (self.near, self.far) if upload else (self.far, self.near)
        self.source = origin / "file"
        self.source.write_text("")
        os.truncate(self.source, 8192 * MIB)  # sparse
        (self.goal / "file").write_text("old")
        ends = [f"{self.near}/file", f"{self.url}/rw/file"]
        client = self.start("railyard", "cp", *(ends if upload else reversed(ends)))
        writer = self.server.process if upload else client
        self.wait_until(
            lambda: client.poll() is not None or is_writing_in(writer.pid, self.goal), "it writes"
        )
        return client

    def assert_untouched(self, directory: Path) -> None:
        self.assertEqual(os.listdir(directory), ["file"])
        self.assertEqual((directory / "file").read_bytes()[:10], b"old")

    def test_the_client_is_interrupted_or_killed(self) -> None:
        for upload in (True, False):
            for number, status in ((signal.SIGINT, 1), (signal.SIGKILL, -signal.SIGKILL)):
                client = self.begin(upload)
                client.send_signal(number)
                errors = self.finish(client, status)[1]
                self.assertEqual("interrupted" in errors, number == signal.SIGINT, errors)
                self.wait_until(
                    lambda: not is_writing_in(self.server.process.pid, self.far), "it lets go"
                )
                self.assert_untouched(self.goal)

    def test_the_server_is_stopped_or_killed(self) -> None:
        for upload in (True, False):
            for number, status in ((signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)):
                client = self.begin(upload)
                self.server.process.send_signal(number)
                self.finish(self.server.process, status)
                self.assertRegex(self.finish(client, 1)[1], "peer|closed|lost|shut")
                self.assert_untouched(self.goal)
                self.serve()

    def test_the_source_shrinks(self) -> None:
        for upload in (True, False):
            client = self.begin(upload)
            os.truncate(self.source, 1)
            self.assertIn("shrank", self.finish(client, 1)[1])
            self.assert_untouched(self.goal)

    def test_the_disk_fills(self) -> None:
        mount = "mount -t tmpfs -o size=2m small near; printf old > near/file"
        holder = self.daemon("--export=small=near,rw", wrapper=self.namespace("--mount", mount))
        small = Path(f"/proc/{holder.process.pid}/root{self.near}")
        small_url = f"ry://{holder.address}/small/"
        (self.far / "file").write_bytes(bytes(12 * MIB))
        self.refused("No space left.*make room", self.far / "file", small_url)
        self.assert_untouched(small)
        self.wait_until(lambda: os.statvfs(small).f_bfree > 0, "the space is given back")
        self.refused("No space left.*make room", f"{self.url}/ro/file", small)
        self.assert_untouched(small)
        os.truncate(self.far / "file", MIB)
        self.copy(self.far / "file", small_url)
        self.assertEqual((small / "file").stat().st_size, MIB)
