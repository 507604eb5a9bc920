"""railyard ping, discover, status, net and fault."""

import json
import socket
from typing import Any

from harness import ProgramTest, Word


class Ping(ProgramTest):
    def test_it_counts_and_names_the_rail(self) -> None:
        peer = self.daemon().address
        result = self.json_of("railyard", "ping", peer, "-c", 5)
        self.assertEqual((result["sent"], result["received"], result["driver"]), (5, 5, "shm"))
        times = result["round_trip_ns"]
        self.assertTrue(0 < times["min"] <= times["mean"] <= times["max"], times)
        text = self.succeeds("railyard", "--net", "tcp0(lo)", "ping", peer, "--count", 2)
        self.assertRegex(text, r"^(reply \d .* over tcp: .*s\n){2}2 sent, 2 received")

    def test_every_form_of_address(self) -> None:
        port = self.daemon().address.split(":")[1]
        for host in ("localhost", "127.0.0.1@tcp", "127.0.0.1@tcp0"):
            self.assertEqual(self.json_of("railyard", "ping", f"{host}:{port}")["received"], 3)

    def test_a_bad_nid(self) -> None:
        for command in ("ping", "discover"):
            self.fails(2, "tpc", "railyard", command, "127.0.0.1@tpc")
            self.fails(2, "99999", "railyard", command, "127.0.0.1:99999")

    def test_nobody_listens(self) -> None:
        with socket.socket() as reserved:
            reserved.bind(("127.0.0.1", 0))
            peer = f"127.0.0.1:{reserved.getsockname()[1]}"
            output = self.fails(1, peer, "railyard", "ping", peer, "--peer-timeout=1s", "--json")
            self.assertEqual(json.loads(output), {"sent": 1, "received": 0})
            self.fails(1, peer, "railyard", "discover", peer, "--peer-timeout=1s")

    def test_a_wrong_key(self) -> None:
        peer = self.daemon().address
        self.env["XDG_CONFIG_HOME"] = str(self.scratch / "other")
        self.fails(1, "key", "railyard", "ping", peer)
        self.fails(1, "key", "railyard", "discover", peer)
        self.fails(1, "key|auth", "railyard", "ping", peer, "--no-auth")
        self.succeeds("railyard", "ping", peer, "--key-file", "config/railyard/key")
        self.env["RAILYARD_KEY_FILE"] = "config/railyard/key"
        self.succeeds("railyard", "ping", peer)


class Inspection(ProgramTest):
    def test_discover_agrees_with_status(self) -> None:
        daemon = self.daemon("--net", "shm,tcp0(lo)")
        peer, status = self.json_of("railyard", "discover", daemon.address), self.status(daemon)
        self.assertRegex(peer["incarnation"], "^[0-9a-f]{16}$")
        self.assertEqual(peer["incarnation"], status["incarnation"])
        rails = {rail["driver"]: rail["nid"] for rail in peer["rails"]}
        self.assertEqual(set(rails), {"shm", "tcp"})
        self.assertEqual(rails, {rail["driver"]: rail["nid"] for rail in status["rails"]})
        text = self.succeeds("railyard", "discover", daemon.address)
        self.assertRegex(text, rf"(?s){peer['incarnation']}.*{rails['tcp']} +tcp +up")

    def test_status_shows_traffic_and_peers(self) -> None:
        daemon = self.daemon("--net", "tcp0(lo)")
        self.start("railyard-perf", "lat", daemon.address, "--seconds", 600)
        self.wait_until(
            lambda: self.status(daemon)["workers"][0]["tx_messages"] > 2, "it answers"
        )
        status = self.status(daemon)
        (rail,) = status["rails"]
        self.assertEqual((rail["driver"], rail["state"], rail["health"]), ("tcp", "up", 1000))
        self.assertTrue(rail["tx_bytes"] > 0 and rail["rx_bytes"] > 0, rail)
        self.assertEqual([peer["sessions"] for peer in status["peers"]], [1])
        text = self.succeeds("railyard", "status", "--name", daemon.name)
        self.assertRegex(text, rf"(?s)RAIL .*{rail['nid']} +tcp +lo +up.*WORKER .*PEER ")
        self.assertNotIn("null", text)

    def test_status_of_no_node(self) -> None:
        name = self.scratch.name.replace("_", "-")
        self.assertEqual(self.fails(1, name, "railyard", "status", "--name", name, "--json"), "")


