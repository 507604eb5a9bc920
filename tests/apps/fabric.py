"""What the tests of the programs on hosts that tools/vnic models have in common."""

import json
import subprocess
from pathlib import Path
from typing import Any

from harness import MIB, Daemon, ProgramTest, Word
from traffic import FAULTS, Load, Traffic

VNIC = Path(__file__).resolve().parents[2] / "tools/vnic"
OPS = ("send", "call", "put", "get")
SIZES = (0, 1, 8, 9, 104, 105, 4096, 8192, 8193, 16384, 65537, MIB + 3, 16 * MIB)
TCP = "127.0.0.1@tcp"
LOADS = (
    Load("rate", "send", 8, 32),
    Load("bw", "call", MIB + 3, 2),
    Load("bw", "put", MIB + 3, 2),
    Load("bw", "get", MIB + 3, 2),
)


class ModelTest(ProgramTest):
    """The client is host 0, and its peer host 1."""

    model = ""
    driver = ""
    net = ""
    devices = 1

    def hardware(self) -> list[Word]:
        return []

    def vnic(self, host: int) -> list[Word]:
        return [VNIC, "--fabric", self.scratch / "fabric", "--host", host]

    def on(self, host: int, *more: Word) -> list[Word]:
        """Goes before a command that is to run on this host."""
        device = f"{self.model}:{self.devices}"
        return [*self.vnic(host), "--device", device, *self.hardware(), *more, "--"]

    def control(self, host: int, *words: Word) -> str:
        command = [str(word) for word in (*self.vnic(host), *words)]
        return subprocess.run(command, capture_output=True, text=True, check=True).stdout

    def total(self, host: int, counter: str) -> int:
        return sum(device[counter] for device in json.loads(self.control(host, "--stats")).values())

    def nids_of(self, daemon: Daemon) -> list[str]:
        rails = self.status(daemon)["rails"]
        return [rail["nid"] for rail in rails if rail["driver"] == self.driver]

    def fails_on(self, wrapper: list[Word], pattern: str, *words: Word) -> None:
        errors = self.finish(self.start("railyard", *words, wrapper=wrapper), 1)[1]
        self.assertRegex(errors, pattern)

    def verify(self, peer: str, *words: Word, net: str = "") -> list[Any]:
        words += (peer, "--net", net or self.net, "--verify", "--json")
        output = self.succeeds("railyard-perf", *words, wrapper=self.on(0))
        rows = [json.loads(line) for line in output.splitlines()]
        self.assertTrue(rows)
        for row in rows:
            self.assertEqual([row[fault] for fault in FAULTS], [0] * len(FAULTS), row)
            self.assertEqual({rail["driver"] for rail in row["rails"]}, {self.driver})
        return rows

    def verify_every_size(self, peer: str, op: str) -> None:
        sizes = ",".join(map(str, SIZES))
        rows = self.verify(peer, "bw", "--op", op, "--size", sizes, "--iters", 2)
        self.assertEqual([(row["size"], row["messages"]) for row in rows], [(n, 2) for n in SIZES])

        def striped(row: Any) -> bool:
            return len(row["rails"]) == self.devices

        # On a busy machine one rail can lag for the whole of so short a run, and be given nothing.
        again = ("bw", "--op", op, "--size", SIZES[-1], "--iters", 4)
        self.wait_until(
            lambda: striped(rows[-1]) or striped(self.verify(peer, *again)[0]),
            "every device takes part",
        )

    def verify_the_other_forms(self, peer: str) -> None:
        both_ways = ("--size", "8,64K", "--iters", 20, "--bidirectional", "--mem", "lib")
        for op in OPS:
            self.verify(peer, "lat", "--op", op, *both_ways)
        for op in OPS[2:]:
            pages = ("--size", "0,1,4096", "--pages", 301, "--iters", 2)
            self.verify(peer, "pages", "--op", op, *pages)
        self.verify(peer, "rate", "--size", "8,8192", "--burst", 32, "--iters", 3000)

    def cut_one_and_then_all(
        self, loads: tuple[Load, ...], cut: str = "--cut", restore: str = "--restore"
    ) -> None:
        """With TCP left. The loads take turns at losing their own devices, and the peer's."""
        nets = ("--net", f"{self.net},tcp0(lo)", "--peer-timeout", "1m")
        peer = self.daemon(*nets, wrapper=self.on(1)).address
        for turn, load in enumerate(loads):
            with self.subTest(str(load)):
                client = Traffic(self, load, peer, *nets, wrapper=self.on(0))
                rails = client.status()["rails"]
                nids = [rail["nid"] for rail in rails if rail["driver"] == self.driver]
                client.wait_for_bytes(*nids)
                busiest_first = sorted(nids, key=client.carried, reverse=True)
                devices = [f"{self.model}_{nids.index(nid)}" for nid in busiest_first]
                self.control(turn % 2, cut, devices[0])
                client.wait_for_bytes(*busiest_first[1:])
                for device in devices[1:]:
                    self.control(turn % 2, cut, device)
                client.wait_for_bytes(TCP)
                for device in devices:
                    self.control(turn % 2, restore, device)
                client.wait_for_bytes(*nids)
                client.finish()
