"""The counters in `railyard status`, telemetry and Prometheus, and who may see them."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import socket
import struct
import subprocess
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from harness import PATIENCE_S, PROGRAMS, Daemon, ProgramTest, Word

MANUAL = Path(__file__).resolve().parent.parent.parent / "docs/monitoring.md"
METRICS = ("--metrics", "127.0.0.1:0")
# Each list of a status, and the field that tells its items apart.
KEYS = {"rail": "nid", "worker": "index", "peer": "id", "lane": "id"}
NOT_FIGURES = ("id", "index", "peer", "worker", "numa", "priority")

# By metric, and the value of the label that is named after its scope.
Figures = dict[tuple[str, str], float]


def parts_of(status: Any) -> Iterator[tuple[str, str, Any]]:
    yield "node", status["name"], status
    for scope, key in KEYS.items():
        for part in status[f"{scope}s"]:
            yield scope, str(part[key]), part


def settled(part: Any) -> Any:
    """Its plain fields, without those that change in an idle node."""
    return {
        name: value
        for name, value in part.items()
        if not isinstance(value, list) and not re.search("_ns$|_percent$|^state$", name)
    }


def samples_in(page: str) -> Figures:
    samples = re.findall(r'(?m)^(railyard_([a-z]+)_\w+)\{\2="([^"]*)".*\} (\S+)$', page)
    return {(name.removesuffix("_total"), key): float(value) for name, _, key, value in samples}


class Watched(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.env["RUNTIME_DIRECTORY"] = str(self.scratch)

    def tool(self, program: str, *words: str, given: str) -> str:
        if not shutil.which(program):
            self.skipTest(f"there is no {program}; tools/check fetches it")
        done = subprocess.run(
            [program, *words],
            input=given,
            env=self.env,
            capture_output=True,
            text=True,
            timeout=PATIENCE_S,
            check=False,
        )
        self.assertEqual((done.returncode, done.stderr), (0, ""), done.stdout)
        return done.stdout

    def telemetry(self, prefix: str, *commands: str) -> list[Any]:
        lines = self.tool("dpdk-telemetry.py", "-f", prefix, given="\n".join(commands))
        return [json.loads(line).popitem()[1] for line in lines.splitlines()]

    def metrics_place(self, daemon: Daemon) -> tuple[str, int]:
        host, port = self.status(daemon)["metrics"].split(":")
        return host, int(port)

    def scrape(self, place: tuple[str, int]) -> str:
        connection = http.client.HTTPConnection(*place, timeout=PATIENCE_S)
        with contextlib.closing(connection):
            connection.request("GET", "/metrics")
            response = connection.getresponse()
            self.assertEqual(response.status, 200)
            self.assertIn("text/plain; version=0.0.4", response.headers["Content-Type"])
            return response.read().decode()

    def node_with_a_lane(self) -> Daemon:
        """Its peer has been stopped in mid-test, so its counters come to rest."""
        daemon = self.daemon("--net", "shm,tcp0(lo)", "--peer-timeout", "1h", *METRICS)
        peer = self.start("railyard-perf", "lat", daemon.address, "--seconds", "1h")
        self.wait_until(
            lambda: self.status(daemon)["workers"][0]["tx_messages"] > 9, "it answers"
        )
        peer.send_signal(signal.SIGSTOP)
        self.wait_until(
            lambda: self.status(daemon)["workers"][0]["state"] == "sleeping", "it rests"
        )
        return daemon


class Counters(Watched):
    def test_status_has_the_sums_as_json_and_as_text(self) -> None:
        daemon = self.node_with_a_lane()
        status = self.status(daemon)
        (lane,), (peer,) = status["lanes"], status["peers"]
        self.assertEqual((lane["peer"], lane["driver"], lane["state"]), (peer["id"], "shm", "up"))
        text = self.succeeds("railyard", "status", "--name", daemon.name)
        counts = f"{lane['tx_messages']} +{lane['rx_messages']} +0 +0"
        for row in ("rail 0@shm", "worker 0", "peer 1", "lane 1"):
            self.assertRegex(text, rf"(?m)^{row} .*B +{counts}$")
        self.assertRegex(text, r"(?m)^rail 127.0.0.1@tcp +0 B +0 B( +0){4}$")
        self.assertIn(f"http://{status['metrics']}/metrics", text)
        self.assertRegex(text, r"(?m)^worker 0 +0 B of .*B +0 B of .*B +\d+ of \d+$")
        self.assertRegex(text, r"(?m)^WAITING ON WORKER +BACKLOG.*\n0( +0){4}$")
        self.assertRegex(text, r"(?m)^HANDLER +KIND(?s:.*)^65535 +call +0 +1$")

    def test_prometheus_has_the_figures_of_status(self) -> None:
        daemon = self.node_with_a_lane()
        page = self.scrape(self.metrics_place(daemon))
        status, samples = self.status(daemon), samples_in(page)
        expected = {
            (f"railyard_{scope}_{name}", key): value
            for scope, key, part in parts_of(status)
            for name, value in settled(part).items()
            if type(value) is int and name not in NOT_FIGURES
        }
        runs = re.findall(r'(?m)^railyard_handler_runs_total\{handler="(\d+)",kind="(\w+)".* (\d+)$', page)
        handlers = status["workers"][0]["handlers"]
        self.assertEqual(runs, [(str(one["id"]), one["kind"], str(one["runs"])) for one in handlers])
        samples = {key: value for key, value in samples.items() if "_handler_" not in key[0]}
        timed = {name: samples.pop((name, key)) for name, key in samples.keys() - expected.keys()}
        self.assertEqual(samples, expected)
        self.assertTrue(0 < timed.pop("railyard_node_uptime_seconds") < status["uptime_ns"] / 1e9)
        busy = timed.pop("railyard_worker_busy_seconds")
        self.assertTrue(0 < busy <= status["workers"][0]["busy_ns"] / 1e9 + 1e-9)
        self.assertTrue(0 < timed.pop("railyard_worker_longest_poll_seconds") <= busy)
        self.assertTrue(0 <= timed.pop("railyard_worker_busy_ratio") <= 1)
        self.assertEqual(timed, {})
        self.assertEqual(self.tool("promtool", "check", "metrics", given=page), "")

    def test_telemetry_has_the_fields_of_status(self) -> None:
        daemon = self.node_with_a_lane()
        status = self.status(daemon)
        lists = self.telemetry(daemon.name, *(f"/railyard/{scope}s" for scope in KEYS))
        self.assertEqual(lists, [["0@shm", "127.0.0.1@tcp"], [0], [1], [1]])
        parts = list(parts_of(status))
        shown = self.telemetry(
            daemon.name, *(f"/railyard/{scope},{key}" for scope, key, _ in parts)
        )
        self.assertEqual([settled(part) for part in shown], [settled(part) for _, _, part in parts])

    def test_the_manual_has_every_field_and_command(self) -> None:
        daemon = self.node_with_a_lane()
        manual = MANUAL.read_text()
        quoted = set(re.findall(r"[\w/]+", " ".join(re.findall("`([^`\n]+)`", manual))))
        self.assertEqual(
            set(re.findall(r'"(\w+)":', json.dumps(self.status(daemon)))) - quoted, set()
        )
        (commands,) = self.telemetry(daemon.name, "/")
        self.assertEqual({name for name in commands if "railyard" in name} - quoted, set())


class Telemetry(Watched):
    def test_with_eal_arguments_and_nothing_is_left_at_exit(self) -> None:
        eal = ["--no-huge", "--no-pci", "--no-shconf", "-m", "256", "--file-prefix", "own"]
        daemon = self.daemon(*eal, "--")
        self.assertEqual(self.telemetry("own", "/railyard/nodes"), [[daemon.name]])
        self.stop(daemon.process)
        self.assertEqual(list((self.scratch / "dpdk/own").iterdir()), [])

    def test_it_is_private_and_outlives_a_killed_run(self) -> None:
        first = self.daemon()
        self.assertEqual((self.scratch / "dpdk" / first.name).stat().st_mode & 0o777, 0o700)
        first.process.kill()
        first.process.wait()
        again = self.start("railyardd", "--name", first.name, "--listen", "127.0.0.1:0")
        address = self.ready_address(again)
        self.assertEqual(self.telemetry(first.name, "/railyard/node")[0]["address"], address)

    def test_a_node_starts_where_it_can_have_none(self) -> None:
        (self.scratch / "file").touch()
        (self.scratch / ("long" * 25)).mkdir()
        for place in ("file", "long" * 25):
            self.env["RUNTIME_DIRECTORY"] = str(self.scratch / place)
            daemon = self.daemon("--log-level", "info")
            daemon.process.terminate()
            self.assertRegex(self.finish(daemon.process)[1], "no DPDK telemetry.*RUNTIME_DIRECTORY")


class Endpoint(Watched):
    def exchange(self, place: tuple[str, int], *pieces: bytes) -> bytes:
        with socket.create_connection(place, PATIENCE_S) as client:
            client.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            for piece in pieces:
                client.sendall(piece)
            return client.makefile("rb").read()

    def test_it_is_off_unless_asked_for_and_needs_a_port(self) -> None:
        daemon = self.daemon()
        self.assertEqual(self.status(daemon)["metrics"], "")
        config = self.json_of("railyard", "config", "export", "--name", daemon.name)
        self.assertEqual(config.get("metrics", "off"), "off")
        for place in ("127.0.0.1", "9988", ":9988", "127.0.0.1:99999"):
            check = ["config", "check", "--metrics", place]
            self.fails(2, "metrics.*like 127.0.0.1:9988", "railyard", *check)

    def test_the_exported_settings_have_the_port_in_use(self) -> None:
        daemon = self.daemon(*METRICS)
        config = self.json_of("railyard", "config", "export", "--name", daemon.name)
        self.assertEqual(config["metrics"], self.status(daemon)["metrics"])

    def test_every_request_gets_its_status(self) -> None:
        place = self.metrics_place(self.daemon(*METRICS))
        for request, status in {
            b"GET /metrics?x=1 HTTP/1.0\n\n": 200,
            b"GET / HTTP/1.1\r\n\r\n": 404,
            b"POST /metrics HTTP/1.1\r\nContent-Length: 2\r\n\r\nhi": 405,
            b"GET /metrics\r\n\r\n": 400,
            b"\n\n": 400,
            b"GET /metrics HTTP/1.1\r\nX: " + b"x" * 20000: 400,
        }.items():
            self.assertRegex(self.exchange(place, request), rb"^HTTP/1.1 %d " % status)
        head = self.exchange(place, *(bytes([byte]) for byte in b"HEAD /metrics HTTP/1.1\r\n\r\n"))
        self.assertRegex(head, rb"(?s)^HTTP/1.1 200 .*Content-Length: [1-9].*close\r\n\r\n\Z")

    def test_silent_clients_hold_up_nothing(self) -> None:
        daemon = self.daemon(*METRICS)
        place = self.metrics_place(daemon)
        silent = [self.enterContext(socket.create_connection(place, PATIENCE_S)) for _ in range(40)]
        self.assertIn("railyard_rail_health", self.scrape(place))
        self.assertEqual(silent[0].recv(1), b"")
        self.succeeds("railyard", "ping", daemon.address)


class NamesFromPeers(Watched):
    def test_they_stay_plain_text_everywhere(self) -> None:
        name = b'a"} 1\n\x1b[2J\\\xff\xe2\x80\xae{z}'
        plain = r'a"} 1\x0a\x1b[2J\\xff\xe2\x80\xae{z}'
        daemon = self.daemon("--no-auth", "--log-level", "debug", *METRICS)
        self.start(str(PROGRAMS.parent / "tests/apps/odd_peer"), daemon.address, os.fsdecode(name))
        self.wait_until(lambda: self.status(daemon)["peers"], "the peer is known")
        self.assertEqual(self.status(daemon)["peers"][0]["name"], plain)
        for command in (["status"], ["top", "--interval", "10ms"]):
            text = self.succeeds("railyard", *command, "--name", daemon.name)
            self.assertIn(plain, text)
            self.assertNotRegex(text, "[^ -~\n]")
        page = self.scrape(self.metrics_place(daemon))
        self.assertIn(f"name={json.dumps(plain)}}}", page)
        self.assertEqual(self.tool("promtool", "check", "metrics", given=page), "")
        self.assertEqual(self.telemetry(daemon.name, "/railyard/peer,1")[0]["name"], plain)
        daemon.process.terminate()
        self.assertRegex(self.finish(daemon.process)[1], r"\A(railyard: [ -~]*\n)*\Z")


class ControlSocket(ProgramTest):
    OWNER, STRANGER = 65534, 65533

    def setUp(self) -> None:
        super().setUp()
        if os.geteuid() != 0:
            self.skipTest("only root can act as other users")
        self.scratch.chmod(0o755)
        for program in ("railyard", "railyardd"):  # the build directory may be closed to others
            shutil.copy(self.programs / program, self.scratch)
        self.programs = self.scratch
        self.env["RUNTIME_DIRECTORY"] = str(self.scratch)
        self.name = f"test-{uuid.uuid4().hex[:12]}"
        self.address = f"\0railyard/{self.OWNER}/{self.name}"

    def run_as(self, user: int, program: str, *words: Word) -> "subprocess.Popen[str]":
        wrapper = ["setpriv", f"--reuid={user}", f"--regid={user}", "--clear-groups"]
        return self.start(program, *words, "--name", self.name, wrapper=wrapper)

    def daemon_of(self, user: int) -> "subprocess.Popen[str]":
        return self.run_as(user, "railyardd", "--no-auth", "--listen", "127.0.0.1:0")

    @contextlib.contextmanager
    def socket_of(self, user: int) -> Iterator[socket.socket]:
        os.seteuid(user)
        try:
            made = self.enterContext(socket.socket(socket.AF_UNIX))
            made.settimeout(PATIENCE_S)
            yield made
        finally:
            os.seteuid(0)

    def answers(self, user: int) -> bool:
        with self.socket_of(user) as client, contextlib.suppress(ConnectionError):
            client.connect(self.address)
            client.sendall(struct.pack("<I", 6) + b"status")
            return client.recv(1) != b""
        return False

    def test_it_serves_its_owner_and_root_alone(self) -> None:
        address = self.ready_address(self.daemon_of(self.OWNER))
        users = (self.OWNER, 0, self.STRANGER)
        self.assertEqual([self.answers(user) for user in users], [True, True, False])
        output, errors = self.finish(self.run_as(self.OWNER, "railyard", "status"))
        self.assertEqual((address in output, errors), (True, ""))
        output, errors = self.finish(self.run_as(0, "railyard", "status"))
        self.assertIn(address, output)
        self.assertRegex(errors, f"{self.name}' belongs to the user")
        refusal = self.finish(self.run_as(self.STRANGER, "railyard", "status"), 1)[1]
        self.assertRegex(refusal, "no node of this user.*sudo")

    def test_root_finds_a_service_but_does_not_choose_between_users(self) -> None:
        address = self.ready_address(self.daemon_of(999))
        output, errors = self.finish(self.run_as(0, "railyard", "status"))
        self.assertEqual((address in output, errors), (True, ""))
        self.ready_address(self.daemon_of(self.OWNER))
        refusal = self.finish(self.run_as(0, "railyard", "status"), 1)[1]
        self.assertRegex(refusal, "several users.*sudo -u")
        own = self.ready_address(self.daemon_of(0))
        self.assertIn(own, self.finish(self.run_as(0, "railyard", "status"))[0])

    def test_a_stranger_under_the_owners_name_is_not_believed(self) -> None:
        with self.socket_of(self.STRANGER) as listener:
            listener.bind(self.address)
            listener.listen()
        for user in (self.OWNER, 0):
            self.assertIn("no node", self.finish(self.run_as(user, "railyard", "status"), 1)[1])
        self.assertIn("a process of the user", self.finish(self.daemon_of(self.OWNER), 1)[1])
