"""railyard ping, discover and status."""

import json
import socket

from harness import ProgramTest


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
            lambda: self.status(daemon)["workers"][0]["messages_sent"] > 2, "it answers"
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
