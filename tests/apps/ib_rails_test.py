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


def nets(end: str) -> str:
    return f"o2ib0(rxe0{end}),o2ib1(rxe1{end}),tcp0(lo)"


def set_port(port: str, state: str) -> None:
    subprocess.run(["ip", "link", "set", port, state], check=True)


def bytes_through(nid: str) -> int:
    counters = Path("/sys/class/net", INTERFACES[nid], "statistics")
    return sum(int((counters / name).read_text()) for name in ("tx_bytes", "rx_bytes"))


def repair(port: str) -> None:
    """Brings it up, and makes the device at the other end of its cable anew.

    Soft-RoCE fails any queue pair that sends just as its cable is pulled. If that is the kernel's
    own, by which rdma_cm connects, the device never makes another connection.
    """
    set_port(port, "up")
    if not port.startswith("sw"):
        end = port[1:]
        script = f"link delete rxe{end}\nlink add rxe{end} type rxe netdev r{end}\n"
        subprocess.run(["rdma", "-b", "-"], input=script, text=True, check=True)


class TwoRails(ProgramTest):
    def traffic(self, load: Load, *ports: str) -> Traffic:
        """It runs on both rails, and then loses these ports."""
        for port in ports:
            self.addCleanup(repair, port)  # once the nodes have let go of their devices
        patient = ["--peer-timeout", "1m"]  # emulation can starve a node for seconds
        peer = self.daemon("--net", nets("b"), *patient).address
        client = Traffic(self, load, peer, "--net", nets("a"), *patient)
        self.wait_for_bytes(client, *RDMA)
        for port in ports:
            set_port(port, "down")
        return client

    def wait_for_bytes(self, client: Traffic, *nids: str) -> None:
        """By the kernel's count, since under emulation `railyard status` takes seconds to start."""
        goals = {nid: bytes_through(nid) + client.load.window for nid in nids}
        client.wait_beside(
            lambda: all(bytes_through(nid) > goal for nid, goal in goals.items()),
            f"{nids} carry traffic",
        )

    def outlives(self, load: Load, port: str, survivor: int) -> None:
        client = self.traffic(load, port)
        self.wait_for_bytes(client, RDMA[survivor])
        self.assertLessEqual(set(RDMA), {rail["nid"] for rail in client.finish()["rails"]})

    def test_a_send_outlives_its_own_cable(self) -> None:
        self.outlives(Load("bw", "send", SIZE, 2), "s0a", survivor=1)

    def test_a_call_outlives_the_cable_of_its_peer(self) -> None:
        self.outlives(Load("bw", "call", SIZE, 2), "s1b", survivor=0)

    def test_a_put_outlives_a_switch_of_which_nobody_is_told(self) -> None:
        self.outlives(Load("bw", "put", SIZE, 2), "sw0", survivor=1)

    def test_a_get_outlives_a_switch_of_which_nobody_is_told(self) -> None:
        self.outlives(Load("bw", "get", SIZE, 2), "sw1", survivor=0)

    def test_pages_put_outlive_the_cable_of_their_peer(self) -> None:
        self.outlives(Load("pages", "put", 4096, 2, pages=255), "s0b", survivor=1)

    def test_pages_fetched_outlive_their_own_cable(self) -> None:
        self.outlives(Load("pages", "get", 4096, 2, pages=255), "s1a", survivor=0)

    def test_traffic_falls_back_to_tcp_and_returns(self) -> None:
        client = self.traffic(Load("bw", "put", SIZE, 2), "sw0", "s1a")
        self.wait_for_bytes(client, TCP)
        set_port("sw0", "up")
        self.wait_for_bytes(client, RDMA[0])
        client.wait_for_path(TCP, ["standby", "unused"])
        self.assertIn(TCP, [rail["nid"] for rail in client.finish()["rails"]])

    def test_each_rail(self) -> None:
        peer = self.daemon("--net", nets("b")).address
        words = ["bw", peer, "--op", "put", "--net", nets("a"), "--iters", "2"]
        output = self.succeeds("railyard-perf", *words, "--each-rail", "--verify", "--json")
        rows = [json.loads(line) for line in output.splitlines()]
        self.assertEqual([row["local_nid"] for row in rows], [*RDMA, TCP])
        for row in rows:
            self.assertEqual([rail["nid"] for rail in row["rails"]], [row["local_nid"]])
            self.assertEqual([row[fault] for fault in FAULTS], [0] * len(FAULTS))
