"""Several rails between two network namespaces: tests/rigs/namespaces.py draws them.

The daemon is on the far host, and its clients are on the near one. Where a test sleeps, the time
is the fault itself, or the span in which something must not happen.
"""

import contextlib
import json
import os
import random
import signal
import subprocess
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from harness import MIB, ProgramTest, Word
from namespaces import Loss, Rig, UnavailableError, nets
from traffic import FAULTS, USABLE, Load, Traffic, bytes_on, path_from, rail_of, total

OPS = ("send", "call", "put", "get")
SMALL = [*(Load("rate", op, 200, 32) for op in OPS), Load("pages", "put", 200, 8, pages=7)]
LARGE = [
    *(Load("bw", op, MIB + 3, 2) for op in OPS),
    *(Load("pages", op, 4096, 2, pages=255) for op in ("send", "put", "get")),
]
PUTS = Load("bw", "put", MIB + 3, 4)
MESSAGES = Load("rate", "send", 200, 32)
MANAGEMENT = 2  # a link that is no rail


def each(clients: list[Traffic], action: Callable[..., Any], *arguments: object) -> list[Any]:
    """At once, because every question waits its turn among workers that spin."""
    with ThreadPoolExecutor(len(clients)) as pool:
        results = [pool.submit(action, client, *arguments) for client in clients]
    return [result.result() for result in results]


class RigTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        try:
            self.rig = Rig(self.enterContext(contextlib.ExitStack()), links=3)
        except UnavailableError as reason:
            self.skipTest(str(reason))
        self.near, self.far = self.rig.hosts
        self.nids = [self.near.nid(0), self.near.nid(1)]

    def serve(self, *more: Word, net: str = nets(0, 1), discovery: int = MANAGEMENT) -> None:
        """`more` goes to the clients too."""
        self.options = more
        listen = f"{self.far.address(discovery)}:0"
        words = ["--listen", listen, "--net", net, "--export", "files=.,rw", *more]
        self.server = self.daemon(*words, wrapper=self.far.wrapper)

    def traffic(
        self, *loads: Load, net: str = nets(0, 1), more: Sequence[Word] = ()
    ) -> list[Traffic]:
        words = ["--net", net, *self.options, *more]
        # Politely, or the test itself would hardly run among so many that spin.
        wrapper = [*self.near.wrapper, "nice"]
        peer = self.server.address
        clients = [Traffic(self, load, peer, *words, wrapper=wrapper) for load in loads]
        each(clients, Traffic.wait_for_bytes)
        return clients

    def far_tool(self, *words: Word) -> Any:
        return self.json_of(
            "railyard", *words, "--name", self.server.name, wrapper=self.far.wrapper
        )

    def perf(self, *words: Word, status: int = 0) -> tuple[list[Any], str]:
        words = (*words, self.server.address, "--json")
        process = self.start("railyard-perf", *words, wrapper=self.near.wrapper)
        output, errors = self.finish(process, status)
        return [json.loads(line) for line in output.splitlines()], errors

    def assert_idle(self, client: Traffic, nid: str, seconds: float = 0) -> None:
        """While traffic flows, and for at least this long."""
        before, end = client.carried(nid), time.monotonic() + seconds
        client.wait_for_bytes()
        while time.monotonic() < end:
            client.wait_for_bytes()
        self.assertLess(client.carried(nid) - before, client.load.size, client.status())


class CutTest(RigTest):
    def cut_in_turn(self, loss: Loss, loads: list[Load]) -> None:
        self.serve()
        clients = self.traffic(*loads)
        for link in (0, 1, 0):
            self.rig.restore(1 - link)
            each(clients, Traffic.wait_for_path, self.nids[1 - link], USABLE)
            self.rig.cut(link, loss)
            each(clients, Traffic.wait_for_bytes, self.nids[1 - link])
            self.assertGreater(self.rig.dropped(link), 0)
        self.assertGreater(total(self.far_tool("status"), "failovers"), 0)
        each(clients, Traffic.finish)


class OneWayLoss(CutTest):
    def test_loss_only_towards_the_peer(self) -> None:
        self.cut_in_turn("outward", [*SMALL[:2], *LARGE[:5]])

    def test_loss_only_from_the_peer(self) -> None:
        self.cut_in_turn("inward", [*SMALL[:2], *LARGE[:4], LARGE[6]])


