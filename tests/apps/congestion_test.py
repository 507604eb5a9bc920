"""Paths that are slow or lossy, but not cut. Where a test sleeps, the time is the fault itself."""

import contextlib
import json
import os
import time
from typing import Any

from fabric import LOADS, ModelTest
from harness import MIB, ProgramTest
from namespaces import Switch, UnavailableError, nets
from rails_test import PUTS, RigTest, each
from traffic import Load, Traffic

GETS = Load("bw", "get", MIB + 3, 4)


def lanes_of(status: Any) -> set[int]:
    return {lane["id"] for lane in status["lanes"]}


def healths_of(status: Any) -> set[int]:
    return {path["health"] for peer in status["peers"] for path in peer["paths"]}


class Loss(RigTest):
    def settled_traffic(self, links: tuple[int, ...], *loads: Load) -> list[Traffic]:
        clients = self.traffic(*loads, net=nets(*links))
        for link in links:
            each(clients, Traffic.wait_for_bytes, self.nids[link])
        return clients

    def test_retransmission_is_not_a_cut(self) -> None:
        self.serve("--peer-timeout", "1m")
        clients = self.settled_traffic((0,), PUTS, GETS) + self.settled_traffic((0, 1), PUTS, GETS)
        before = lanes_of(self.far_tool("status"))
        self.rig.cut(0, "full-size")  # as a full queue does, which still has room for short ones
        time.sleep(2.5)
        self.assertEqual([healths_of(client.status()) for client in clients], [{1000}] * 4)
        self.rig.restore(0)
        each(clients, Traffic.wait_for_bytes, self.nids[0])
        after = self.far_tool("status")
        self.assertEqual((lanes_of(after), healths_of(after)), (before, {1000}))
        each(clients, Traffic.finish)

    def test_one_flow_that_gets_nothing_through_is_replaced(self) -> None:
        self.serve("--peer-timeout", "3s")
        (client,) = self.settled_traffic((0,), PUTS)
        (flow,) = self.near.run(f"ss -Htn state established dst {self.far.address(0)}").splitlines()
        port = flow.split()[2].rpartition(":")[2]
        self.far.nft(f"add rule netdev rig eth0 tcp sport {port} drop")
        before = lanes_of(client.status())

        def is_replaced(status: Any) -> bool:
            self.assertEqual(healths_of(status), {1000})
            return bool(lanes_of(status) - before)

        client.wait_until(is_replaced, "the lane is replaced")
        client.wait_for_bytes()
        client.finish()


class PausesOnRc(ModelTest):
    """Flow control holds up one of two devices, and loses nothing."""

    model = "mlx5"
    driver = "ib"
    net = "o2ib0(;qp=rc)"
    devices = 2

    def test_they_cost_no_lane_and_no_health(self) -> None:
        daemon = self.daemon("--net", self.net, wrapper=self.on(1))
        for load in (LOADS[0], *LOADS[2:]):
            client = Traffic(self, load, daemon.address, "--net", self.net, wrapper=self.on(0))
            client.wait_until(lambda status: len(status["lanes"]) == self.devices, "all lanes open")
            client.wait_for_bytes()
            before = lanes_of(client.status())
            for turn, milliseconds in enumerate((10, 50, 500, 500)):
                device = f"{self.model}_{turn % 2}"
                self.control(turn % 2, "--pause", device, "--for", milliseconds)
                time.sleep(milliseconds / 1000)
                client.wait_for_bytes()
                status = client.status()
                self.assertEqual((lanes_of(status), healths_of(status)), (before, {1000}))
            client.finish()


class PausesOnXrc(PausesOnRc):
    net = "o2ib0(;qp=xrc)"


class PausesOnEfa(PausesOnRc):
    model = driver = net = "efa"


class Bottleneck(ProgramTest):
    def test_a_crowd_of_sessions_sends_its_bytes_once(self) -> None:
        sessions, size = 128, MIB // 2
        try:
            switch = Switch(self.enterContext(contextlib.ExitStack()), 2)
        except UnavailableError as reason:
            self.skipTest(str(reason))
        near, far = switch.hosts
        port = f"dev port{far.number}"
        switch.head.run(f"tc qdisc add {port} root tbf rate 100mbit burst 64k limit 128k")
        daemon = self.daemon("--listen", f"{far.address(0)}:0", wrapper=far.wrapper)
        program = self.start(os.environ["FAN_IN"], daemon.address, sessions, size, wrapper=near.wrapper)
        self.assertEqual(self.finish(program)[1], "")
        (queue,) = json.loads(switch.head.run(f"tc -s -j qdisc show {port}"))
        self.assertGreater(queue["drops"], sessions)
        self.assertLess(queue["bytes"], 1.3 * sessions * size)
