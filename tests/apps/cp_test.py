"""railyard cp, and the exports of railyardd."""

import os
import random
import re
import struct
import subprocess
from pathlib import Path

from copying import CopyTest, describe
from harness import MIB, SANITIZED


def peak_resident_bytes(pid: int) -> int:
    """0 for a process that has ended."""
    found = re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return int(found[1]) * 1024 if found else 0


def set_acl(path: Path, text: str, kind: str = "access") -> None:
    """`text` is as for setfacl, with rights as digits and entries in the kernel's order."""
    tags = {"u": 0x1, "g": 0x4, "m": 0x10, "o": 0x20}
    acl = struct.pack("<I", 2)
    for letter, number, rights in (entry.split(":") for entry in text.split(",")):
        acl += struct.pack("<HHi", tags[letter] << bool(number), int(rights), int(number or -1))
    os.setxattr(path, f"system.posix_acl_{kind}", acl)


def mode_of(path: Path) -> str:
    return f"{path.stat().st_mode & 0o7777:o}"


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
                    self.assertEqual(made.stat().st_mtime_ns, source.stat().st_mtime_ns)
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

    def test_odd_names_on_the_command_line(self) -> None:
        for name in ("./-r", "[a,b]", "ping", "a\nb", os.fsdecode(b"\xff"), "x" * 255):
            (self.scratch / name).write_bytes(os.fsencode(name))
            self.copy(name, f"{self.url}/rw/{name}")
            self.assertEqual((self.far / name).read_bytes(), os.fsencode(name))
        self.refused(r"ro/\\x1b\[2J", f"{self.url}/ro/\x1b[2J", "copy")

    def test_a_local_link_is_followed(self) -> None:
        (self.far / "file").write_text("new")
        (self.near / "target").write_text("old")
        (self.near / "link").symlink_to("target")
        self.copy(f"{self.url}/ro/file", self.near / "link")
        self.assertEqual((self.near / "target").read_text(), "new")

    def peak_of_copy(self, *words: str) -> int:
        client = self.start("railyard", "cp", *words)
        peaks = []

        def has_ended() -> bool:
            peaks.append(peak_resident_bytes(client.pid))
            return client.poll() is not None

        self.wait_until(has_ended, "the copy ends")
        self.finish(client)
        return max(peaks)

    def test_a_file_larger_than_the_memory_of_both_ends(self) -> None:
        if SANITIZED:
            self.skipTest("a sanitizer keeps memory that was freed")
        size = 256 * MIB
        for origin, goal in self.both_ways():
            with (origin / "file").open("wb") as file:
                file.truncate(size)
            ends = [self.named(origin / "file"), self.named(goal)]
            peak = self.peak_of_copy(*ends, "--net", "tcp0(lo)")
            self.assertEqual((goal / "file").stat().st_size, size)
            (goal / "file").unlink()
            self.assertGreater(peak, 0)
            self.assertLess(peak + peak_resident_bytes(self.server.process.pid), size)

    def test_memory(self) -> None:
        contents = random.randbytes(2 * MIB + 5)
        (self.near / "fits").write_bytes(contents)
        (self.near / "large").write_bytes(bytes(3 * MIB + 1))
        self.copy(self.near / "fits", f"{self.url}/ram")
        self.refused("do not fit", self.near / "large", f"{self.url}/ram")
        self.refused("holds no files", self.near / "fits", f"{self.url}/ram/file")
        self.refused("copy one file", "-r", self.near, f"{self.url}/ram")
        self.copy(f"{self.url}/ram", self.near)
        self.assertTrue((self.near / "ram").read_bytes() == contents.ljust(3 * MIB, b"\0"))

    def test_a_private_file_stays_private_through_memory(self) -> None:
        for size, mode, expected in ((9, 0o600, "600"), (1, 0o644, "600"), (3 * MIB, 0o644, "644")):
            (self.near / "file").write_bytes(bytes(size))
            (self.near / "file").chmod(mode)
            self.copy(self.near / "file", f"{self.url}/ram")
            self.copy(f"{self.url}/ram", self.near)
            self.assertEqual(mode_of(self.near / "ram"), expected)

    def test_an_export_is_what_its_path_names_now(self) -> None:
        (self.near / "file").write_text("new")
        (self.far / "file").write_text("old")
        old = self.far.rename(self.scratch / "old")
        self.refused("export 'rw'.*No such file", self.near / "file", f"{self.url}/rw/")
        self.far.mkdir()
        self.copy(self.near / "file", f"{self.url}/rw/")
        self.copy(f"{self.url}/ro/file", "back")
        paths = (old / "file", self.far / "file", self.scratch / "back")
        self.assertEqual([path.read_text() for path in paths], ["old", "new", "new"])

    def test_a_file_with_a_false_size_is_refused(self) -> None:
        self.serve("--export=proc=/proc", "--export=sys=/sys")
        for path in ("/proc/version", "/sys/devices/system/cpu/online"):
            self.refused("its size says.*ordinary file", path, f"{self.url}/rw/")
            self.refused("its size says.*ordinary file", f"{self.url}{path}", self.near)
        self.assertEqual(os.listdir(self.far) + os.listdir(self.near), [])


