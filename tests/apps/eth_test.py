"""The programs over DPDK ports. tests/rigs/on-ethernet makes the network, and runs this."""

import json
import os
import subprocess
import time
from typing import Any

from fabric import OPS, SIZES, TCP
from harness import LONG_RUN_S, MIB, Daemon, ProgramTest, Word
from traffic import FAULTS, USABLE, Load, Traffic, rail_of, total

CPUS = ",".join(map(str, sorted(os.sched_getaffinity(0))))
NID = "192.0.2.1@dpdk"
PUTS = Load("bw", "put", MIB + 3, 2)


class EthTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.env["RAILYARD_PEER_TIMEOUT"] = "1m"

    def node(self, side: str, workers: int = 1, more_nets: str = "") -> list[Word]:
        """The options of the CLIENT or the SERVER."""
        device = os.environ[f"RAILYARD_TEST_{side}_VDEV"]
        eal = f"--no-huge --no-pci --no-shconf -m 512 --lcores (0-{workers - 1})@({CPUS})"
        net = os.environ[f"RAILYARD_TEST_{side}_NET"] + more_nets
        return [f"--eal={eal} --vdev {device}", "--net", net]

    def verify(self, server: Daemon, *words: Word) -> list[Any]:
        words += (server.address, *self.node("CLIENT"), "--verify", "--json")
        rows = [json.loads(line) for line in self.succeeds("railyard-perf", *words).splitlines()]
        self.assertTrue(rows)
        for row in rows:
            self.assertEqual([row[fault] for fault in FAULTS], [0] * len(FAULTS), row)
            self.assertEqual([rail["driver"] for rail in row["rails"]], ["eth"])
            self.assertTrue(row["rails"][0]["encrypted"])
        return rows


class Verified(EthTest):
    longest_run_s = LONG_RUN_S  # at 10% loss

    def test_every_operation(self) -> None:
        server = self.daemon(*self.node("SERVER"))
        sizes = ",".join(map(str, SIZES[:-1]))
        for op in OPS:
            self.verify(server, "bw", "--op", op, "--size", sizes, "--iters", 4)
            self.verify(server, "lat", "--op", op, "--size", "8,64K", "--iters", 50, "--bidirectional")
        for op in OPS[2:]:
            self.verify(server, "pages", "--op", op, "--size", "1,4096", "--pages", 301, "--iters", 2)
        self.verify(server, "rate", "--size", "8,8192", "--burst", 32, "--iters", 3000)
        rail = self.status(server)["rails"][0]
        self.assertEqual(rail["damaged_packets"], 0)
        if os.environ["PACKET_LOSS"] != "0":
            self.assertGreater(rail["replayed_frames"], 0)

    def test_each_of_three_workers_is_reached(self) -> None:
        """The port has fewer queues than that."""
        server = self.daemon(*self.node("SERVER", workers=3))
        for worker in range(3):
            words = ("--peer-worker", worker, "--size", "8,64K", "--iters", 200, "--bidirectional")
            self.verify(server, "bw", *words)
        received = [worker["rx_messages"] for worker in self.status(server)["workers"]]
        self.assertGreaterEqual(min(received), 400)


