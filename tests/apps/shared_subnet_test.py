"""Two rails in one subnet on each host, with no source routing and no privileges.

The interfaces' own counters show where the bytes go.
"""

import contextlib
import json
from collections.abc import Callable, Sequence
from typing import Any, Literal

from doctor import UNPRIVILEGED
from harness import MIB, ProgramTest, Word
from namespaces import Host, SharedSubnet, UnavailableError
from traffic import Load, Traffic

BOTH: list[Word] = ["--net", "tcp0(eth0,eth1)", "--peer-timeout", "1h"]
SECOND: list[Word] = ["--net", "tcp0(eth1)"]
DEFAULT: list[Word] = []
GETS = Load("bw", "get", MIB, 4)
PUTS = Load("bw", "put", MIB, 4)


class SubnetTest(ProgramTest):
    def begin(self, ipv6: bool = False) -> None:
        try:
            self.rig = SharedSubnet(self.enterContext(contextlib.ExitStack()), ipv6)
        except UnavailableError as reason:
            self.skipTest(str(reason))
        self.near, self.far = self.rig.hosts
        listen = f"[{self.rig.address(self.far, 0)}]:0"
        self.server = self.daemon("--listen", listen, *BOTH, wrapper=self.on(self.far))

    @staticmethod
    def on(host: Host) -> list[Word]:
        return [*host.wrapper, *UNPRIVILEGED, "nice"]

    def traffic(self, load: Load, options: Sequence[Word] = BOTH) -> Traffic:
        return Traffic(self, load, self.server.address, *options, wrapper=self.on(self.near))

    @staticmethod
    def wait_for_bytes(client: Traffic, host: Host, link: int, way: Literal["rx", "tx"]) -> None:
        goal = host.bytes_by(f"eth{link}", way) + client.load.window
        client.wait_beside(
            lambda: host.bytes_by(f"eth{link}", way) > goal,
            f"{way} on eth{link} of host {host.number}",
        )

    def wait_for_all(self, client: Traffic) -> None:
        sender, receiver = (self.far, self.near) if client.load.op == "get" else self.rig.hosts
        for link in (0, 1):
            self.wait_for_bytes(client, sender, link, "tx")
            self.wait_for_bytes(client, receiver, link, "rx")

    def lose_each_link(self, lose: Callable[[Host, int], None]) -> None:
        client = self.traffic(PUTS)
        for host in self.rig.hosts:
            for link in (0, 1):
                self.wait_for_all(client)
                lose(host, link)
                client.wait_for_bytes()
                self.rig.restore(host, link)
        client.finish()

    def doctor(self, status: int, *more: Word) -> Any:
        words = ["doctor", *more, "--connect-timeout", "1m", "--gpu-memory", "off", "--json"]
        process = self.start("railyard", *words, wrapper=self.on(self.near))
        return json.loads(self.finish(process, status)[0])

    @staticmethod
    def advice(report: Any) -> str:
        return " ".join(one["fix"] for one in report["findings"] if one["check"] == "shared-subnet")


class Defaults(SubnetTest):
    def test_every_interface_carries_traffic_each_way(self) -> None:
        for ipv6 in (False, True):
            self.begin(ipv6)
            for load in (PUTS, GETS):
                client = self.traffic(load)
                self.wait_for_all(client)
                client.finish()

    def test_a_session_opens_while_the_favoured_interface_is_unplugged(self) -> None:
        self.begin()
        self.rig.unplug(self.near, 0)
        for options in (BOTH, DEFAULT):
            client = self.traffic(PUTS, options)
            client.wait_for_bytes()
            client.finish()

    def test_the_doctor_names_the_sysctls_until_they_are_set(self) -> None:
        self.begin()
        self.assertRegex(self.advice(self.doctor(0, *BOTH)), "arp_ignore=1 .*arp_announce=2")
        self.near.sysctl("net.ipv4.conf.all.arp_ignore", 1)
        self.near.sysctl("net.ipv4.conf.all.arp_announce", 2)
        self.assertEqual(self.advice(self.doctor(0, *BOTH)).strip(), "")


class Losses(SubnetTest):
    def test_any_link_may_be_cut(self) -> None:
        self.begin()
        self.lose_each_link(self.rig.cut)

    def test_any_link_may_be_unplugged_under_a_loose_filter(self) -> None:
        self.begin()
        for host in self.rig.hosts:
            host.sysctl("net.ipv4.conf.all.rp_filter", 2)
        self.lose_each_link(self.rig.unplug)

    def test_any_link_may_be_cut_on_ipv6(self) -> None:
        self.begin(ipv6=True)
        self.lose_each_link(self.rig.cut)

    def test_a_lane_opens_while_the_peers_favoured_interface_is_cut(self) -> None:
        self.begin()
        client = self.traffic(PUTS)
        self.wait_for_all(client)
        self.rig.cut(self.far, 0)
        newest = max(lane["id"] for lane in client.status()["lanes"])
        client.tool("fault", "fail", "all", "--for", "100ms")
        client.wait_until(
            lambda status: min((lane["id"] for lane in status["lanes"]), default=0) > newest,
            "all its lanes are new",
        )
        client.wait_for_bytes()
        client.finish()


class StrictFilter(SubnetTest):
    def setUp(self) -> None:
        super().setUp()
        self.begin()
        for host in self.rig.hosts:
            host.sysctl("net.ipv4.conf.all.rp_filter", 1)

    def test_only_the_pair_that_carries_its_own_traffic_passes(self) -> None:
        report = self.doctor(1, self.server.address, *BOTH)
        pairs = report["peer"]["pairs"]
        working = [(pair["local_nid"], pair["peer_nid"]) for pair in pairs if pair["state"] == "ok"]
        self.assertEqual(working, [("10.5.0.10@tcp", "10.5.0.20@tcp")])
        for pair in pairs:
            if pair["state"] != "ok":
                self.assertIn("eth1/rp_filter=2", json.dumps(pair["error"]))
        self.assertIn("eth1/rp_filter=2", self.advice(report))

    def test_sessions_work_even_if_the_only_rail_is_the_filtered_one(self) -> None:
        for options in (BOTH, SECOND):
            client = self.traffic(PUTS, options)
            client.wait_for_bytes()
            client.finish()

    def test_source_routing_lets_every_interface_carry_traffic(self) -> None:
        for host in self.rig.hosts:
            second = self.rig.address(host, 1)
            host.ip("route add 10.5.0.0/24 dev eth1 table 101", f"rule add from {second} table 101")
        client = self.traffic(GETS)
        self.wait_for_all(client)
        client.finish()
