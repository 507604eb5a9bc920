"""The bundle's test of two hosts, as its user would run it."""

import contextlib
import os
import re
import signal
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from bundle_test import BUILD, BUNDLE
from fabric import OPS, ModelTest
from gpu_test import hide_gpus, need_stand_in
from harness import LONG_RUN_S, ProgramTest, Word
from namespaces import Rig, UnavailableError

DRILLS = (
    "a rail falls silent under send",
    "a link goes down under put",
    "a whole net goes down under get",
)
# Stands in for ssh and its server: it runs the command in a home on the other host.
SSH = """\
#!/bin/sh
for command; do :; done
cd far && SSH_CONNECTION='10.0.0.1 50000 10.0.0.2 22' {enter} sh -c "$command" | tee ../ssh-output
"""


@dataclass
class Server:
    process: "subprocess.Popen[str]"
    key: str


def processes_of(bundle: Path) -> dict[int, str]:
    """With the command line of each."""
    found = {}
    for file in Path("/proc").glob("[0-9]*/cmdline"):
        with contextlib.suppress(OSError):
            if str(bundle) in (line := file.read_text(errors="replace")):
                found[int(file.parent.name)] = line
    return found


class PairTest(ProgramTest):
    longest_run_s = LONG_RUN_S
    near: Sequence[Word] = ()
    far: Sequence[Word] = ()
    address = "10.0.0.2"

    def setUp(self) -> None:
        need_stand_in(self)
        super().setUp()
        self.bundle = self.scratch / "a bundle"
        self.run_script = str(self.bundle / "run")
        self.succeeds(BUNDLE, self.bundle, "--built", BUILD)
        for folder in ("tmp", "far"):
            (self.scratch / folder).mkdir()
        self.env |= {"TMPDIR": str(self.scratch / "tmp"), "RAILYARD_PEER_TIMEOUT": "1m"}
        self.env["RAILYARD_CONNECT_TIMEOUT"] = "10s"  # The doctor's own is too short if starved.

    def make_hosts(self, links: int) -> Rig:
        try:
            rig = Rig(self.enterContext(contextlib.ExitStack()), links)
        except UnavailableError as reason:
            self.skipTest(str(reason))
        self.near, self.far = rig.near.wrapper, rig.far.wrapper
        return rig

    def start_run(self, wrapper: Sequence[Word], *words: Word) -> "subprocess.Popen[str]":
        process = self.start(self.run_script, *words, wrapper=wrapper, with_input=True)
        self.addCleanup(self.end, process)
        return process

    def end(self, process: "subprocess.Popen[str]") -> None:
        if process.returncode is None:
            process.terminate()
            process.communicate(timeout=self.longest_run_s)

    def await_line(self, process: "subprocess.Popen[str]", pattern: str) -> re.Match[str]:
        assert process.stdout
        seen = ""
        for line in process.stdout:
            if found := re.search(pattern, line):
                return found
            seen += line
        self.fail(f"it ended without printing '{pattern}':\n{seen}")

    def serve(self) -> Server:
        process = self.start_run([*self.far, "env", "-C", "far"], "serve")
        return Server(process, self.await_line(process, r"this run: (\w+)")[1])

    def join(self, key: str) -> "subprocess.Popen[str]":
        process = self.start_run(self.near, "join", self.address)
        assert process.stdin
        process.stdin.write(f"{key}\n")
        process.stdin.flush()
        return process

    def report_of(self, process: "subprocess.Popen[str]", status: int) -> str:
        output = self.finish(process, status)[0]
        (file,) = self.scratch.glob("railyard-report-*.txt")
        report = file.read_text()
        file.unlink()
        kinds = ("passed", "failed", "skipped")
        counts = ", ".join(f"{len(self.results(report, kind))} {kind}" for kind in kinds)
        verdict = f"{'FAILED' if status else 'PASSED'}: {counts}\n"
        self.assertTrue(report.startswith(verdict), report)
        self.assertTrue(output.endswith(f"{verdict}The report is {file}\n"), output)
        return report

    def in_two_terminals(self, status: int, server_status: int = 0) -> str:
        server = self.serve()
        report = self.report_of(self.join(server.key), status)
        self.assertNotIn(server.key, report)
        server.process.send_signal(signal.SIGINT)
        self.finish(server.process, server_status)
        self.assert_nothing_is_left()
        return report

    def results(self, report: str, kind: str) -> list[str]:
        return re.findall(rf"^{kind} (.*)", report, re.MULTILINE)

    def assert_has(self, report: str, pattern: str) -> None:
        self.assertRegex(report, f"(?m){pattern}")

    def assert_verified(self, report: str, memory: str, nids: Sequence[str]) -> None:
        """By the rows that railyard-perf printed, as well as by the results."""
        for op in OPS:
            self.assert_has(report, f"^passed {op}, {memory}, on all rails$")
            rows = report.partition(f"\n== {op}, {memory}, on each rail: ")[2].partition("\n==")[0]
            for nid in nids:
                self.assert_has(rows, rf"1 MiB .* {nid} -> .*, verified$")

    def assert_drilled(self, report: str, drills: Sequence[str] = DRILLS) -> None:
        for drill in drills:
            self.assert_has(report, rf"^passed failover, {drill} \(.*stall was \d+ ms\)$")

    def assert_nothing_is_left(self) -> None:
        self.assertEqual(processes_of(self.scratch), {})
        self.assertEqual(list((self.scratch / "tmp").iterdir()), [])
        self.assertFalse((self.scratch / "config").exists(), "the user's own key was made")


