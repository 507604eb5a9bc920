"""tools/bundle's folder, in a root that has nothing else but a shell."""

import re
import shutil
import subprocess
from pathlib import Path

from gpu_test import TOOLS, need_stand_in
from harness import LONG_RUN_S, PROGRAMS, ProgramTest

BUILD = PROGRAMS.parent
BUNDLE = str(TOOLS / "bundle")
MOUNTS = """
mount --rbind /proc root/proc
mount --rbind /sys root/sys
for device in null zero urandom; do
  touch root/dev/$device
  mount --bind /dev/$device root/dev/$device
done
"""


class BareHost(ProgramTest):
    longest_run_s = LONG_RUN_S

    def setUp(self) -> None:
        self.stand_in = need_stand_in(self)
        super().setUp()
        busybox = shutil.which("busybox")
        if not busybox or b"/ld-linux" in Path(busybox).read_bytes():
            self.skipTest("there is no static busybox")
        self.root = self.scratch / "root"
        for folder in ("bin", "dev", "proc", "sys", "tmp"):
            (self.root / folder).mkdir(parents=True)
        (self.root / "tmp").chmod(0o1777)
        shutil.copy(busybox, self.root / "bin/sh")
        # Made in one place, and run in another.
        self.succeeds(BUNDLE, "made", "--built", BUILD)
        (self.scratch / "made").rename(self.root / "tmp/a bundle")

    def run_there(self, status: int = 0) -> list[str]:
        wrapper = [*self.namespace("--mount", MOUNTS.strip()), "chroot", self.root]
        self.env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin"}
        return self.finish(self.start("/tmp/a bundle/run", wrapper=wrapper), status)[0].splitlines()

    def test_with_a_gpu(self) -> None:
        (self.root / "usr/lib64").mkdir(parents=True)
        shutil.copy(self.stand_in, self.root / "usr/lib64/libcuda.so.1")
        lines = self.run_there()
        self.assertIn("passed kv_transfer cuda:0 --net shm", lines)
        self.assertTrue(any(line.startswith("passed gpu_test ") for line in lines), lines)
        self.assertEqual(lines[-2], "skipped the benchmarks: this host has no Python 3.8 or later")
        self.assertRegex(lines[-1], r"^\d+ passed, 0 failed, \d+ skipped$")

    def test_with_none(self) -> None:
        plug_ins = next(Path("/usr/lib").glob("*/dpdk/pmds-*"))
        (self.root / plug_ins.relative_to("/")).mkdir(parents=True)
        (self.root / plug_ins.relative_to("/") / "librte_foreign.so").write_text("EAL refuses this")
        lines = self.run_there()
        self.assertRegex(lines[1], "^skipped every GPU test: .*libcuda")
        self.assertEqual(lines[-1], "1 passed, 0 failed, 2 skipped")

        (self.root / "dev/nvidiactl").touch()
        self.assertEqual(self.run_there(1)[-1], "1 passed, 1 failed, 1 skipped")

    def test_two_terminals_need_only_busybox(self) -> None:
        (self.root / "bin/busybox").hardlink_to(self.root / "bin/sh")
        for applet in self.succeeds(str(self.root / "bin/busybox"), "--list").split():
            if not (self.root / "bin" / applet).exists():
                (self.root / "bin" / applet).symlink_to("busybox")
        self.env = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "RAILYARD_PEER_TIMEOUT": "1m"}
        self.env["RAILYARD_CONNECT_TIMEOUT"] = "10s"
        wrapper = [*self.namespace("--mount", MOUNTS.strip()), "chroot", self.root]
        server = self.start("/tmp/a bundle/run", "serve", "127.0.0.1:0", wrapper=wrapper)
        self.addCleanup(self.stop, server)
        assert server.stdout
        port, key = (
            next(found[1] for line in server.stdout if (found := re.search(pattern, line)))
            for pattern in (r"ADDRESS:(\d+)", r"this run: (\w+)")
        )
        words = ("join", f"127.0.0.1:{port}")
        client = self.start("/tmp/a bundle/run", *words, wrapper=wrapper, with_input=True)
        output, errors = client.communicate(f"{key}\n", self.longest_run_s)
        self.assertEqual(client.returncode, 0, output + errors)
        self.assertRegex(output, r"(?s)passed failover, .*passed peer: doctor\n\nPASSED: ")


class Refusals(ProgramTest):
    def test_a_folder_with_other_contents(self) -> None:
        (self.scratch / "work").mkdir()
        (self.scratch / "work/notes").touch()
        self.fails(1, "other than a bundle", BUNDLE, "work", "--built", BUILD)
        self.assertTrue((self.scratch / "work/notes").exists())

    def test_programs_that_are_missing_or_too_large(self) -> None:
        need_stand_in(self)
        build = self.scratch / "build"
        (build / "apps").mkdir(parents=True)
        for name in ("examples", "meson-info", "tests", "apps/railyard", "apps/railyard-perf"):
            (build / name).symlink_to(BUILD / name)
        self.fails(1, "railyardd: not built", BUNDLE, "made", "--built", build)

        (self.scratch / "ballast").write_bytes(bytes(60_000_000))
        ballast = ("--add-section", f".ballast={self.scratch}/ballast")
        subprocess.run(
            ["objcopy", *ballast, PROGRAMS / "railyardd", build / "apps/railyardd"], check=True
        )
        self.fails(1, "the limit is 60 MB", BUNDLE, "made", "--built", build)
        self.assertFalse((self.scratch / "made").exists())