class RailChanges(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.node = self.daemon("--net", "shm")

    def rails(self, *words: Word) -> dict[str, Any]:
        rails = self.json_of("railyard", *words, "--name", self.node.name)["rails"]
        return {rail["driver"]: rail for rail in rails}

    def text(self, *words: Word) -> str:
        return self.succeeds("railyard", *words, "--name", self.node.name)

    def test_net(self) -> None:
        self.assertEqual(self.rails("net", "add", "tcp1(lo;priority=3)")["tcp"]["priority"], 3)
        self.assertEqual(self.rails("net", "set", "lo", "--priority", 4)["tcp"]["priority"], 4)
        rails = self.rails("net", "set", "--net", "tcp1(lo;priority=0),shm(;priority=7)")
        self.assertEqual((rails["tcp"]["priority"], rails["shm"]["priority"]), (0, 7))
        self.assertRegex(self.text("net", "show"), r"127.0.0.1@tcp1 +tcp +lo +up +1000 +0 ")
        ping = self.json_of("railyard", "ping", self.node.address, "--net", "tcp1(lo)")
        self.assertEqual(ping["peer_nid"], "127.0.0.1@tcp1")
        self.assertEqual(list(self.rails("net", "del", "--net", "127.0.0.1@tcp1")), ["shm"])

    def test_a_config_file_gives_the_name_and_not_the_rails(self) -> None:
        (self.scratch / "node.yaml").write_text(f"name: {self.node.name}\nnet: shm\n")
        self.fails(2, "name the rails", "railyard", "net", "del", "--config", "node.yaml")
        self.assertIn("@shm", self.succeeds("railyard", "net", "show", "--config", "node.yaml"))

    def test_fault(self) -> None:
        self.text("net", "add", "tcp0(lo)")
        self.assertEqual(self.text("fault", "show"), "no rail has a fault\n")
        for rate in ("0.1", "10%"):
            self.assertIn("10%", self.rails("fault", "drop", "lo", "--rate", rate)["tcp"]["fault"])
        self.assertRegex(self.text("fault", "delay", "tcp0", "--by", "5ms"), r"@tcp .*5 ms")
        self.assertRegex(self.text("status"), r"@tcp .*5 ms")
        self.assertEqual(self.rails("fault", "fail", "tcp0(lo)")["tcp"]["state"], "down")
        self.assertEqual(self.rails("fault", "clear"), {})
        self.text("fault", "fail", "lo", "--for", "10ms")
        self.wait_until(lambda: not self.rails("fault", "show"), "the fault ends")

    def test_the_node_refuses(self) -> None:
        for line, complaint in {
            "net add tcp1(absent0)": "absent0",
            "net add shm": "shm",
            "net del tcp7": "tcp7.*@shm",
            "net set eth9 --health 5": "eth9.*@shm",
            "fault drop eth9": "eth9.*@shm",
        }.items():
            tool = self.start("railyard", *line.split(), "--name", self.node.name)
            output, errors = tool.communicate()
            self.assertEqual((output, tool.returncode in (1, 2)), ("", True), line)
            self.assertRegex(errors, complaint)
        self.assertEqual(list(self.rails("net", "show")), ["shm"])
        self.fails(1, "no node", "railyard", "net", "del", "shm", "--name", f"{self.node.name}x")

    def test_wrong_usage(self) -> None:
        for line, complaint in {
            "net": "ACTION is missing",
            "net ad tcp1": "did you mean 'add'",
            "net add": "name the rails",
            "net add tcp1 --net tcp2": "name the rails once",
            "net add tpc1(lo)": "tpc1",
            "net add tcp1 --priority 1": "--priority goes only with net set",
            "net show shm": "RAILS goes only",
            "net set shm": "nothing to set",
            "net set shm --health 1001": "--health",
            "net set shm --priority 65536": "--priority",
            "net set tcp1(lo;port=1)": "a priority and nothing else",
            "net set tcp1(lo;priority=1,eth1)": "give each device",
            "net set tcp1(lo;priority=1) --health 5": "settings of its own",
            "fault brake shm": "not one of drop, delay",
            "fault drop": "RAILS is missing",
            "fault delay shm": "--by 5ms",
            "fault delay shm --by 5": "--by: .*unit",
            "fault drop shm --by 5ms": "--by goes only",
            "fault fail shm --rate 1": "--rate goes only",
            "fault fail shm --for 0": "--for must be more",
            "fault clear --for 1s": "--for goes only",
            "fault show shm": "RAILS goes only",
            **{f"fault drop shm --rate={rate}": "--rate" for rate in ("0", "10", "%", "nan", "1x")},
        }.items():
            words = [*line.split(), "--name", self.node.name]
            self.assertEqual(self.fails(2, complaint, "railyard", *words), "")
        for command in ("net", "fault"):
            self.assertIn(f"Examples:\n  railyard {command} ", self.text(command, "--help"))
