"""railyard-perf. Nothing here asserts on speed."""

import contextlib
import itertools
import json
import signal
import subprocess
from pathlib import Path
from typing import Any

from harness import MIB, Daemon, ProgramTest, Word

OPS = ("send", "call", "put", "get")
FAULTS = ("lost", "duplicated", "reordered", "corrupt")
SMALL_SIZES = (0, 1, 7, 8, 41, 4096, 8192, 8193, 65537)
LARGE_SIZES = (MIB + 3, 64 * MIB)


class Verified(ProgramTest):
    """Every test and operation, over shared memory here and over other nets in the subclasses."""

    net = "shm"

    def setUp(self) -> None:
        super().setUp()
        self.node_options = ["--net", self.net]
        self.peer = self.daemon(*self.node_options).address

    def verify(self, test: str, op: str, sizes: tuple[int, ...], iters: int, *more: Word) -> None:
        words = [test, self.peer, "--op", op, "--size", ",".join(map(str, sizes)), *more]
        with self.subTest(" ".join(map(str, words))):
            output = self.succeeds(
                "railyard-perf", *words, *self.node_options, "--iters", iters, "--verify", "--json"
            )
            rows = [json.loads(line) for line in output.splitlines()]
            self.assertEqual(
                [(row["test"], row["op"], row["size"]) for row in rows],
                [(test, op, size) for size in sizes],
            )
            for row in rows:
                self.assertEqual(row["messages"], iters * (2 if "--bidirectional" in more else 1))
                self.assertEqual([row[fault] for fault in FAULTS], [0] * len(FAULTS))
                (rail,) = row["rails"]
                self.assertEqual(rail["driver"], self.net[:3])
                self.assertGreaterEqual(rail["bytes"], iters * row["pages"] * row["size"])

    def test_small_sizes(self) -> None:
        for op in OPS:
            self.verify("lat", op, SMALL_SIZES, 10)
            self.verify("rate", op, SMALL_SIZES, 300)

    def test_large_sizes(self) -> None:
        for op in OPS:
            self.verify("lat", op, LARGE_SIZES, 1)
            self.verify("bw", op, (0, *LARGE_SIZES), 2)

    def test_bursts(self) -> None:
        self.verify("rate", "send", (0, 8, 8192, 8193), 1001, "--burst", 32)

    def test_pages(self) -> None:
        for op in ("send", "put", "get"):
            self.verify("pages", op, (0, 1, 100, 4096), 10, "--pages", 301, "--depth", 4)
            self.verify("pages", op, (4 * MIB,), 1, "--pages", 16)

    def test_library_memory(self) -> None:
        for op in OPS:
            self.verify("bw", op, (0, 8, 65537, MIB + 3), 10, "--mem", "lib", "--depth", 4)
        for op, (ours, theirs) in itertools.product(OPS[2:], (("heap", "lib"), ("lib", "heap"))):
            self.verify("pages", op, (1, 4096), 10, "--mem", ours, "--peer-mem", theirs)
        for op in OPS[2:]:
            self.verify("bw", op, (64 * MIB,), 1, "--mem", "lib")

    def test_both_directions(self) -> None:
        for op in OPS:
            self.verify("lat", op, (8, 65537), 10, "--bidirectional")
            self.verify("bw", op, (0, 8, 8192, 65537), 500, "--bidirectional")

    def test_checksums(self) -> None:
        self.node_options.append("--checksums")
        self.peer = self.daemon(*self.node_options).address
        for op in OPS:
            self.verify("bw", op, (*SMALL_SIZES, MIB + 3), 10, "--depth", 4)


class VerifiedWithoutAttach(Verified):
    net = "shm(;attach=off)"


class VerifiedOverTcp(Verified):
    net = "tcp0(lo)"


