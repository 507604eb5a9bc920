"""Whole nodes under verified traffic, while devices are reset, removed and added."""

import contextlib
import json
from collections.abc import Callable
from typing import Any

from efa_test import EFA
from fabric import ModelTest
from harness import MIB, ProgramTest, Word
from namespaces import Rig, UnavailableError
from traffic import Load, Traffic

PUTS = Load("bw", "put", MIB + 3, 2)
GETS = Load("bw", "get", MIB + 3, 2)
PATIENT = ("--peer-timeout", "1m")


def states(status: Any, driver: str) -> list[tuple[str, bool]]:
    """Each rail's device, and whether it is down."""
    rails = (rail for rail in status["rails"] if rail["driver"] == driver)
    return sorted((rail["device"].partition(":")[0], rail["state"] == "down") for rail in rails)


class Mlx5(ModelTest):
    model = "mlx5"
    driver = "ib"
    net = "o2ib0"
    devices = 2

    def device(self, index: int) -> str:
        return f"{self.model}_{index}"

    def only(self, index: int) -> str:
        return f"o2ib0({self.device(index)})"

    def wait_for_copies(self, client: Traffic, index: int) -> None:
        """They need the regions of both hosts to be registered with the devices."""

        def copies() -> int:
            both = (self.stats(host)[self.device(index)] for host in (0, 1))
            return sum(device["reads"] + device["writes"] for device in both)

        client.status()  # The client makes its host as it starts.
        goal = copies() + 20
        client.wait_beside(lambda: copies() > goal, f"{self.device(index)} makes copies")

    def wait_for_rails(self, client: Traffic, *indices: int) -> None:
        """Copies do not show this, since the peer's device of that name may be making them."""
        expected = [(self.device(index), False) for index in indices]
        client.wait_until(
            lambda status: states(status, self.driver) == expected, f"its rails are {expected}"
        )

    def stats(self, host: int) -> Any:
        return json.loads(self.control(host, "--stats"))

    def test_a_device_is_reset_at_either_end(self) -> None:
        nets = ("--net", self.net, *PATIENT)
        server = self.daemon(*nets, wrapper=self.on(1))
        client = Traffic(self, PUTS, server.address, *nets, wrapper=self.on(0))
        for host, status in enumerate((client.status, lambda: self.status(server))):
            self.wait_for_copies(client, 0)

            def shows(down: bool, read: Callable[[], Any] = status) -> bool:
                expected = [(self.device(0), down), (self.device(1), False)]
                return states(read(), self.driver) == expected

            self.control(host, "--remove", self.device(0))
            client.wait_beside(lambda: shows(down=True), "the rail is down")
            self.wait_for_copies(client, 1)
            self.control(host, "--add", self.device(0))
            client.wait_beside(lambda: shows(down=False), "the rail is back, and only once")
        self.wait_for_copies(client, 0)
        client.finish()

    def test_a_session_outlives_a_reset_of_its_only_rail(self) -> None:
        nets = ("--net", self.only(1), *PATIENT)
        server = self.daemon(*nets, wrapper=self.on(1))
        client = Traffic(self, GETS, server.address, *nets, wrapper=self.on(0))
        for host in (1, 0):
            self.wait_for_copies(client, 1)
            self.control(host, "--remove", self.device(1))
            self.control(host, "--add", self.device(1))
        self.wait_for_copies(client, 1)
        self.wait_for_rails(client, 1)
        client.finish()

    def test_a_late_device_is_taken_up_and_a_removed_rail_is_not(self) -> None:
        self.devices = 3
        nets = ("--net", f"{self.net},tcp0(lo)", *PATIENT)
        late: list[Word] = ["--absent", self.device(2)]
        server = self.daemon(*nets, wrapper=self.on(1, *late))
        client = Traffic(self, PUTS, server.address, *nets, wrapper=self.on(0, *late))
        client.tool("net", "del", self.device(0))
        for host in (0, 1):
            self.control(host, "--add", self.device(2))
        self.wait_for_rails(client, 1, 2)
        self.wait_for_copies(client, 2)
        self.wait_for_rails(client, 1, 2)  # The removed one has stayed away meanwhile.
        client.finish()


class Efa(Mlx5):
    model = driver = "efa"
    net = EFA

    def only(self, index: int) -> str:
        return f"efa0({self.device(index)};ipif=lo)"


class Tcp(ProgramTest):
    """Discovery runs over link 0."""

    def setUp(self) -> None:
        super().setUp()
        try:
            self.rig = Rig(self.enterContext(contextlib.ExitStack()))
        except UnavailableError as error:
            self.skipTest(str(error))

    def traffic(self, nets: str) -> Traffic:
        near, far = self.rig.hosts
        words = ("--net", nets, *PATIENT)
        server = self.daemon("--listen", f"{far.address(0)}:0", *words, wrapper=far.wrapper)
        return Traffic(self, PUTS, server.address, *words, wrapper=near.wrapper)

    def plug(self, subnet: int) -> str:
        """Makes eth1, and returns the near host's address on it."""
        near, far = self.rig.hosts
        near.ip(f"link add name eth1 type veth peer name eth1 netns {far.pid}")
        for host in self.rig.hosts:
            host.ip(f"address add {host.address(subnet)}/24 dev eth1", "link set eth1 up")
        return near.address(subnet)

    def test_an_interface_is_deleted_and_made_again(self) -> None:
        client = self.traffic("tcp0(eth0),tcp1(eth1)")
        nid = self.rig.near.nid(1)
        for subnet in (1, 7):
            client.wait_for_bytes(nid)
            self.rig.near.ip("link delete eth1")
            client.wait_until(lambda status: ("eth1", True) in states(status, "tcp"), "it is down")
            client.wait_for_bytes(self.rig.near.nid(0))
            nid = f"{self.plug(subnet)}@tcp1"
        client.wait_for_bytes(nid)
        self.assertEqual(states(client.status(), "tcp"), [("eth0", False), ("eth1", False)])
        client.finish()

    def test_an_interface_appears_late(self) -> None:
        self.rig.near.ip("link delete eth1")
        client = self.traffic("tcp0")
        client.wait_for_bytes(self.rig.near.nid(0))
        client.wait_for_bytes(f"{self.plug(1)}@tcp")
        client.finish()
