"""railyardd, and the command line that the three programs share."""

import fcntl
import json
import os
import shutil
import signal
import socket
from pathlib import Path

from harness import MIB, PATIENCE_S, SANITIZED, ProgramTest, Word, resident_bytes

ALL = ("railyardd", "railyard", "railyard-perf")


class CommandLine(ProgramTest):
    def test_help_and_version_start_no_node(self) -> None:
        for program in ALL:
            text = self.succeeds(program, "--help")
            self.assertIn("--key-file", text)
            self.assertNotRegex(text, r"--key\s")
            self.assertRegex(self.succeeds(program, "--version"), rf"^{program} \d+\.\d+\.\d+\n$")
        self.assertIn("--count", self.succeeds("railyard", "ping", "--help"))
        self.assertEqual(list(self.scratch.iterdir()), [])

    def test_a_misspelling_gets_a_suggestion(self) -> None:
        for program in ALL:
            self.fails(2, "'--lisen'; did you mean '--listen'", program, "--lisen=127.0.0.1:0")
        self.fails(2, "did you mean '--count'", "railyard", "ping", "127.0.0.1", "--cuont", 1)
        self.fails(2, "did you mean 'status'", "railyard", "stats")

    def test_wrong_usage(self) -> None:
        self.fails(2, "command is missing", "railyard")
        self.fails(2, "PEER is missing", "railyard", "ping")
        self.fails(2, "unexpected argument 'extra'", "railyardd", "extra")
        self.fails(2, "--listen", "railyardd", "--listen")
        self.fails(2, "peer-timeout.*duration", "railyardd", "--peer-timeout", "soon")
        self.fails(2, "absent.yaml", "railyardd", "--config", "absent.yaml")

    def test_wrong_exports(self) -> None:
        for spec, complaint in {
            "data": "NAME=DIR",
            "a/b=.": "NAME=DIR",
            "data=absent": "'absent'.*No such file",
            "data=mem:lots": "not a size",
            "data=mem:0": "more than 0",
        }.items():
            self.fails(2, complaint, "railyardd", "--listen", "127.0.0.1:0", "--export", spec)
        twice = ["--export", "a=.", "--export", "a=."]
        self.fails(2, "twice", "railyardd", "--listen", "127.0.0.1:0", *twice)