class Reports(ProgramTest):
    def assert_consistent(self, row: Any) -> None:
        self.assertAlmostEqual(row["messages_per_s"] * row["seconds"] / row["messages"], 1)
        self.assertAlmostEqual(row["bytes_per_s"] / row["messages_per_s"], row["size"])
        self.assertTrue(0 < row["longest_stall_ms"] <= row["seconds"] * 1001, row)
        self.assertNotIn("lost", row)

    def test_latency_is_half_a_round_only_for_send(self) -> None:
        for op, share in (("send", 0.5), ("call", 1)):
            row = self.json_of("railyard-perf", "lat", "--op", op, "--iters", 50)
            self.assert_consistent(row)
            times = row["latency_ns"]
            self.assertTrue(0 < times["p50"] <= times["p99"] <= times["p999"] <= times["max"])
            self.assertAlmostEqual(times["mean"] * 50 / 1e9 / row["seconds"], share)

    def test_a_timed_run(self) -> None:
        for words in (["rate"], ["bw"], ["rate", "--op", "get", "--bidirectional"]):
            row = self.json_of("railyard-perf", *words, "--seconds", "0.1")
            self.assert_consistent(row)
            self.assertGreaterEqual(row["seconds"], 0.1)
            self.assertNotIn("latency_ns", row)

    def test_each_rail_of_its_own_peer(self) -> None:
        words: list[Word] = ["lat", "--each-rail", "--net", "shm,tcp0(lo)", "--iters", 5]
        text = self.succeeds("railyard-perf", *words)
        self.assertRegex(text, r"rails\n.*@shm -> .*@shm\n.*127.0.0.1@tcp -> 127.0.0.1@tcp\n$")
        self.fails(1, "@shm, .* is above.*@tcp, ", "railyard-perf", *words, "--max-p99", "1ns")

    def test_named_pairs_of_rails(self) -> None:
        nets = "shm,tcp0(lo),tcp1(127.0.0.2)"
        words: list[Word] = ["lat", "--each-rail", "--net", nets, "--iters", 5, "--pairs"]
        text = self.succeeds("railyard-perf", *words, "127.0.0.1@tcp0=127.0.0.1@tcp")
        self.assertRegex(text, r"rails\n.*127.0.0.1@tcp -> 127.0.0.1@tcp\n$")
        pairs = "127.0.0.9@tcp=127.0.0.1@tcp,127.0.0.2@tcp1=127.0.0.2@tcp1"
        self.fails(1, "127.0.0.9@tcp", "railyard-perf", *words, pairs)
        self.fails(2, "LOCAL_NID=PEER_NID", "railyard-perf", *words, "127.0.0.1@tcp")
        self.fails(2, "--pairs: .*eth0", "railyard-perf", *words, "eth0=eth0")
        self.fails(2, "--each-rail", "railyard-perf", "lat", "--pairs", pairs)

    def test_the_table(self) -> None:
        words: list[Word] = ["--iters", 5, "--name", self.scratch.name.replace("_", "-")]
        text = self.succeeds("railyard-perf", "lat", "--size", "8,4K", "--verify", *words)
        self.assertRegex(text, r"p99 us.*\n +8 B .*verified\n +4 KiB .*verified\n$")
        self.assertRegex(self.succeeds("railyard-perf", "pages", *words), r"64 x 4 KiB +5 .*B/s")

    def test_pages_time_the_submitting_call(self) -> None:
        row = self.json_of("railyard-perf", "pages", "--op", "put", "--iters", 20)
        times = row["submit_ns"]
        self.assertTrue(0 < times["p50"] <= times["max"] < row["seconds"] * 1e9, row)
        self.assertNotIn("submit_ns", self.json_of("railyard-perf", "bw", "--iters", 1))

    def test_thresholds(self) -> None:
        lat: list[Word] = ["lat", "--iters", 5, "--size", "8,16", "--json"]
        self.succeeds("railyard-perf", *lat, "--max-p99", "1h", "--min-bandwidth", "1")
        rows = self.fails(1, "above --max-p99", "railyard-perf", *lat, "--max-p99", "1ns")
        self.assertEqual(len(rows.splitlines()), 2)
        self.fails(1, "below --min-bandwidth", "railyard-perf", *lat, "--min-bandwidth", "1T/s")

    def test_wrong_usage(self) -> None:
        for line, complaint in {
            "": "TEST is missing",
            "late": "did you mean 'lat'",
            "lat --op pot": "did you mean 'put'",
            "lat --size 8,big": "--size: 'big'",
            "bw --size 2G": "at most 1 GiB",
            "bw --iters 0": "--iters",
            "bw --seconds 0": "--seconds",
            "bw --iters 1 --seconds 1": "exclude each other",
            "bw --mem cuda": "--mem: .*cuda:N",
            "bw --peer-mem cuda:first": "--peer-mem: 'first'",
            "bw --pages 2": "--pages",
            "bw --max-p99 1ms": "--max-p99",
            "lat --burst 2": "--burst",
            "pages --op call": "no list of pages",
            "lat 127.0.0.1@tpc": "tpc",
        }.items():
            self.assertEqual(self.fails(2, complaint, "railyard-perf", *line.split()), "")
        self.fails(1, "absent0", "railyard-perf", "lat", "--net", "tcp0(absent0)")