class OnABridge(EthTest):
    def shell(self, command: str) -> None:
        subprocess.run(command.split(), check=True)

    def fail_over(self, cut: str, restore: str) -> None:
        server = self.daemon(*self.node("SERVER", more_nets=",tcp0(lo)"))
        for load in (PUTS, Load("rate", "send", 1400, 32)):
            client = Traffic(self, load, server.address, *self.node("CLIENT", more_nets=",tcp0(lo)"))
            client.wait_for_path(NID, ["active"])
            client.wait_for_bytes(NID)
            self.assertEqual(client.path(TCP)["state"], "standby")
            self.shell(cut)
            try:
                client.wait_for_path(NID, ["failed"])
                client.wait_for_bytes(TCP)
            finally:
                self.shell(restore)
            client.wait_for_path(NID, USABLE)
            client.wait_for_bytes(NID)
            self.assertGreater(total(client.status(), "failovers"), 0)
            client.finish()

    def test_silent_loss_moves_traffic_to_tcp_and_back(self) -> None:
        self.fail_over("nft add rule netdev rig switch0 drop", "nft flush chain netdev rig switch0")

    def test_so_does_the_loss_of_full_size_packets(self) -> None:
        rule = "nft add rule netdev rig switch0 meta length > 1300 drop"
        self.fail_over(rule, "nft flush chain netdev rig switch0")

    def test_a_port_is_striped_with_another(self) -> None:
        def two_ports(side: str, number: int, host: int) -> list[Word]:
            second = f",dpdk1(net_af_packet9;ip=203.0.113.{host}/24)"
            eal, *net = self.node(side, more_nets=second)
            return [f"{eal} --vdev net_af_packet9,iface=second{number}", *net]

        # The rig says why the indexes are far apart.
        peer = f"peer name second1 index {4 << 14}"
        self.shell(f"ip link add second0 index {3 << 14} up arp off type veth {peer}")
        self.addCleanup(self.shell, "ip link delete second0")
        self.shell("ip link set second1 up arp off")
        server = self.daemon(*two_ports("SERVER", 1, 2))
        client = Traffic(self, PUTS, server.address, *two_ports("CLIENT", 0, 1))
        client.wait_for_bytes(NID)
        client.wait_for_bytes("203.0.113.1@dpdk1")
        client.finish()

    def test_a_port_that_fails_to_probe_is_explained(self) -> None:
        eal, *net = self.node("SERVER")
        reason = "it has probed none .and reported: .*SIOCGIFINDEX"
        self.fails(1, reason, "railyardd", str(eal).replace("iface=port1", "iface=absent"), *net)

    def test_a_rail_is_removed_and_added_under_traffic(self) -> None:
        server = self.daemon(*self.node("SERVER", more_nets=",tcp0(lo)"))
        client = Traffic(self, PUTS, server.address, *self.node("CLIENT", more_nets=",tcp0(lo)"))
        client.wait_for_bytes(NID)
        client.tool("net", "del", NID)
        client.wait_for_bytes(TCP)
        client.tool("net", "add", os.environ["RAILYARD_TEST_CLIENT_NET"])
        client.wait_for_bytes(NID)
        client.finish()


class OnMemif(EthTest):
    def test_the_rail_follows_the_link(self) -> None:
        def state() -> Any:
            return rail_of(self.status(server), "192.0.2.2@dpdk")["state"]

        server = self.daemon(*self.node("SERVER"))
        self.assertEqual(state(), "down")
        client = self.daemon(*self.node("CLIENT"))
        self.wait_until(lambda: state() != "down", "the link is up")
        self.assertIn("FOREIGN", self.succeeds("railyard", "status", "--name", server.name))
        self.stop(client.process)
        self.wait_until(lambda: state() == "down", "the link is down")

    def test_mistakes_are_explained(self) -> None:
        net = ("--net", "dpdk0(net_memif5;ip=192.0.2.1/24)")
        self.fails(1, "no port 'net_memif5'; it has probed none.*--vdev", "railyardd", *net)
        self.fails(1, "it has probed net_memif1", "railyardd", self.node("SERVER")[0], *net)
        self.fails(1, "role=server first", "railyardd", *self.node("CLIENT"))
        self.fails(2, "start railyardd on another", "railyard-perf", "lat", *self.node("CLIENT"))


