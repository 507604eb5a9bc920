"""Two Soft-RoCE rails and a switch port that goes down, in the guest of tools/vmrun."""

import json
import subprocess
from pathlib import Path

from harness import MIB, ProgramTest
from traffic import FAULTS, Load, Traffic

RDMA = ["10.0.0.1@o2ib", "10.1.0.1@o2ib1"]
TCP = "127.0.0.1@tcp"
INTERFACES = {RDMA[0]: "r0a", RDMA[1]: "r1a", TCP: "lo"}
SIZE = MIB + 3
PATIENT = ("--peer-timeout", "1m")  # emulation can starve a node for seconds


def nets(end: str) -> str:
    return f"o2ib0(rxe0{end}),o2ib1(rxe1{end}),tcp0(lo)"


def set_port(port: str, state: str) -> None:
    subprocess.run(["ip", "link", "set", port, state], check=True)


def bytes_through(nid: str) -> int:
    counters = Path("/sys/class/net", INTERFACES[nid], "statistics")
    return sum(int((counters / name).read_text()) for name in ("tx_bytes", "rx_bytes"))


class TwoRails(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.peer = self.daemon("--net", nets("b"), *PATIENT).address

    def traffic(self, load: Load, *ports: str) -> Traffic:
        """It runs on both rails, and then loses these ports."""
        client = Traffic(self, load, self.peer, "--net", nets("a"), *PATIENT)
        self.wait_for_bytes(client, *RDMA)
        for port in ports:
            set_port(port, "down")
            self.addCleanup(set_port, port, "up")
        return client

    def wait_for_bytes(self, client: Traffic, *nids: str) -> None:
        """By the kernel's count, since under emulation `railyard status` takes seconds to start."""
        goals = {nid: bytes_through(nid) + client.load.window for nid in nids}
        client.wait_beside(
            lambda: all(bytes_through(nid) > goal for nid, goal in goals.items()),
            f"{nids} carry traffic",
        )

    def test_every_operation_outlives_a_port(self) -> None:
        # The client's own cable, the daemon's, and a whole switch, of which neither is told.
        for load, port, survivor in (
            (Load("bw", "send", SIZE, 2), "s0a", 1),
            (Load("bw", "call", SIZE, 2), "s1b", 0),
            (Load("bw", "put", SIZE, 2), "sw0", 1),
            (Load("bw", "get", SIZE, 2), "sw1", 0),
            (Load("pages", "put", 4096, 2, pages=255), "s0b", 1),
            (Load("pages", "get", 4096, 2, pages=255), "s1a", 0),
        ):
            client = self.traffic(load, port)
            self.wait_for_bytes(client, RDMA[survivor])
            self.assertLessEqual(set(RDMA), {rail["nid"] for rail in client.finish()["rails"]})
            set_port(port, "up")

    def test_traffic_falls_back_to_tcp_and_returns(self) -> None:
        client = self.traffic(Load("bw", "put", SIZE, 2), "s0a", "s1b")
        self.wait_for_bytes(client, TCP)
        set_port("s0a", "up")
        self.wait_for_bytes(client, RDMA[0])
        client.wait_for_path(TCP, ["standby", "unused"])
        self.assertIn(TCP, [rail["nid"] for rail in client.finish()["rails"]])

    def test_each_rail(self) -> None:
        words = ["bw", self.peer, "--op", "put", "--net", nets("a"), "--iters", "2"]
        output = self.succeeds("railyard-perf", *words, "--each-rail", "--verify", "--json")
        rows = [json.loads(line) for line in output.splitlines()]
        self.assertEqual([row["local_nid"] for row in rows], [*RDMA, TCP])
        for row in rows:
            self.assertEqual([rail["nid"] for rail in row["rails"]], [row["local_nid"]])
            self.assertEqual([row[fault] for fault in FAULTS], [0] * len(FAULTS))