class Lifetime(ProgramTest):
    def test_its_events_as_json(self) -> None:
        daemon = self.start("railyardd", "--listen", "127.0.0.1:0", "--json")
        ready = json.loads(self.next_line(daemon))
        self.assertEqual(ready["event"], "ready")
        self.assertEqual(self.json_of("railyard", "ping", ready["address"], "-c", 1)["received"], 1)
        daemon.send_signal(signal.SIGHUP)
        self.assertEqual(json.loads(self.next_line(daemon)), {**ready, "event": "reloaded"})
        self.stop(daemon)

    def test_signals_end_it_cleanly(self) -> None:
        for number in (signal.SIGTERM, signal.SIGINT):
            process = self.daemon().process
            process.send_signal(number)
            self.assertEqual(self.finish(process)[0], "")

    def test_it_serves_reloads_and_stops_while_nobody_reads_what_it_writes(self) -> None:
        manager = self.enterContext(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
        self.env["NOTIFY_SOCKET"] = str(self.scratch / "notify")
        manager.bind(self.env["NOTIFY_SOCKET"])
        manager.settimeout(PATIENCE_S)
        daemon = self.daemon()
        for number in (1, 2):
            with Path(f"/proc/{daemon.process.pid}/fd/{number}").open("wb") as pipe:
                pipe.write(bytes(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)))
        (self.scratch / "other").write_text("the key of another cluster")
        self.fails(1, "key", "railyard", "ping", daemon.address, "--key-file", "other")
        daemon.process.send_signal(signal.SIGHUP)
        heard = [manager.recv(99) for _ in range(3)]
        self.assertEqual(heard, [b"READY=1", b"RELOADING=1", b"READY=1"])
        self.succeeds("railyard", "ping", daemon.address, "-c", 1)
        daemon.process.terminate()
        self.assertEqual(daemon.process.wait(PATIENCE_S), 0)

    def test_status_with_no_name_lists_the_hosts_nodes(self) -> None:
        alone = self.namespace("--net", "ip link set lo up")
        first = self.start("railyardd", "--name", "one", "--listen", "127.0.0.1:1001", wrapper=alone)
        self.ready_address(first)
        beside: list[Word] = ["nsenter", "-t", first.pid, "-U", "-n", "--preserve-credentials"]
        second = self.start("railyardd", "--name", "two", "--listen", "127.0.0.1:0", wrapper=beside)
        self.ready_address(second)
        second.send_signal(signal.SIGSTOP)

        def listed() -> list[tuple[str, str]]:
            nodes = self.json_of("railyard", "status", wrapper=beside)["nodes"]
            return [(node["name"], node["address"]) for node in nodes]

        self.wait_until(lambda: listed() == [("one", "127.0.0.1:1001"), ("two", "")], "it lists")
        second.kill()
        second.wait()
        self.ready_address(self.start("railyardd", wrapper=beside))
        text = self.succeeds("railyard", "status", wrapper=beside)
        self.assertRegex(text, r"\ANODE .*\ndefault .*\none .*\n\nname +default\n")
        self.assertEqual(self.json_of("railyard", "status", wrapper=beside)["name"], "default")

    def test_default_port_and_name(self) -> None:
        first = self.start("railyardd", wrapper=self.namespace("--net", "ip link set lo up"))
        self.assertEqual(self.ready_address(first), "127.0.0.1:7988")
        beside: list[Word] = ["nsenter", "-t", first.pid, "-U", "-n", "--preserve-credentials"]
        self.assertEqual(self.json_of("railyard", "status", wrapper=beside)["name"], "default")

        second = self.start("railyardd", "--listen", "127.0.0.2", wrapper=beside)
        self.assertEqual(self.ready_address(second), "127.0.0.2:7988")
        peer = self.json_of("railyard", "discover", "127.0.0.2", wrapper=beside)
        self.assertEqual(peer["name"], f"default-{second.pid}")
        second.terminate()
        self.assertIn(peer["name"], self.finish(second)[1])

    def test_the_file_counts_and_flags_beat_it(self) -> None:
        name = f"from-file-{os.getpid()}"
        (self.scratch / "node.yaml").write_text(f"name: {name}\nlisten: 127.0.0.1:0\nworkers: 3\n")
        address = self.ready_address(self.start("railyardd", "--config=node.yaml", "--workers=2"))
        peer = self.json_of("railyard", "discover", address)
        self.assertEqual((peer["name"], peer["workers"]), (name, 2))

    def test_port_or_name_in_use(self) -> None:
        first = self.daemon()
        self.fails(1, f"{first.address}.*in use", "railyardd", "--listen", first.address)
        self.fails(1, first.name, "railyardd", "--listen", "127.0.0.1:0", "--name", first.name)
        self.succeeds("railyard", "ping", first.address)

    def test_unknown_device(self) -> None:
        self.fails(1, "absent0", "railyardd", "--listen", "127.0.0.1:0", "--net", "tcp0(absent0)")

    def test_idle_workers_sleep(self) -> None:
        daemon = self.daemon("--workers", 2)
        self.succeeds("railyard", "ping", daemon.address)
        self.wait_until(
            lambda: [each["state"] for each in self.status(daemon)["workers"]] == ["sleeping"] * 2,
            "the workers sleep",
        )

    def test_it_is_small_when_idle(self) -> None:
        if SANITIZED:
            self.skipTest("a sanitizer's memory would count")
        self.env.pop("MALLOC_PERTURB_", None)  # Meson's; it touches pages that nothing else does
        daemon = self.daemon()
        self.assertLess(resident_bytes(daemon.process.pid), 64e6)
        load: list[Word] = ["--op", "put", "--size", 64 * MIB, "--iters", 1, "--bidirectional"]
        self.succeeds("railyard-perf", "bw", daemon.address, *load)
        self.wait_until(lambda: resident_bytes(daemon.process.pid) < 64e6, "buffers are freed")

    def test_a_worker_for_each_lcore(self) -> None:
        cpus = ",".join(map(str, sorted(os.sched_getaffinity(0))[:2]))
        eal = f"--no-huge --no-pci -m 256 --no-shconf --lcores (0-1)@({cpus}) --".split()
        daemon = self.daemon(*eal)
        for index in (0, 1):
            options: list[Word] = [daemon.address, "--peer-worker", index]
            self.assertEqual(self.json_of("railyard", "ping", *options)["peer_worker"], index)
            row = self.json_of("railyard-perf", *eal, "rate", *options, "--iters", 500, "--verify")
            self.assertEqual(row["peer_worker"], index)
            counts = [each["rx_messages"] >= 500 for each in self.status(daemon)["workers"]]
            self.assertEqual(counts, [True, index == 1])
        self.fails(1, "worker", "railyard", "ping", daemon.address, "--peer-worker", 2)
        self.assertEqual(self.json_of("railyard-perf", *eal, "lat", "--iters", 5)["peer_worker"], 1)

    def test_it_needs_no_privilege(self) -> None:
        nobody: list[Word] = []
        if os.geteuid() == 0:
            nobody = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"]
            os.chown(self.scratch, 65534, 65534)
            for program in ALL:  # the build directory may be closed to others
                shutil.copy(self.programs / program, self.scratch)
            self.programs = self.scratch
        (self.scratch / "source").write_text("contents")
        peer = self.daemon("--export", "here=.,rw", wrapper=nobody).address
        self.succeeds("railyard", "cp", "source", f"ry://{peer}/here/copy", wrapper=nobody)
        self.assertEqual((self.scratch / "copy").read_text(), "contents")
        row = self.json_of("railyard-perf", "bw", peer, "--iters", 3, "--verify", wrapper=nobody)
        self.assertEqual([rail["driver"] for rail in row["rails"]], ["shm"])
