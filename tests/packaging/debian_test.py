"""The packages that tools/package builds: as a developer and as an operator use them."""

import functools
import os
import re
import shlex
import shutil
import subprocess
from pathlib import Path

from consumer import (
    CHECKOUT,
    HELLO,
    ConsumerTest,
    attempt,
    from_manual,
    install_into,
    run,
)
from harness import ProgramTest, Word

# This machine's files under a layer that takes every change, and ends with the namespace. With an
# empty /run and no network, the packages' scripts find no service manager or udev to talk to.
THROWAWAY_ROOT = """
mount -t tmpfs changes host
cd host
mkdir upper work root
mount -t overlay -o lowerdir=/,upperdir=upper,workdir=work root root
mount -t tmpfs run root/run
mount -t tmpfs tmp root/tmp
for folder in dev proc sys; do mount --rbind /$folder root/$folder; done
ip link set lo up
chroot root dpkg-query --show dpkg >/dev/null
echo ready
exec cat
"""

KEY = "/etc/railyard/key"
CONFIGURATION = "/etc/railyard/railyard.yaml"


@functools.cache
def packages() -> dict[str, Path]:
    # With the flags of the tests' own build, whose objects ccache has.
    run(CHECKOUT / "tools/package", f"-Dwerror={os.environ['WERROR']}")
    return {deb.name.partition("_")[0]: deb for deb in CHECKOUT.glob("build-package/*.deb")}


class Developer(ConsumerTest):
    """The packages are unpacked in a folder, so this also shows that they can be moved."""

    def setUp(self) -> None:
        super().setUp()
        for name in ("librailyard1", "librailyard-dev"):
            run("dpkg-deb", "--extract", packages()[name], self.scratch / "root")
        self.prefix = self.scratch / "root/usr"
        self.libraries = next(self.prefix.rglob("librailyard.so")).parent
        shutil.copy(HELLO, self.scratch)

    def test_hello_by_pkg_config(self) -> None:
        run(
            *("sh", "-ec", from_manual("With pkg-config", "sh")),
            cwd=self.scratch,
            PKG_CONFIG_SYSROOT_DIR=self.prefix.parent,
            # It may ask for no other package, since -dev depends on none that has such a file.
            PKG_CONFIG_LIBDIR=self.libraries / "pkgconfig",
        )
        self.env["LD_LIBRARY_PATH"] = str(self.libraries)
        self.assert_greets(self.scratch / "hello")

    def test_hello_by_cmake(self) -> None:
        project, listing = from_manual("With CMake", "cmake"), self.scratch / "CMakeLists.txt"
        build = self.scratch / "build"
        cmake = ("cmake", "-S", self.scratch, "-B", build, f"-DCMAKE_PREFIX_PATH={self.prefix}")
        for wanted in ("999", "0.0.1...0.0.2", "0.0.1...<0.1.0"):
            listing.write_text(re.sub(r"railyard [\d.]+", f"railyard {wanted}", project))
            self.assertIn("were considered but not", attempt(*cmake)[1])
        listing.write_text(project)
        run(*cmake)
        run("cmake", "--build", build)
        self.assert_greets(build / "hello")

    def test_what_is_loaded_at_run_time_is_a_dependency(self) -> None:
        for name in ("railyard", "librailyard1"):
            depends = run("dpkg-deb", "--field", packages()[name], "Depends")
            self.assertRegex(depends, r"\blibrte-mempool-ring\d+")
            self.assertRegex(depends, r"\bibverbs-providers\b")
            self.assertRegex(depends, r"\blibibumad3\b")