class Trees(CopyTest):
    def copy_tree(self, source: str | Path, destination: str | Path) -> dict[str, int]:
        return self.copy("-r", self.named(source), self.named(destination))

    def test_all_is_kept_and_nothing_is_sent_twice(self) -> None:
        top = self.near / "top"
        deep = top.joinpath(*["d"] * 300)
        deep.mkdir(parents=True)
        (deep / "large").write_bytes(random.randbytes(9 * MIB + 1))
        odd = [b"a b", b"a\nb", b"-r", b"\xff\xfe", b"x" * 255, b"\x1b[31m", b"a\\b", b"a!", b"a"]
        odd.append(b".railyard-not of a copy at.part")
        for name in map(os.fsdecode, odd):
            (top / name).mkdir()
            (top / name / name).write_bytes(os.fsencode(name))
        for name, mode in (("empty", 0o1777), ("closed", 0o555)):
            (top / name).mkdir()
            for file_mode in (0o400, 0o755) if name == "closed" else ():
                (top / name / oct(file_mode)).write_text("contents")
                (top / name / oct(file_mode)).chmod(file_mode)
            (top / name).chmod(mode)
        (top / "nothing").touch()
        os.utime(top / "nothing", ns=(0, -1_500_000_001))
        expected = describe(top)
        for source, goal in ((top, self.far), (self.far / "top", self.scratch)):
            first, second = self.copy_tree(source, goal), self.copy_tree(source, goal)
            self.assertEqual(describe(goal / "top"), expected)
            self.assertEqual((first["files"], first["sent_bytes"]), (14, first["bytes"]))
            self.assertEqual((second["bytes"], second["sent_bytes"]), (first["bytes"], 0))
        self.assertEqual(os.listdir(self.far), ["top"])

    def test_more_files_than_a_page_or_the_descriptors(self) -> None:
        for number in range(4500):
            directory = self.near / "top" / str(number // 3 if number < 900 else "flat")
            directory.mkdir(parents=True, exist_ok=True)
            # Most are empty, since some disks are slow to free blocks.
            (directory / str(number)).write_text("" if number % 16 else str(number))
        self.copy_tree(self.near / "top", self.far)
        words = ["cp", "-r", f"{self.url}/ro/top", "back"]
        self.succeeds("railyard", *words, wrapper=["prlimit", "--nofile=256"])
        self.assertEqual(describe(self.scratch / "back"), describe(self.near / "top"))

    def test_the_destination_is_chosen_as_by_cp(self) -> None:
        for origin, goal in self.both_ways():
            (origin / "file").write_text("contents")
            (goal / "other").touch()
            goal.chmod(0o711)
            self.copy_tree(origin, goal / "new")
            self.copy_tree(f"{origin}/", goal / "new")
            self.copy_tree(f"{origin}/.", goal)
            self.copy_tree(origin / "file", goal / "single")
            made = sorted(str(path.relative_to(goal)) for path in goal.rglob("*"))
            tops = ["file", "new", "new/file", "new/origin", "new/origin/file", "other", "single"]
            self.assertEqual(made, tops)
            self.assertEqual(goal.stat().st_mode & 0o777, 0o711)
            source = self.named(origin)
            self.refused("not a directory", "-r", source, self.named(goal / "other"))
            self.refused("absent.*No such file", "-r", source, self.named(goal / "absent/new"))

    def test_into_itself(self) -> None:
        (self.far / "file").write_text("contents")
        self.copy("-r", f"{self.url}/ro", self.far)
        self.assertEqual(sorted(describe(self.far)), [".", "file", "ro", "ro/file"])

    def test_the_links_of_a_model_cache(self) -> None:
        for origin, goal in self.both_ways():
            snapshot = origin / "snapshots/main"
            snapshot.mkdir(parents=True)
            (origin / "blobs").mkdir()
            (origin / "blobs/1f2e").write_text("weights")
            (snapshot / "model.bin").symlink_to("../../blobs/1f2e")
            (origin / "latest").symlink_to("snapshots/main")
            (origin / "dangling").symlink_to("absent")
            for _ in range(2):
                self.copy_tree(origin, goal)
                self.assertEqual(describe(goal / "origin"), describe(origin))
            self.copy("-rL", self.named(origin / "latest"), self.named(goal))
            self.assertFalse((goal / "latest/model.bin").is_symlink())
            self.assertEqual((goal / "latest/model.bin").read_text(), "weights")

    def test_a_download_follows_a_link_to_a_file_of_the_export(self) -> None:
        (self.far / "blob").write_text("weights")
        (self.far / "snapshot").mkdir()
        (self.far / "snapshot/model.bin").symlink_to("../blob")
        self.copy_tree(self.far / "snapshot", self.near)
        self.assertEqual((self.near / "snapshot/model.bin").read_text(), "weights")

    def test_an_upload_takes_nothing_from_outside_unasked(self) -> None:
        top, secret = self.near / "job", self.near / "job-secrets/secret"
        for path in (top / "own", secret):
            path.parent.mkdir()
            path.write_text(path.name)
        links = {
            "absolute": str(secret),
            "relative": "../job-secrets/secret",
            "door": str(secret.parent),
            "through": str(top / "door/secret"),
            "roundabout": "door/../job-secrets/secret",
        }
        for name, target in {**links, "inward": str(top / "own")}.items():
            (top / name).symlink_to(target)
        errors = self.refused("all was copied but the 5", "-r", top, f"{self.url}/rw/")
        for name in links:
            self.assertRegex(errors, f"left out '.*/{name}': .* -L")
        self.assertEqual(sorted(os.listdir(self.far / "job")), ["inward", "own"])
        self.copy("-r", "-L", top, f"{self.url}/rw/")
        for name in [*links.keys() - {"door"}, "door/secret"]:
            self.assertFalse((self.far / "job" / name).is_symlink())
            self.assertEqual((self.far / "job" / name).read_text(), "secret")

    def test_links_in_a_directory_that_was_followed(self) -> None:
        for origin, goal in self.both_ways():
            for name in ("top/file", "file", "aside/data"):
                (origin / name).parent.mkdir(exist_ok=True)
                (origin / name).write_text(name)
            (origin / "top/door").symlink_to("../aside")
            for name, target in (("near", "data"), ("above", "../file"), ("loop", "../top")):
                (origin / "aside" / name).symlink_to(target)
            self.refused("loop': links lead", "-rL", self.named(origin / "top"), self.named(goal))
            self.assertEqual(os.readlink(goal / "top/door/near"), "data")
            self.assertEqual((goal / "top/door/above").read_text(), "file")

    def test_a_copy_that_shares_hard_links_with_its_source_is_updated(self) -> None:
        for origin, goal in self.both_ways():
            (origin / "a").write_text("contents")
            # The sink has replaced the first name long before the source reads the last.
            (origin / "b").write_bytes(bytes(20 * MIB))
            (origin / "c").hardlink_to(origin / "a")
            subprocess.check_call(["cp", "-al", origin, goal])
            self.copy_tree(origin, goal)
            self.assertEqual(describe(goal / "origin"), describe(origin))

    def test_nobody_gains_by_the_loss_of_an_acl(self) -> None:
        modes = {
            "u::6,u:1234:6,g::0,m::6,o::0": "600",
            "u::6,u:1234:6,g::4,m::6,o::4": "644",
            "u::6,u:1234:0,g::4,m::4,o::4": "600",
            "u::6,g::6,g:1234:0,m::4,o::4": "640",
            "u::7,g::5,g:1234:7,m::7,o::0": "750",
        }
        for origin, goal in self.both_ways():
            for acl in modes:
                (origin / acl).touch()
                set_acl(origin / acl, acl)
            set_acl(origin, "u::7,u:1234:7,g::0,m::7,o::0")
            self.copy_tree(origin, goal)
            self.assertEqual({acl: mode_of(goal / "origin" / acl) for acl in modes}, modes)
            self.assertEqual(mode_of(goal / "origin"), "700")

    def test_nobody_gains_by_an_acl_of_the_destination(self) -> None:
        acl = "u::7,u:1234:7,g::5,m::7,o::5"
        for origin, goal in self.both_ways():
            set_acl(goal, acl, "default")
            (origin / "sub").mkdir()
            (origin / "sub/file").write_text("contents")
            for _ in range(2):  # The second copy keeps the file.
                self.copy_tree(origin, goal)
                for path in (goal / "origin", goal / "origin/sub", goal / "origin/sub/file"):
                    self.assertNotIn("system.posix_acl_access", os.listxattr(path))
                set_acl(goal / "origin/sub/file", acl)

    def test_a_directory_that_exists_is_not_opened_up(self) -> None:
        cases = [("700", "755", "700"), ("755", "700", "700"), ("1777", "777", "1777")]
        cases += [("750", "705", "700"), ("2750", "775", "2750"), ("555", "755", "555")]
        for origin, goal in self.both_ways():
            (goal / "origin").mkdir(0o700)
            for before, source, _ in cases:
                for path, mode in ((goal / "origin" / before, before), (origin / before, source)):
                    path.mkdir()
                    (path / "file").touch()
                    path.chmod(int(mode, 8))
            self.copy_tree(origin, goal)
            self.assertEqual(mode_of(goal / "origin"), "700")
            for before, _, after in cases:
                self.assertEqual(mode_of(goal / "origin" / before), after)

    def test_what_cannot_be_copied_is_named(self) -> None:
        (self.scratch / "private").write_text("private")
        for origin, goal in self.both_ways():
            os.mkfifo(origin / "fifo\x1b[2J\n")
            (origin / "broken").symlink_to("../absent")
            (origin / "up").symlink_to("..")
            (origin / "whole").write_text("contents")
            if origin.parent == self.far:
                (origin / "out").symlink_to("../../private")
            errors = self.refused("all was copied but", "-r", self.named(origin), self.named(goal))
            self.assertIn("fifo\\x1b[2J\\x0a': it is a special file", errors)
            self.assertRegex(errors, "broken'.*No such file(.|\n)*up'.*follow it with -L")
            self.assertEqual("out of the export" in errors, origin.parent == self.far)
            self.assertEqual(os.listdir(goal / "origin"), ["whole"])

    def test_links_in_the_destination_are_not_followed(self) -> None:
        for origin, goal in self.both_ways():
            (goal / "aside").mkdir()
            (goal / "aside/file").write_text("old")
            (goal / "origin").mkdir()
            (goal / "origin/file").symlink_to("../aside/file")
            (goal / "origin/sub").symlink_to("../aside")
            (origin / "file").write_text("new")
            self.copy_tree(origin, goal)
            self.assertFalse((goal / "origin/file").is_symlink())
            (origin / "sub").mkdir()
            (origin / "sub/file").write_text("new")
            self.refused("sub' is a symbolic link", "-r", self.named(origin), self.named(goal))
            self.assertEqual((goal / "aside/file").read_text(), "old")

    def test_an_unreadable_directory_is_found_first(self) -> None:
        for origin, goal in self.both_ways():
            (origin / "file").touch()
            (origin / "locked").mkdir(0)
            self.refused("locked'.*Permission", "-r", self.named(origin), self.named(goal))
            self.assertEqual(os.listdir(goal), [])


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
        for path in ("..", "door", "door/new"):
            self.refused("leads out", "-r", f"{self.url}/rw/{path}", self.near / "copy")
            self.refused("leads out", "-r", self.near, f"{self.url}/rw/{path}")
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
        self.refused("is a directory.*-r", self.near, f"{self.url}/rw/")
        self.refused("is a directory", f"{self.url}/rw/", self.near)
