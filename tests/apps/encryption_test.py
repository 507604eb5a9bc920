"""Which lanes are encrypted, and what a relay between two hosts can see and do."""

import contextlib
import sys
from pathlib import Path

from harness import Daemon, ProgramTest, Word
from namespaces import Host, Rig, UnavailableError
from tamperer import FAULTS
from traffic import Load, Traffic, total

TAMPERER = Path(__file__).resolve().parent.parent / "rigs/tamperer.py"
RELAY = "10.0.0.2:8000"
DEFAULT: list[Word] = []
OFF: list[Word] = ["--encrypt", "off"]
SECRET = b"the weights of a model "


class EncryptionTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        try:
            self.near, self.far = Rig(self.enterContext(contextlib.ExitStack()), links=1).hosts
        except UnavailableError as reason:
            self.skipTest(str(reason))
        self.env["RAILYARD_PEER_TIMEOUT"] = "1h"
        self.recording = self.scratch / "recording"

    def serve(self, listen: str, *more: Word) -> Daemon:
        return self.daemon("--listen", listen, *more, wrapper=self.far.wrapper)

    def relay(self, host: Host, front: str, backend: str, *plan: str) -> None:
        words: list[Word] = [front, backend, self.recording, *plan]
        process = self.start(str(TAMPERER), *words, wrapper=[*host.wrapper, sys.executable, "-B"])
        self.assertEqual(self.next_line(process), "ready\n")

    def is_encrypted(self, host: Host, address: str, *more: Word) -> bool:
        words: list[Word] = ["lat", address, "--size", 8, "--iters", 5, "--verify", *more]
        (rail,) = self.json_of("railyard-perf", *words, wrapper=host.wrapper)["rails"]
        return bool(rail["encrypted"])


class Agreement(EncryptionTest):
    def test_it_is_off_only_if_both_sides_say_so(self) -> None:
        for theirs in (DEFAULT, OFF):
            daemon = self.serve("10.0.0.2:0", *theirs)
            for ours in (DEFAULT, OFF):
                encrypted = self.is_encrypted(self.near, daemon.address, *ours)
                self.assertEqual(encrypted, not (ours and theirs), (ours, theirs))

    def test_on_one_host_only_loopback_and_shared_memory_are_in_the_clear(self) -> None:
        self.serve("0.0.0.0:7988", "--net", "shm,tcp0(lo),tcp1(eth0)")
        for address in ("127.0.0.1", "10.0.0.2"):
            for net, expected in {"shm": False, "tcp0(lo)": False, "tcp1(eth0)": True}.items():
                self.assertEqual(self.is_encrypted(self.far, address, "--net", net), expected, net)

    def test_a_tunnel_with_loopback_at_both_ends_is_encrypted(self) -> None:
        self.relay(self.far, RELAY, self.serve("127.0.0.1:7988").address)
        self.relay(self.near, "127.0.0.1:7988", RELAY)
        self.assertTrue(self.is_encrypted(self.near, "127.0.0.1:7988"))

    def test_the_programs_say_so(self) -> None:
        daemon = self.serve("10.0.0.2:0")
        words: list[Word] = ["lat", daemon.address, "--size", 8, "--iters", 5]
        table = self.succeeds("railyard-perf", *words, wrapper=self.near.wrapper)
        self.assertIn("10.0.0.1@tcp, encrypted", table)
        client = Traffic(self, Load("bw", "put", 8, 1), daemon.address, wrapper=self.near.wrapper)
        client.wait_for_bytes()
        self.assertEqual({lane["encrypted"] for lane in client.status()["lanes"]}, {True})
        text = self.succeeds("railyard", "status", "--name", daemon.name, wrapper=self.far.wrapper)
        self.assertRegex(text, r"(?s)ENCRYPTED\n.*@tcp +\w+ +(true|yes)\n.*REJECTED")
        client.finish()

    def test_a_relay_can_read_a_copy_only_if_encryption_is_off(self) -> None:
        (self.scratch / "model").write_bytes(SECRET * 2000)
        for port, setting in ((8000, DEFAULT), (8001, OFF)):
            inbox = self.scratch / f"inbox{port}"
            inbox.mkdir()
            daemon = self.serve("127.0.0.1:0", "--export", f"inbox={inbox},rw", *setting)
            self.relay(self.far, f"10.0.0.2:{port}", daemon.address)
            words: list[Word] = ["cp", "model", f"ry://10.0.0.2:{port}/inbox/", *setting]
            self.succeeds("railyard", *words, wrapper=self.near.wrapper)
            self.assertEqual((inbox / "model").read_bytes(), SECRET * 2000)
            self.assertEqual(SECRET in self.recording.read_bytes(), setting == OFF)


class Tampering(EncryptionTest):
    def assert_survives(self, load: Load, *plan: str) -> None:
        daemon = self.serve("127.0.0.1:0")
        self.relay(self.far, RELAY, daemon.address, *plan)
        client = Traffic(self, load, RELAY, wrapper=self.near.wrapper)

        def is_counted() -> bool:
            words = ["status", "--name", daemon.name]
            far = self.json_of("railyard", *words, wrapper=self.far.wrapper)
            return all(
                total(status, "rejected_records") >= sum(fault.startswith(way) for fault in plan)
                for way, status in (("outward", far), ("inward", client.status()))
            )

        client.wait_beside(is_counted, "every fault is counted")
        client.wait_for_bytes()
        client.finish()

    def test_puts_lose_nothing(self) -> None:
        plan = [f"outward:{fault}" for fault in FAULTS]
        self.assert_survives(Load("bw", "put", 300_000, 2), *plan)

    def test_gets_lose_nothing(self) -> None:
        self.assert_survives(Load("bw", "get", 300_000, 2), "inward:alter", "inward:truncate")

    def test_a_shortened_record_that_nothing_follows_stalls_no_session(self) -> None:
        self.assert_survives(Load("lat", "send", 8000, 1), "outward:truncate", "inward:truncate")