class Operator(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        if os.geteuid() != 0:
            self.skipTest("only root can give files to another user")
        (self.scratch / "host").mkdir()
        holder = self.enterContext(
            subprocess.Popen(
                ["unshare", "--mount", "--net", "sh", "-ec", THROWAWAY_ROOT],
                cwd=self.scratch,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        assert holder.stdout
        if (line := holder.stdout.readline().strip()) != "ready":
            self.skipTest(f"cannot make a throwaway root: {line}")
        root = self.scratch.resolve() / "host/root"
        self.enter: list[Word] = ["nsenter", f"-t{holder.pid}", "--mount", "--net", "chroot", root]
        self.root = Path(f"/proc/{holder.pid}/root{root}")
        self.env = {"PATH": os.environ["PATH"]}
        # In case this machine has them.
        self.dpkg("--purge", *packages())
        self.there("rm", "-rf", "/etc/railyard")

    def there(self, *command: Word) -> str:
        return run(*self.enter, *command)

    def dpkg(self, *words: Word) -> None:
        self.there("dpkg", "--no-triggers", "--force-unsafe-io", *words)

    def install(self) -> None:
        for deb in packages().values():
            shutil.copy(deb, self.root / "tmp")
        self.dpkg("--install", *(f"/tmp/{deb.name}" for deb in packages().values()))

    def assert_new_key(self) -> str:
        self.assertEqual(self.there("stat", "--format=%a %U:%G", KEY), "640 root:railyard\n")
        self.assertEqual(self.there("ls", "-A", "/etc/railyard"), "key\nrailyard.yaml\n")
        key = self.there("cat", KEY)
        self.assertRegex(key, r"^[0-9a-f]{64}\n$")
        return key

    def assert_edits_survive(self, *steps: list[Word]) -> None:
        for file in (KEY, CONFIGURATION):
            self.there("sh", "-c", f"echo '# edited' >>{file}")
        edited = self.there("cat", KEY, CONFIGURATION)
        for step in steps:
            self.there(*step)
            self.assertEqual(self.there("cat", KEY, CONFIGURATION), edited, step)

    def test_the_units_command_serves_as_the_units_user(self) -> None:
        self.install()
        unit = self.there("cat", "/etc/systemd/system/multi-user.target.wants/railyardd.service")
        settings = dict(re.findall(r"^(\w+)=(.*)", unit, re.MULTILINE))
        user, runtime = settings["User"], f"/run/{settings['RuntimeDirectory']}"
        self.there("install", "-d", "-o", user, runtime)
        self.env["RUNTIME_DIRECTORY"] = runtime
        self.env.update(re.findall(r"^Environment=(\w+)=(.*)", unit, re.MULTILINE))
        # As if the operator had written a file of their own.
        self.there("sed", "-i", "/^key-file:/d", CONFIGURATION)
        as_user = ("setpriv", f"--reuid={user}", f"--regid={user}", "--init-groups")
        daemon = self.start(*shlex.split(settings["ExecStart"]), wrapper=[*self.enter, *as_user])
        self.assertEqual(self.ready_address(daemon), "127.0.0.1:7988")
        ping = ("railyard", "ping", "127.0.0.1", "-c", "1", "--key-file")
        self.there(*ping, KEY)
        self.assertIn("127.0.0.1:7988", self.there("railyard", "status"))

        self.there("sh", "-c", f"echo 5f3c9a1e7b2d48e6a0c4f19d3b7e8a62 | tee /tmp/key >>{KEY}")
        self.assertEqual(attempt(*self.enter, *ping, "/tmp/key")[0], 1)
        self.there(*shlex.split(settings["ExecReload"].replace("$MAINPID", str(daemon.pid))))
        self.wait_until(lambda: attempt(*self.enter, *ping, "/tmp/key")[0] == 0, "the key is taken")
        self.stop(daemon)

    def test_libfabric_finds_the_provider(self) -> None:
        listing = ("fi_info", "--provider", "railyard")
        self.assertNotEqual(attempt(*self.enter, *listing)[0], 0)
        self.install()
        self.assertIn("provider: railyard\n", self.there(*listing))

    def test_the_key_and_the_configuration_last_until_a_purge(self) -> None:
        self.install()
        first_key = self.assert_new_key()
        deb = f"/tmp/{packages()['railyard'].name}"
        dpkg: list[Word] = ["dpkg", "--no-triggers"]
        self.assert_edits_survive([*dpkg, "-i", deb], [*dpkg, "-r", "railyard"], [*dpkg, "-i", deb])
        self.dpkg("--purge", "railyard")
        self.assertFalse((self.root / "etc/railyard").exists())
        self.install()
        self.assertNotEqual(self.assert_new_key(), first_key)

    def test_preparing_the_service_after_an_install_from_source(self) -> None:
        staged = self.scratch / "staged"
        prefix = install_into(staged).relative_to(staged)
        shutil.copytree(staged, self.root / "tmp/staged", symlinks=True)
        self.there("cp", "-r", "/tmp/staged/.", "/")
        prepare = f"/{prefix}/libexec/railyard/prepare-service"
        self.there(prepare)
        self.assert_new_key()
        self.assert_edits_survive([prepare])