class Cuts(CutTest):
    def test_small_operations_outlive_silent_loss(self) -> None:
        self.cut_in_turn("all", SMALL)

    def test_large_operations_outlive_silent_loss(self) -> None:
        self.cut_in_turn("all", LARGE)

    def test_loss_only_of_full_size_packets(self) -> None:
        self.cut_in_turn("full-size", [Load("rate", "send", 4096, 32), *LARGE[:4], *LARGE[5:]])

    def test_a_rail_that_drops_full_size_packets_stays_out_of_use(self) -> None:
        self.serve("--peer-timeout", "2s")  # for which each of two lanes in turn is waited
        for load in (PUTS, Load("bw", "get", MIB + 3, 4)):
            (client,) = self.traffic(load)
            client.wait_for_bytes(self.nids[0])
            self.rig.cut(0, "full-size")
            client.wait_for_path(self.nids[0], ["failed"])
            self.assert_idle(client, self.nids[0], seconds=2.5)
            self.rig.restore(0)
            client.wait_for_bytes(self.nids[0])
            client.finish()

    def test_both_directions_at_once(self) -> None:
        self.serve()
        clients = self.traffic(MESSAGES, PUTS, more=["--bidirectional"])
        for link in (0, 1):
            self.rig.restore(1 - link)
            self.rig.cut(link)
            each(clients, Traffic.wait_for_bytes, self.nids[1 - link])
        each(clients, Traffic.finish)

    def test_a_link_that_goes_down(self) -> None:
        def far_view() -> Any:
            return rail_of(self.far_tool("status")["peers"][0], self.nids[0])["state"]

        self.serve()
        (client,) = self.traffic(PUTS)
        self.near.ip("link set eth0 down")
        client.wait_until(lambda status: rail_of(status, self.nids[0])["state"] == "down", "down")
        self.wait_until(lambda: far_view() == "down", "the peer knows")
        client.wait_for_bytes(self.nids[1])
        self.assertRegex(client.path(self.nids[0])["reason"], "down")
        self.near.ip("link set eth0 up")
        client.wait_for_bytes(self.nids[0])
        self.wait_until(lambda: far_view() != "down", "the peer knows")
        client.finish()

    def test_a_copy(self) -> None:
        contents = random.randbytes(32 * MIB)
        (self.scratch / "first").write_bytes(contents)
        self.serve()
        url = f"ry://{self.server.address}/files"
        name = f"{self.server.name}-copy"

        def both_rails_carry_it() -> bool:
            words = ["status", "--name", name, "--json"]
            asker = self.start("railyard", *words, wrapper=self.near.wrapper)
            status = asker.communicate()[0]  # none until the copy has started
            return bool(status) and all(
                bytes_on(json.loads(status), nid) > MIB // 2 for nid in self.nids
            )

        def copy_across_a_cut(source: str, destination: str) -> None:
            self.rig.restore(0)
            for link in (0, 1):
                self.rig.limit(link, 20)  # so that the copy lasts until the cut
            words = ["cp", source, destination, "--net", nets(0, 1), "--name", name, "--json"]
            copy = self.start("railyard", *words, wrapper=self.near.wrapper)
            self.wait_until(both_rails_carry_it, "both rails carry it")
            self.rig.cut(0)
            self.assertIsNone(copy.poll())
            self.rig.limit(1, 10_000)
            rails = json.loads(self.finish(copy)[0])["rails"]
            self.assertEqual([rail["nid"] for rail in rails if rail["bytes"] > MIB // 2], self.nids)

        copy_across_a_cut("first", f"{url}/second")
        copy_across_a_cut(f"{url}/second", "third")
        self.assertTrue((self.scratch / "third").read_bytes() == contents)


class Outages(RigTest):
    def cut_all(self) -> None:
        for link in (0, 1):
            self.rig.cut(link)

    def test_a_short_one_loses_nothing(self) -> None:
        self.serve("--peer-timeout", "1m", discovery=0)
        clients = self.traffic(*SMALL[:2], *LARGE[:4], LARGE[5])
        # The warm-up, whose stalls are not timed, ends with the first progress after 200 ms.
        time.sleep(0.2)
        for _ in range(2):
            each(clients, Traffic.wait_for_bytes)
        self.cut_all()
        time.sleep(1.5)
        self.rig.restore(1)
        each(clients, Traffic.wait_for_bytes, self.nids[1])
        for row in each(clients, Traffic.finish):
            self.assertGreater(row["longest_stall_ms"], 500)

    def test_a_long_one_is_an_error(self) -> None:
        self.serve("--peer-timeout", "2s", discovery=0)
        clients = self.traffic(MESSAGES, PUTS)
        self.cut_all()
        for client in clients:
            output, errors = self.finish(client.process, 1)
            self.assertEqual(output, "")
            self.assertRegex(errors, rf"railyard-perf: .*{self.far.address(0)}.*2 s")
        self.wait_until(lambda: total(self.far_tool("status"), "sessions") == 0, "both give up")
        self.rig.restore(0)
        self.perf("bw", "--iters", 3, "--verify", "--net", nets(0))

    def test_the_network_of_discovery_may_go(self) -> None:
        self.serve("--peer-timeout", "2s")
        (client,) = self.traffic(PUTS)
        self.rig.cut(MANAGEMENT)
        time.sleep(3)
        for link in (0, 1):  # new lanes must still open
            self.rig.restore(1 - link)
            self.rig.cut(link)
            client.wait_for_bytes(self.nids[1 - link])
        client.finish()

    def test_the_rail_of_discovery_may_go(self) -> None:
        self.serve("--peer-timeout", "2s", discovery=0)
        (client,) = self.traffic(MESSAGES)
        self.rig.cut(0)
        time.sleep(3)
        client.wait_for_bytes(self.nids[1])
        client.finish()

    def test_a_starved_peer_is_not_dead(self) -> None:
        self.serve("--peer-timeout", "1s")
        clients = self.traffic(MESSAGES, PUTS)
        nodes = [self.server.process, *(client.process for client in clients)]
        cpu = min(os.sched_getaffinity(0))
        for node in nodes:
            for thread in os.listdir(f"/proc/{node.pid}/task"):
                with contextlib.suppress(ProcessLookupError):
                    os.sched_setaffinity(int(thread), [cpu])
                    os.setpriority(os.PRIO_PROCESS, int(thread), max(os.nice(0), 10))
        with contextlib.ExitStack() as hogs:
            command = [*self.near.wrapper, "taskset", "-c", str(cpu), "yes"]
            for _ in range(6):
                hog = hogs.enter_context(subprocess.Popen(command, stdout=subprocess.DEVNULL))
                hogs.callback(hog.kill)
            time.sleep(3)
        for client in clients:
            client.wait_for_bytes()
            client.finish()

    def test_time_that_both_spent_stopped_counts_against_neither(self) -> None:
        self.serve("--peer-timeout", "1s")
        (client,) = self.traffic(PUTS)
        for number, seconds in ((signal.SIGSTOP, 1.5), (signal.SIGCONT, 0)):
            for node in (self.server.process, client.process):
                node.send_signal(number)
            time.sleep(seconds)
        client.wait_for_bytes()
        client.finish()


class Choice(RigTest):
    def test_large_operations_use_both_rails(self) -> None:
        self.serve()
        for load in LARGE:
            replays = -total(self.far_tool("status"), "replayed_frames")
            (row,), _ = self.perf(*load.words, "--net", nets(0, 1), "--seconds", "0.2", "--verify")
            self.assertEqual([rail["nid"] for rail in row["rails"]], self.nids, row)
            payload = row["messages"] * row["size"] * row["pages"]
            carried = sum(rail["bytes"] for rail in row["rails"])
            # A lane whose bytes the kernel holds up for a moment has them replayed on the other.
            replays += total(self.far_tool("status"), "replayed_frames")
            replays += sum(rail["replayed_frames"] for rail in row["rails"])
            self.assertTrue(payload <= carried < 1.05 * payload + replays * MIB, (row, replays))

    def test_small_messages_stay_on_one_rail(self) -> None:
        self.serve()
        (row,), _ = self.perf("lat", "--net", "tcp0(eth0;priority=1),tcp1(eth1)", "--iters", 500)
        self.assertEqual([rail["nid"] for rail in row["rails"]], [self.nids[1]])

    def test_nodes_need_no_net_option(self) -> None:
        listen = f"{self.far.address(1)}:0"
        self.server = self.daemon("--listen", listen, wrapper=self.far.wrapper)
        for op in OPS:
            (row,), errors = self.perf("bw", "--op", op, "--iters", 4, "--verify")
            self.assertEqual([rail["nid"] for rail in row["rails"]], ["10.1.0.1@tcp"])
            self.assertEqual(errors, "")

    def test_an_unreachable_rail_is_not_waited_for(self) -> None:
        self.serve("--connect-timeout", "1h")
        for link in (0, 1):
            # With this entry the kernel never learns that nobody is there.
            nobody = f"{self.far.address(link)} lladdr 02:00:00:00:00:01 dev eth{link}"
            self.near.ip(f"neighbour replace {nobody}")
            (client,) = self.traffic(PUTS)
            self.assertNotEqual(client.path(self.nids[link])["state"], "active")
            self.assertEqual(
                [rail["nid"] for rail in client.finish()["rails"]], [self.nids[1 - link]]
            )
            self.near.ip(f"neighbour del {nobody}")

    def test_a_docker_bridge_on_both_hosts(self) -> None:
        for host in self.rig.hosts:
            host.ip(
                "link add name docker0 up type veth peer name container",
                "link set container up",
                "address add 172.17.0.1/16 dev docker0",
            )
        self.serve("--connect-timeout", "1h", net="tcp0(docker0,eth0)")
        (client,) = self.traffic(PUTS, net="tcp0(docker0,eth0)")
        paths = client.status()["peers"][0]["paths"]
        active = [
            (path["local_nid"], path["peer_nid"]) for path in paths if path["state"] == "active"
        ]
        self.assertEqual(active, [(self.nids[0], self.far.nid(0))], paths)
        self.assertTrue(all(path["reason"] for path in paths if path["state"] != "active"), paths)
        client.finish()

    def test_no_net_in_common(self) -> None:
        self.serve(net="tcp3(eth0),tcp4(eth1)")
        for test in ("lat", "lat --each-rail"):
            _, errors = self.perf(*test.split(), "--net", "tcp5(eth0),tcp6(eth1)", status=1)
            for net in ("tcp3", "tcp4", "tcp5", "tcp6"):
                self.assertIn(net, errors)

    def test_a_rail_that_is_down_is_named_as_the_cause(self) -> None:
        self.serve()
        self.far_tool("fault", "fail", "eth0")
        cause = f"the peer's rail {self.far.nid(0)} is down"
        self.assertIn(cause, self.perf("lat", "--net", nets(0), status=1)[1])
        rows, _ = self.perf("lat", "--net", nets(0, 1), "--each-rail", "--iters", 5, status=1)
        self.assertEqual([cause in row.get("error", "") for row in rows], [True, False])

    def test_each_rail(self) -> None:
        self.serve()
        pairs = [(self.near.nid(link), self.far.nid(link)) for link in (0, 1)]
        words: list[Word] = ["bw", "--each-rail", "--size", "8,1M", "--iters", 5, "--verify"]
        words += ["--net", "tcp0(eth0),tcp1(eth1;priority=1)"]

        def check(rows: list[Any], failed: list[bool]) -> None:
            self.assertEqual(
                [((row["local_nid"], row["peer_nid"]), row["size"]) for row in rows],
                [(pair, size) for pair in pairs for size in (8, MIB)],
            )
            self.assertEqual(["error" in row for row in rows], failed, rows)
            for row in (row for row in rows if "error" not in row):
                self.assertEqual([rail["nid"] for rail in row["rails"]], [row["local_nid"]])
                self.assertEqual([row[key] for key in ("messages", *FAULTS)], [5, 0, 0, 0, 0])

        check(self.perf(*words)[0], [False] * 4)
        words += ["--connect-timeout", "1s", "--peer-timeout", "1s"]
        self.rig.cut(0)
        rows, errors = self.perf(*words, status=1)
        check(rows, [True, True, False, False])
        self.assertIn(" -> ".join(pairs[0]), errors)
        self.rig.restore(0)
        self.rig.cut(0, "full-size")
        rows, _ = self.perf(*words, status=1)
        check(rows, ["error" in rows[0], True, False, False])


class Health(RigTest):
    def test_it_falls_and_recovers(self) -> None:
        self.serve()
        (client,) = self.traffic(PUTS)
        self.assertEqual(client.path(self.nids[0])["health"], 1000)
        self.rig.cut(0)
        client.wait_for_path(self.nids[0], ["failed"])
        self.assertLess(client.path(self.nids[0])["health"], 1000)
        text = self.succeeds("railyard", "status", "--name", client.name, wrapper=client.wrapper)
        self.assertRegex(text, rf"{self.nids[0]} +{self.far.nid(0)} +failed +\d+ +\d+ +\w+")
        self.assertRegex(text, rf"{self.nids[1]} +{self.far.nid(1)} +active +\d+ +\d+\n")
        self.rig.restore(0)
        client.wait_until(
            lambda status: path_from(status, self.nids[0])["health"] == 1000, "it recovers"
        )
        client.wait_for_bytes(self.nids[0])
        client.finish()

    def test_a_flapping_rail_is_damped(self) -> None:
        self.serve()
        (client,) = self.traffic(PUTS)
        nid = self.nids[0]
        held_back: list[int] = []  # its bytes, each time that it was seen to be

        def is_back(status: Any) -> bool:
            path = path_from(status, nid)
            if "flapping" in path["reason"]:
                held_back.append(rail_of(status, nid)["tx_bytes"])
            return path["state"] in USABLE

        for flaps in range(1, 21):
            self.rig.cut(0)
            client.wait_for_path(nid, ["failed"])
            self.rig.restore(0)
            client.wait_until(is_back, "it is back")
            if len(held_back) > 1:
                self.assertGreater(flaps, 1)
                break
        self.assertGreater(len(held_back), 1, "it was never held back")
        self.assertLess(held_back[-1] - held_back[0], PUTS.size)
        client.wait_for_bytes(self.nids[0])
        client.finish()


class Changes(RigTest):
    def test_rails_come_and_go(self) -> None:
        self.serve(net=nets(0))
        clients = self.traffic(MESSAGES, PUTS)
        for add, remove in ((1, 0), (0, 1)):
            rails = self.far_tool("net", "add", nets(add))["rails"]
            self.assertCountEqual([rail["nid"] for rail in rails], map(self.far.nid, (0, 1)))
            clients[1].wait_for_bytes(self.nids[add])
            (rail,) = self.far_tool("net", "del", self.far.nid(remove))["rails"]
            self.assertEqual(rail["nid"], self.far.nid(add))
            for client in clients:
                client.wait_for_bytes(self.nids[add])
                client.wait_until(lambda status: len(status["peers"][0]["rails"]) == 1, "it learns")
        each(clients, Traffic.finish)

    def test_the_side_that_connected_changes_its_rails(self) -> None:
        self.serve()
        (client,) = self.traffic(PUTS, net=nets(0))
        client.tool("net", "add", "--net", nets(1))
        client.wait_for_bytes(self.nids[1])
        client.tool("net", "del", "eth0")
        self.rig.cut(0)
        client.wait_for_bytes(self.nids[1])
        self.assertEqual([rail["nid"] for rail in client.finish()["rails"]], [self.nids[1]])

    def test_priority_and_health_move_traffic(self) -> None:
        self.serve()
        (client,) = self.traffic(PUTS)
        for link, words in ((0, ["tcp0", "--priority", "1"]), (1, ["tcp1(eth1;priority=2)"])):
            self.assertEqual(
                rail_of(client.tool("net", "set", *words), self.nids[link])["priority"], link + 1
            )
            client.wait_for_path(self.nids[link], ["standby", "unused"])
            self.assertIn("priority", client.path(self.nids[link])["reason"])
            client.wait_for_bytes(self.nids[1 - link])
            self.assert_idle(client, self.nids[link])
        client.tool("net", "set", "tcp1", "--priority", 1)
        rail = rail_of(client.tool("net", "set", "eth0", "--health", 100), self.nids[0])
        self.assertLess(rail["health"], 1000)
        client.wait_for_bytes(self.nids[1])
        client.wait_until(lambda status: rail_of(status, self.nids[0])["state"] == "up", "it heals")
        client.wait_for_bytes(self.nids[0])
        client.finish()

    def test_faults_that_stop_a_rail(self) -> None:
        self.serve()
        clients = self.traffic(MESSAGES, PUTS)
        for link, fault in ((0, "drop"), (1, "fail"), (0, "fail"), (1, "drop")):
            (rail,) = self.far_tool("fault", fault, f"tcp{link}")["rails"]
            self.assertEqual(rail["nid"], self.far.nid(link))
            each(clients, Traffic.wait_for_bytes, self.nids[1 - link])
            clients[1].wait_for_path(self.nids[link], ["failed", "unused"])
            self.assertEqual(self.far_tool("fault", "clear")["rails"], [])
            clients[1].wait_for_bytes(self.nids[link])
        each(clients, Traffic.finish)

    def test_dropped_frames_are_replayed(self) -> None:
        self.serve()
        for client in self.traffic(MESSAGES, PUTS):
            client.tool("fault", "drop", "all", "--rate", "1%")
            client.wait_until(lambda status: total(status, "replayed_frames") > 0, "it replays")
            client.tool("fault", "clear", "all")
            client.wait_for_bytes()
            client.finish()

    def test_a_delay_shows_and_ends_by_itself(self) -> None:
        self.serve()
        self.far_tool("fault", "delay", "all", "--by", "20ms")
        (row,), _ = self.perf("lat", "--op", "call", "--iters", 5, "--net", nets(0, 1), "--verify")
        self.assertGreaterEqual(row["latency_ns"]["p50"], 20e6)
        self.far_tool("fault", "clear")
        clients = self.traffic(MESSAGES, PUTS)
        self.far_tool("fault", "delay", "eth0", "--by", "50ms", "--for", "1s")
        self.wait_until(lambda: not self.far_tool("fault", "show")["rails"], "the fault ends")
        clients[1].wait_for_bytes(self.nids[0])
        each(clients, Traffic.finish)
