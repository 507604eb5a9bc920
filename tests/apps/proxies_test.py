"""Peers behind proxies, load balancers and address translation, on the far host of two.

`peer-timeout` is an hour, so a peer that is lost was taken to have exited. Where a test sleeps,
the time is the span in which something must not happen.
"""

import contextlib
import signal
import subprocess
import sys
import time
from pathlib import Path

from harness import Daemon, ProgramTest, Word
from namespaces import Rig, UnavailableError
from traffic import Load, Traffic

PROXY = Path(__file__).resolve().parent.parent / "rigs/proxy.py"
FRONT = "10.0.0.2:8000"
PUTS = Load("bw", "put", 4096, 4)
PATIENT: list[Word] = ["--peer-timeout", "1h"]
# With no lane left, a peer has half a keepalive in which to show itself.
UNHURRIED: list[Word] = [*PATIENT, "--keepalive", "2m"]


class ProxyTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        try:
            self.rig = Rig(self.enterContext(contextlib.ExitStack()))
        except UnavailableError as reason:
            self.skipTest(str(reason))
        self.near, self.far = self.rig.hosts

    def serve(self, listen: str, *more: Word) -> Daemon:
        return self.daemon("--listen", listen, *more, wrapper=self.far.wrapper)

    def proxy(self, *backends: str, policy: str = "turns") -> "subprocess.Popen[str]":
        wrapper = [*self.far.wrapper, sys.executable]
        process = self.start(str(PROXY), policy, FRONT, *backends, wrapper=wrapper)
        self.assertEqual(self.next_line(process), "ready\n")
        return process

    def traffic(self, *more: Word) -> Traffic:
        client = Traffic(self, PUTS, FRONT, *more, wrapper=[*self.near.wrapper, "nice"])
        client.wait_for_bytes()
        return client

    def peers_of(self, daemon: Daemon) -> int:
        words = ["status", "--name", daemon.name]
        return len(self.json_of("railyard", *words, wrapper=self.far.wrapper)["peers"])

    def assert_exit_is_found(self, daemon: Daemon, client: Traffic) -> None:
        daemon.process.kill()
        daemon.process.wait()
        self.assertIn(f"lost {FRONT}", self.finish(client.process, 1)[1])

    def ping(self, times: int) -> None:
        for _ in range(times):
            self.succeeds("railyard", "ping", FRONT, "-c", 1, wrapper=self.near.wrapper)


class Proxies(ProxyTest):
    def test_a_session_on_other_rails_outlives_the_proxy_but_not_the_peer(self) -> None:
        options = [*PATIENT, "--keepalive", "200ms", "--net", "tcp1(eth1)"]
        daemon = self.serve("127.0.0.1:0", *options)
        proxy = self.proxy(daemon.address)
        client = self.traffic(*options)
        proxy.kill()
        time.sleep(1.5)
        client.wait_for_bytes()
        self.assert_exit_is_found(daemon, client)

    def test_lanes_go_to_the_peers_own_address_once_the_proxy_has_gone(self) -> None:
        proxy = self.proxy(self.serve("10.0.0.2:0", *UNHURRIED).address)
        client = self.traffic(*UNHURRIED)
        proxy.kill()
        proxy.wait()
        client.wait_for_bytes()
        client.finish()

    def test_a_peer_that_is_killed_behind_a_proxy_is_lost(self) -> None:
        daemon = self.serve("127.0.0.1:0", *PATIENT)
        self.proxy(daemon.address)
        first, second = self.traffic(*PATIENT), self.traffic(*PATIENT)
        self.assertEqual(self.peers_of(daemon), 2)
        first.process.kill()
        self.wait_until(lambda: self.peers_of(daemon) == 1, "the daemon forgets its client")
        self.assert_exit_is_found(daemon, second)

    def test_a_peer_that_is_killed_behind_a_forwarded_port_is_lost(self) -> None:
        daemon = self.serve("10.1.0.2:0", *PATIENT)
        self.far.nft(
            "add table ip nat",
            "add chain ip nat in { type nat hook prerouting priority dstnat; }",
            f"add rule ip nat in tcp dport 8000 dnat to {daemon.address}",
        )
        self.assert_exit_is_found(daemon, self.traffic(*PATIENT))


class LoadBalancers(ProxyTest):
    """Replicas that listen on loopback can be reached through the balancer alone."""

    def replicas(self) -> list[Daemon]:
        return [self.serve(f"127.0.0.1:{port}", *UNHURRIED) for port in (7501, 7502, 7503)]

    @staticmethod
    def replace_lane(client: Traffic, proxy: "subprocess.Popen[str]", way: signal.Signals) -> None:
        newest = max(lane["id"] for lane in client.status()["lanes"])
        proxy.send_signal(way)
        client.wait_until(
            lambda status: any(lane["id"] > newest for lane in status["lanes"]), "it has a new lane"
        )

    def test_every_connect_works_however_replicas_are_chosen(self) -> None:
        addresses = [replica.address for replica in self.replicas()]
        for policy in ("turns", "random", "least"):
            with self.subTest(policy):
                proxy = self.proxy(*addresses, policy=policy)
                self.ping(3)
                proxy.kill()
                proxy.wait()

    def test_connects_work_while_a_replica_restarts(self) -> None:
        replicas = self.replicas()
        self.proxy(*(replica.address for replica in replicas))
        self.stop(replicas[0].process)
        self.ping(2)
        self.serve(replicas[0].address)
        self.ping(2)

    def test_a_session_stays_with_its_replica_when_all_connections_are_dropped(self) -> None:
        proxy = self.proxy(*(replica.address for replica in self.replicas()), policy="random")
        client = self.traffic(*UNHURRIED)
        for way in (signal.SIGHUP, signal.SIGUSR1):
            self.replace_lane(client, proxy, way)
            client.wait_for_bytes()
        client.finish()