class ShimTest(EthTest):
    """tests/rigs/nic_shim.cpp makes the ports behave as real NICs do."""

    def nic(self, model: str, side: str) -> list[Word]:
        """Goes before a command. The side's faults are files in a folder of its name."""
        (self.scratch / side).mkdir(exist_ok=True)
        return [
            "env",
            f"LD_PRELOAD={os.environ['NIC_SHIM']}",
            f"ASAN_OPTIONS={os.environ.get('ASAN_OPTIONS', '')}:verify_asan_link_order=0",
            f"NIC_MODEL={model}",
            f"NIC_FAULTS={self.scratch / side}",
        ]

    def with_mtu(self, side: str, mtu: int | None) -> list[Word]:
        *words, net = self.node(side)
        return [*words, str(net).replace(")", f";mtu={mtu})") if mtu else net]

    def serve(self, model: str, mtu: int | None = None) -> Daemon:
        return self.daemon(*self.with_mtu("SERVER", mtu), wrapper=self.nic(model, "SERVER"))

    def puts(self, server: Daemon, model: str, mtu: int | None = None) -> Traffic:
        words = self.with_mtu("CLIENT", mtu)
        return Traffic(self, PUTS, server.address, *words, wrapper=self.nic(model, "CLIENT"))


class CloudNics(ShimTest):
    def test_ena_is_reset_when_its_watchdog_asks_and_gets_its_mtu_again(self) -> None:
        server = self.serve("ena", 1500)
        client = self.puts(server, "ena", 1500)
        client.wait_until(lambda status: len(status["lanes"]) == 5, "there are five flows")
        for side in ("SERVER", "CLIENT"):
            client.wait_for_bytes(NID)
            (self.scratch / side / "hang").touch()
            client.wait_beside(lambda: not any(self.scratch.glob("*/hang")), "the port is reset")
        client.wait_for_bytes(NID)
        client.finish()

    def test_netvsc_gets_its_mtu(self) -> None:
        client = self.puts(self.serve("netvsc", 1500), "netvsc", 1500)
        client.wait_for_bytes(NID)
        client.finish()

    def test_an_mtu_that_would_be_ignored_is_refused(self) -> None:
        words = self.with_mtu("SERVER", 1500)
        process = self.start("railyardd", *words, wrapper=self.nic("old-netvsc", "SERVER"))
        self.assertIn("cannot raise the MTU", self.finish(process, 2)[1])


class SlowLink(ShimTest):
    def test_a_connect_waits_for_a_link_that_takes_seconds(self) -> None:
        server = self.serve("netvsc")
        (self.scratch / "CLIENT").mkdir()
        no_link = self.scratch / "CLIENT/no-link"
        no_link.touch()
        client = self.puts(server, "netvsc")
        client.wait_until(lambda status: status["peers"], "the peer is found")
        time.sleep(3)
        no_link.unlink()
        client.wait_for_bytes(NID)
        client.finish()


class SharedNic(ShimTest):
    def set_mtu(self, mtu: int) -> None:
        for port in ("port0", "port1"):
            subprocess.run(["ip", "link", "set", port, "mtu", str(mtu)], check=True)

    def test_the_kernels_mtu_is_used_and_never_lowered(self) -> None:
        self.set_mtu(1400)
        self.addCleanup(self.set_mtu, 1500)
        server = self.serve("mlx5")
        for wanted, expected in ((None, 1400), (1280, 1400), (1450, 1450)):
            client = self.puts(server, "mlx5", wanted)
            client.wait_for_bytes(NID)
            client.finish()
            links = json.loads(subprocess.check_output(["ip", "-json", "link"]))
            mtus = {link["ifname"]: link["mtu"] for link in links}
            self.assertEqual((mtus["port0"], mtus["port1"]), (expected, 1400))

    def test_a_removed_port_is_probed_again(self) -> None:
        client = self.puts(self.serve("mlx5"), "mlx5")
        client.wait_for_bytes(NID)
        removed = self.scratch / "CLIENT/removed"
        removed.touch()
        client.wait_until(lambda status: rail_of(status, NID)["state"] == "down", "it is down")
        removed.unlink()
        client.wait_for_bytes(NID)
        client.finish()