def has_ended(pid: int) -> bool:
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        return "(zombie)" in Path(f"/proc/{pid}/status").read_text()
    return True


class Deaths(ProgramTest):
    def begin(self, daemon: Daemon, *words: Word) -> "subprocess.Popen[str]":
        def received() -> int:
            return int(self.status(daemon)["workers"][0]["rx_messages"])

        before = received()
        client = self.start("railyard-perf", *words, daemon.address, "--seconds", 600)
        self.wait_until(lambda: received() > before + 10, "the test runs")
        return client

    def test_an_interrupt_ends_the_row_early(self) -> None:
        daemon = self.daemon()
        for test, sizes, status in (("lat", "8", 0), ("bw", "64K", 0), ("rate", "8,16", 1)):
            client = self.begin(
                daemon, test, "--size", sizes, "--bidirectional", "--verify", "--json"
            )
            client.send_signal(signal.SIGINT)
            output, errors = self.finish(client, status)
            self.assertGreater(json.loads(output)["messages"], 0)
            self.assertEqual("interrupted" in errors, status == 1)

    def test_a_killed_peer_is_an_error(self) -> None:
        for net, test in itertools.product(("shm", "tcp0(lo)"), ("lat", "rate", "bw")):
            daemon = self.daemon("--net", net)
            client = self.begin(daemon, test)
            daemon.process.kill()
            self.finish(daemon.process, -signal.SIGKILL)
            self.assertRegex(self.finish(client, 1)[1], "peer|lost")

    def test_a_frozen_peer_is_an_error(self) -> None:
        daemon = self.daemon()
        client = self.begin(daemon, "lat", "--peer-timeout", "2s")
        daemon.process.send_signal(signal.SIGSTOP)
        self.addCleanup(daemon.process.send_signal, signal.SIGCONT)
        self.assertRegex(self.finish(client, 1)[1], "peer|lost")

    def test_the_daemon_outlives_a_killed_client(self) -> None:
        daemon = self.daemon()
        for test in ("lat", "rate", "bw"):
            self.begin(daemon, test, "--bidirectional").kill()
            self.wait_until(lambda: self.status(daemon)["workers"][0]["sessions"] == 0, "it ends")
        self.succeeds("railyard-perf", "bw", daemon.address, "--iters", 3, "--verify")

    def test_the_second_process_dies_with_the_first(self) -> None:
        parent = self.start("railyard-perf", "lat", "--seconds", 600)
        children = Path(f"/proc/{parent.pid}/task/{parent.pid}/children")
        if not children.exists():
            self.skipTest("this kernel does not list a process's children")
        self.wait_until(children.read_text, "there is a second process")
        child = int(children.read_text())
        parent.kill()
        self.wait_until(lambda: has_ended(child), "the second process ends")
