"""railyard cp when something goes wrong, and what it does so that nothing is lost."""

import contextlib
import os
import pty
import random
import re
import select
import shutil
import signal
import subprocess
from collections.abc import Iterator
from pathlib import Path

from copying import CopyTest, Relay, describe
from harness import MIB, PATIENCE_S, Word

# More than a copy reads ahead of where the relay holds it.
CONTENTS = random.randbytes(28 * MIB)
HELD_AT = 6 * MIB
WRITTEN = 2 * MIB
BY_TCP = ["--net", "tcp0(lo)", "--peer-timeout", "2m"]


def partial_files(directory: Path) -> list[Path]:
    """Those that are worth resuming."""
    found = []
    with contextlib.suppress(FileNotFoundError):
        found = [path for path in directory.rglob("*.part") if path.stat().st_size >= WRITTEN]
    return found


class HeldCopyTest(CopyTest):
    @contextlib.contextmanager
    def held(self, source: Path, destination: Path) -> Iterator["subprocess.Popen[str]"]:
        """A copy that stands still in the middle of a file, until the block ends."""
        relay = self.enterContext(Relay(self.server.address, HELD_AT))
        ends = [self.named(source, relay.url), self.named(destination, relay.url)]
        client = self.start("railyard", "cp", "-r", *ends, *BY_TCP)
        self.wait_until(
            lambda: client.poll() is not None or partial_files(destination.parent), "it writes"
        )
        self.assertIsNone(client.poll())
        yield client
        relay.released.set()

    def interrupt(self, source: Path, destination: Path, number: int = signal.SIGKILL) -> None:
        with self.held(source, destination) as client:
            client.send_signal(number)
        errors = self.finish(client, -number if number == signal.SIGKILL else 1)[1]
        self.assertEqual("interrupted" in errors, number != signal.SIGKILL, errors)
        self.wait_until(lambda: not self.daemon_has_files(), "the daemon lets go")

    def daemon_has_files(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            links = Path(f"/proc/{self.server.process.pid}/fd").iterdir()
            return any(self.far in link.readlink().parents for link in links)
        return True

    def files(self) -> Iterator[tuple[Path, Path]]:
        """A large source, and an old file that it is to replace."""
        for origin, goal in self.both_ways():
            (origin / "file").write_bytes(CONTENTS)
            (goal / "file").write_text("old")
            yield origin / "file", goal / "file"

    def complete(self, source: Path, destination: Path) -> int:
        """Returns how many bytes were not sent again."""
        result = self.copy("-r", self.named(source), self.named(destination))
        self.assertEqual(describe(destination), describe(source))
        self.assertEqual(os.listdir(destination.parent), [destination.name])
        return result["bytes"] - result["sent_bytes"]


class Resuming(HeldCopyTest):
    def resume(self, source: Path, destination: Path) -> None:
        self.assertEqual(destination.read_text(), "old")
        (partial,) = partial_files(destination.parent)
        size = partial.stat().st_size
        self.assertGreaterEqual(self.complete(source, destination), size)

    def test_the_client_is_interrupted_or_killed(self) -> None:
        for number in (signal.SIGINT, signal.SIGKILL):
            for source, destination in self.files():
                self.interrupt(source, destination, number)
                self.resume(source, destination)

    def test_the_daemon_is_stopped_or_killed(self) -> None:
        for number, status in ((signal.SIGTERM, 0), (signal.SIGKILL, -signal.SIGKILL)):
            for source, destination in self.files():
                # Too long to end while the daemon drains.
                os.truncate(source, 8192 * MIB)
                with self.held(source, destination) as client:
                    self.server.process.send_signal(number)
                self.finish(self.server.process, status)
                self.assertRegex(self.finish(client, 1)[1], "peer|closed|lost|shut")
                self.serve()
                (partial,) = partial_files(destination.parent)
                os.truncate(source, partial.stat().st_size + MIB)
                self.resume(source, destination)

    def test_what_differs_is_sent_again(self) -> None:
        def change_a_byte(path: Path) -> None:
            before = path.stat()
            with path.open("r+b") as file:
                file.seek(MIB + 7)
                byte = file.read(1)[0]
                file.seek(MIB + 7)
                file.write(bytes([byte ^ 1]))
            os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

        for source, destination in self.files():
            self.interrupt(source, destination)
            change_a_byte(*partial_files(destination.parent))
            self.assertEqual(self.complete(source, destination), MIB)

            change_a_byte(source)  # though size and time are still those of the finished file
            self.assertEqual(self.complete(source, destination), 0)

            destination.unlink()
            self.interrupt(source, destination)
            change_a_byte(source)
            self.assertEqual(self.complete(source, destination), MIB)

            destination.unlink()
            self.interrupt(source, destination)
            os.truncate(source, 5)
            self.assertEqual(self.complete(source, destination), 5)

    def test_a_new_directory_appears_whole_and_as_the_source_is_now(self) -> None:
        for origin, goal in self.both_ways():
            (origin / "a/gone").mkdir(parents=True)
            for name in ("a/gone/file", "a/becomes a directory", "a/changes", "a/stays"):
                (origin / name).write_bytes(random.randbytes(1000))
            (origin / "large").write_bytes(CONTENTS)
            self.interrupt(origin, goal / "new")
            self.assertFalse((goal / "new").exists())
            shutil.rmtree(origin / "a/gone")
            (origin / "a/becomes a directory").unlink()
            (origin / "a/becomes a directory").mkdir()
            (origin / "a/changes").write_bytes(random.randbytes(1000))
            # A kill can cut a write short, at any page.
            (written,) = (path.stat().st_size for path in partial_files(goal))
            self.assertEqual(self.complete(origin, goal / "new"), written + 1000)

    def test_unfinished_work_is_not_copied_or_written_through(self) -> None:
        source, destination = next(self.files())
        self.interrupt(source, destination)
        self.copy("-r", self.named(destination.parent), "back")
        self.assertEqual(os.listdir(self.scratch / "back"), ["file"])
        (partial,) = partial_files(destination.parent)
        for symbolic in (True, False):
            partial.unlink()
            if symbolic:
                partial.symlink_to(destination)
            else:
                partial.hardlink_to(destination)
            self.refused(f"{partial.name}' is in the way", source, self.named(destination))
            self.assertEqual(destination.read_text(), "old")


class Interference(HeldCopyTest):
    def test_the_source_changes(self) -> None:
        for word in ("shrank", "changed"):
            for source, destination in self.files():
                with self.held(source, destination) as client, source.open("r+b") as file:
                    # One change only, since the source may still be reading ahead.
                    if word == "shrank":
                        file.truncate(1)
                    else:
                        file.write(b"new")
                self.assertRegex(self.finish(client, 1)[1], f"file' {word} during")
                self.assertEqual(destination.read_text(), "old")
                self.wait_until(lambda: not self.daemon_has_files(), "the daemon lets go")
                for partial in partial_files(destination.parent):
                    partial.unlink()

    @contextlib.contextmanager
    def damaged(self, source: Path, destination: Path) -> Iterator[list[str]]:
        """The words of a copy that has one bit flipped on the way."""
        with Relay(self.server.address, 3 * MIB + MIB // 2 + 30_000, damage=True) as relay:
            yield [self.named(source, relay.url), self.named(destination, relay.url), *BY_TCP]
            self.assertGreater(max(relay.passed), relay.at)

    def test_a_damaged_bit_is_caught_in_the_clear(self) -> None:
        self.serve("--encrypt=off")
        for source, destination in self.files():
            with self.damaged(source, destination) as words:
                self.refused("checksum does not match", *words, "--encrypt=off")
            self.assertEqual(destination.read_text(), "old")
            self.assertEqual(self.complete(source, destination), 3 * MIB)

    def test_a_damaged_bit_costs_an_encrypted_copy_nothing(self) -> None:
        for source, destination in self.files():
            with self.damaged(source, destination) as words:
                self.copy(*words)
            self.assertEqual(destination.read_bytes(), source.read_bytes())

    def test_a_second_copy_waits_and_holds_up_no_other(self) -> None:
        def threads() -> int:
            tasks = Path(f"/proc/{self.server.process.pid}/task").glob("*/comm")
            with contextlib.suppress(OSError):
                return sum(task.read_text() == "ry-files\n" for task in tasks)
            return 0

        for name in ("first", "second"):
            (self.near / name).mkdir()
            (self.near / name / "large").write_bytes(CONTENTS[:: 1 if name == "first" else -1])
            (self.near / name / "small").write_text(name)
        for inner in ("large", ""):
            destination = self.far / f"to {inner}" / "copy"
            destination.parent.mkdir()
            self.wait_until(lambda: threads() == 1, "earlier copies have ended")
            with self.held(self.near / "first" / inner, destination) as first:
                source = self.near / "second" / inner
                ends = [str(source) if inner else f"{source}/.", self.named(destination)]
                second = self.start("railyard", "cp", "-r", *ends)
                self.wait_until(lambda: threads() == 3, "the second has begun")
                self.copy(self.near / "first/small", self.named(self.far))
                self.assertIsNone(second.poll())
            self.finish(first)
            self.finish(second)
            for name in [""] if inner else ["large", "small"]:
                self.assertEqual(describe(destination / name), describe(source / name))
            self.assertEqual(os.listdir(destination.parent), ["copy"])

    def test_the_disk_fills(self) -> None:
        def assert_untouched() -> None:
            self.assertEqual(os.listdir(small), ["file"])
            self.assertEqual((small / "file").read_text(), "old")

        mount = "mount -t tmpfs -o size=2m small near; printf old > near/file"
        holder = self.daemon("--export=small=near,rw", wrapper=self.namespace("--mount", mount))
        small = Path(f"/proc/{holder.process.pid}/root{self.near}")
        small_url = f"ry://{holder.address}/small/"
        (self.far / "file").write_bytes(bytes(12 * MIB))
        self.refused("file': No space left.*make room", self.far / "file", small_url)
        assert_untouched()
        ends = [f"{self.url}/ro/file", str(small)]
        self.fails(1, "file': No space left.*make room", "railyard", "cp", *ends)
        assert_untouched()
        os.truncate(self.far / "file", MIB)
        self.copy(self.far / "file", small_url)
        self.assertEqual((small / "file").stat().st_size, MIB)


class Syncing(CopyTest):
    """strace watches the client's end, which is the same code as the daemon's."""

    def setUp(self) -> None:
        if not shutil.which("strace"):
            self.skipTest("strace is not installed")
        trial = subprocess.run(["strace", "true"], capture_output=True, text=True, check=False)
        if trial.returncode != 0:
            self.skipTest(trial.stderr.strip())
        super().setUp()
        # The leak checker cannot run in a traced process.
        self.env["ASAN_OPTIONS"] = self.env.get("ASAN_OPTIONS", "") + ":detect_leaks=0"

    def download(self, name: str, fault: str = "", status: int = 0) -> tuple[list[str], str]:
        """Returns the calls on the destination, each as its name and its first path."""
        log = self.scratch / "calls"
        calls = "pwrite64,mkdirat,renameat,renameat2,fsync,syncfs,sync_file_range,flock"
        strace: list[Word] = ["strace", "-fy", "--seccomp-bpf", "-o", log, f"--trace={calls}"]
        strace += [f"--inject={fault}"] if fault else []
        words = ["cp", "-r", f"{self.url}/ro/{name}", str(self.near)]
        errors = self.finish(self.start("railyard", *words, wrapper=strace), status)[1]
        found = re.findall(rf"([a-z_]+)\d*\(\d+<{re.escape(str(self.near))}(.*?)>", log.read_text())
        return [f"{call} {re.sub('.railyard-[0-9a-f]+', '', path)}" for call, path in found], errors

    def make_files(self, count: int) -> None:
        (self.far / "top/sub").mkdir(parents=True, exist_ok=True)
        for number in range(count):
            (self.far / f"top/sub/{number}").write_text("contents")

    def test_a_file_is_synced_then_named_then_its_directory_synced(self) -> None:
        (self.far / "file").touch()
        os.truncate(self.far / "file", 24 * MIB)
        calls = self.download("file")[0]
        self.assertEqual(calls[-3:], ["fsync /.part", "renameat ", "fsync "])
        self.assertIn("pwrite /.part", calls[calls.index("sync_file_range /.part") :])

    def test_a_few_files_and_their_directories_are_synced_one_by_one(self) -> None:
        self.make_files(1)
        expected = ["fsync /.tree/sub/.part", "renameat /.tree/sub", "fsync /.tree/sub"]
        expected += ["fsync /.tree", "renameat ", "fsync "]
        self.assertEqual(self.download("top")[0][-6:], expected)

    def test_many_files_share_a_sync(self) -> None:
        kind = subprocess.check_output(["stat", "-fc%T", self.near], text=True).strip()
        if kind not in ("ext2/ext3", "xfs", "btrfs", "f2fs", "tmpfs", "overlayfs"):
            self.skipTest(f"syncs are not shared on {kind}")
        self.make_files(100)
        self.assertIn("Input/output error", self.download("top", "syncfs:error=EIO", 1)[1])
        self.assertEqual([path for path in self.near.rglob("*") if path.is_file()], [])
        calls = [call.split()[0] for call in self.download("top")[0] if "flock" not in call]
        ending = ["syncfs", *["renameat"] * 100, "syncfs", "renameat", "fsync"]
        self.assertEqual(calls, ["pwrite"] * 100 + ending)

    def test_a_lost_write_is_an_error_and_is_not_resumed(self) -> None:
        (self.far / "file").write_bytes(bytes(9 * MIB))
        (self.near / "file").write_text("old")
        for call in ("fsync", "sync_file_range"):
            self.assertIn("Input/output error", self.download("file", f"{call}:error=EIO", 1)[1])
            self.assertEqual(os.listdir(self.near), ["file"])
            self.assertEqual((self.near / "file").read_text(), "old")

    def test_a_file_system_without_locks(self) -> None:
        self.make_files(2)
        self.download("top", "flock:error=ENOLCK")
        self.assertEqual(describe(self.near / "top"), describe(self.far / "top"))


class Display(CopyTest):
    def test_a_bar_on_a_terminal_and_nothing_elsewhere(self) -> None:
        (self.near / "file").write_bytes(CONTENTS)
        first, second = (self.enterContext(Relay(self.server.address, HELD_AT)) for _ in range(2))
        screen, terminal = pty.openpty()
        self.addCleanup(os.close, screen)
        self.addCleanup(os.close, terminal)
        self.env["TERM"] = "xterm"
        on_terminal = ["sh", "-c", f'exec "$@" 2>{os.ttyname(terminal)}', "sh"]
        words = ["cp", "near/file", *BY_TCP]
        shown = self.start("railyard", *words, f"{first.url}/rw/shown", wrapper=on_terminal)
        silent = self.start("railyard", *words, f"{second.url}/rw/silent")
        seen = ""
        while not re.search(r"\[#*-+\] +\d+% .* of 28 MiB.*\n +\S+ \S*B/s +127.0.0.1@tcp", seen):
            self.assertLess(len(seen), 50_000, seen[-500:])
            self.assertTrue(select.select([screen], [], [], PATIENCE_S)[0], seen)
            seen += os.read(screen, 4096).decode()
        first.released.set()
        second.released.set()
        self.assertRegex(self.finish(shown)[0], r"^copied 28 MiB in .*/s\)\n$")
        self.assertEqual(self.finish(silent)[1], "")