class BetweenNamespaces(PairTest):
    def setUp(self) -> None:
        super().setUp()
        hide_gpus(self)
        self.rig = self.make_hosts(2)
        ssh = self.scratch / "ssh"
        ssh.write_text(SSH.format(enter=" ".join(self.rig.far.enter)))
        ssh.chmod(0o755)
        self.env["PATH"] = f"{self.scratch}:{self.env['PATH']}"

    def test_by_ssh(self) -> None:
        for host in self.rig.hosts:  # It looks like a rail, and is none.
            host.ip("link add docker0 up type bridge", "address add 172.17.0.1/16 dev docker0")
        self.env["RAILYARD_KEY"] = own_key = "5ec2e7" * 6
        report = self.report_of(self.start_run(self.near, "user@far"), 0)

        self.assert_verified(report, "host memory", ["10.0.0.1@tcp", r"10.1.0.1@tcp\d"])
        self.assert_drilled(report)
        self.assert_has(report, "^passed bandwidth of put, host memory, on each rail$")
        self.assert_has(report, "^passed peer: doctor$")
        skips = [skip.partition(":")[0] for skip in self.results(report, "skipped")]
        self.assertEqual(skips, ["RDMA", "GPU memory"])
        for whose in ("", "peer: "):
            self.assert_has(report, rf"^== {whose}system\n(  .*\n)*  bundled: libdpdk \d")
            self.assert_has(report, rf"^== {whose}railyard topo\n  Machine")

        (key,) = re.findall(r"invitation \S+ (\w{32})", (self.scratch / "ssh-output").read_text())
        self.assertNotRegex(report, f"{key}|{own_key}")
        self.assert_nothing_is_left()
        self.assertEqual(list((self.scratch / "far").iterdir()), [])

    def test_a_broken_rail_fails_and_the_other_is_tested(self) -> None:
        self.rig.cut(1)
        report = self.in_two_terminals(1)
        (failure,) = self.results(report, "failed")
        self.assertRegex(failure, r"^doctor, on every pair of rails: .*10\.1\.0\.1@tcp")
        self.assert_has(report, r"^skipped rail 10.1.0.1@tcp\d here: .*\(unreachable\)")
        self.assert_has(report, "^skipped failover: this host has only one rail")
        self.assert_verified(report, "host memory", ["10.0.0.1@tcp"])

    def test_a_daemon_that_dies_is_a_failure_and_is_replaced(self) -> None:
        server = self.serve()
        (daemon,) = (
            pid for pid, line in processes_of(self.bundle).items() if "libexec/railyardd" in line
        )
        os.kill(daemon, signal.SIGKILL)
        self.await_line(server.process, "^failed railyardd: it died of SIGKILL")
        self.wait_until(lambda: "7987" in self.rig.far.run("ss -ltn"), "another listens")
        client = self.join(server.key)
        self.await_line(client, "^passed send, host memory, on each rail")
        client.terminate()
        failures = self.results(self.report_of(client, 1), "failed")
        self.assertEqual(
            failures, ["the run: it was interrupted", "peer: railyardd: it died of SIGKILL"]
        )

    def test_the_peer_clears_up_after_a_run_that_is_killed(self) -> None:
        client = self.start_run(self.near, "far")
        self.await_line(client, "^passed reaching the peer")
        client.kill()
        self.wait_until(lambda: not any((self.scratch / "far").iterdir()), "the peer is clean")
        self.wait_until(lambda: not processes_of(self.scratch), "every process has ended")

    def test_a_peer_that_cannot_be_reached(self) -> None:
        self.rig.cut(0)
        report = self.report_of(self.start_run(self.near, "far"), 1)
        self.assert_has(report, r"^failed reaching the peer: .*10\.0\.0\.2:7987")
        self.assert_has(report, "^skipped all traffic: .*firewall")
        self.assert_has(report, "^passed peer: doctor$")

        (self.scratch / "ssh").write_text("#!/bin/sh\necho 'Permission denied' >&2; exit 255\n")
        report = self.report_of(self.start_run(self.near, "far"), 1)
        self.assert_has(report, "^failed starting the peer by ssh: Permission denied.*run serve")
        self.assert_nothing_is_left()

    def test_a_wrong_key(self) -> None:
        self.serve()
        self.assertRegex(self.finish(self.join("secret"), 2)[1], "that is not the key")
        self.assert_has(self.report_of(self.join("0" * 32), 1), "^failed reaching the peer: .*key")


class OnEfa(PairTest, ModelTest):
    model = "efa"
    devices = 2
    nids = (r"\S+\.79@efa", r"\S+\.80@efa")

    def setUp(self) -> None:
        super().setUp()
        self.make_hosts(1)
        self.near, self.far = [*self.near, *self.on(0)], [*self.far, *self.on(1)]

    def test_host_and_gpu_memory(self) -> None:
        report = self.in_two_terminals(0)
        self.assert_has(report, "^GPUs: 2 here, 2 at the peer$")
        for memory in ("host memory", "GPU 0"):
            self.assert_verified(report, memory, [*self.nids, "10.0.0.1@tcp"])
        self.assert_drilled(report)
        self.assert_has(report, "^passed get, GPU 1, on all rails$")
        self.assert_has(report, "^passed the GPU tests of this host alone$")


class OnMlx5(OnEfa):
    model = "mlx5"
    nids = ("10.64.0.1@o2ib", "10.65.0.1@o2ib")

    def test_a_device_that_is_cut(self) -> None:
        hide_gpus(self)
        self.succeeds("/bin/true", wrapper=self.far)
        self.control(1, "--cut", "mlx5_1")
        report = self.in_two_terminals(1)
        self.assert_has(report, r"^failed doctor, on every pair of rails: .*10\.65\.0\.2@o2ib")
        self.assert_has(report, "^skipped rail 10.65.0.2@o2ib at the peer: ")
        self.assert_verified(report, "host memory", self.nids[:1])
