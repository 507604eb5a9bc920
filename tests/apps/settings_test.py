"""Settings from flags, variables and files; `railyard config`; and changing the cluster key."""

import json
import os
import select
import signal
import socket
import uuid

from harness import PATIENCE_S, Daemon, ProgramTest, Word

OLD = "01d0" * 16
NEW = "4e77" * 16


class Sources(ProgramTest):
    def test_a_flag_beats_a_variable_and_that_beats_the_file(self) -> None:
        (self.scratch / "node.yaml").write_text("credits: 10\nidle: spin\nkeepalive: 3s\n")
        self.env.update(RAILYARD_CONFIG="node.yaml", RAILYARD_CREDITS="20", RAILYARD_KEEPALIVE="2s")
        settings = self.json_of("railyard", "config", "check", "--credits", 30)
        self.assertEqual(settings, {"credits": "30", "keepalive": "2s", "idle": "spin"})
        self.assertEqual(os.listdir(self.scratch), ["node.yaml"])

    def test_variables_reach_the_daemon_and_a_second_process(self) -> None:
        name = f"test-{uuid.uuid4().hex[:12]}"
        self.env.update(RAILYARD_NAME=name, RAILYARD_LISTEN="127.0.0.1:0", RAILYARD_NET="tcp0(lo)")
        row = self.json_of("railyard-perf", "lat", "--iters", 5)
        self.assertEqual([rail["driver"] for rail in row["rails"]], ["tcp"])
        address = self.ready_address(self.start("railyardd"))
        self.assertEqual(self.json_of("railyard", "status")["address"], address)

    def test_a_wrong_variable_is_named(self) -> None:
        self.env.update(RAILYARD_PEER_TIMOUT="1s", RAILYARD_SERVICE_HOST="x", RAILYARD_PORT="x")
        errors = self.finish(self.start("railyard", "config", "check"))[1]
        self.assertRegex(errors, r"^[^\n]*RAILYARD_PEER_TIMOUT is ignored.*'PEER_TIMEOUT'\?\n$")
        self.env["RAILYARD_IDLE"] = "spinn"
        self.fails(2, "RAILYARD_IDLE: idle: .*did you mean 'spin'", "railyardd")

    def test_what_fails_at_the_start_is_traced_to_its_line(self) -> None:
        for line, status, complaint in [
            ("net: tcp0(lo;prot=1)", 2, "did you mean 'port'"),
            ("net: tcp0(absent0)", 1, "absent0"),
            ("export: data=absent", 2, "No such file"),
            ("key-file: absent", 1, "No such file"),
            ("reconnect-min: 1h", 2, "longer than"),
        ]:
            (self.scratch / "node.yaml").write_text(f"listen: 127.0.0.1:0\n{line}\n")
            self.fails(status, f"node.yaml:2: .*{complaint}", "railyardd", "--config", "node.yaml")

    def test_paths_in_a_file_start_from_its_folder(self) -> None:
        folder = self.scratch / "etc"
        (folder / "my data").mkdir(parents=True)
        (folder / "my data" / "file").write_text("contents")
        (folder / "key").write_text(OLD + "\n")
        lines = ["key-file: key", "export:", "  - data=my data,rw", "  - scratch=mem:4KiB"]
        (folder / "node.yaml").write_text("\n".join(lines))
        address = self.daemon("--config", "etc/node.yaml").address
        self.env["RAILYARD_KEY"] = OLD
        self.succeeds("railyard", "cp", f"ry://{address}/data/file", f"{self.scratch}/copy")
        self.assertEqual((self.scratch / "copy").read_text(), "contents")


class Export(ProgramTest):
    def export(self, name: str, *more: Word) -> str:
        return self.succeeds("railyard", "config", "export", "--name", name, *more)

    def restart_from_export(self, daemon: Daemon) -> dict[str, object]:
        """Checks that the second node is like the first, and returns their settings."""

        def shape() -> object:
            status = self.status(daemon)
            rails = sorted((rail["nid"], rail["priority"]) for rail in status["rails"])
            return status["address"], rails, len(status["workers"])

        text, before = self.export(daemon.name), shape()
        self.stop(daemon.process)
        (self.scratch / "elsewhere").mkdir()
        (self.scratch / "elsewhere" / "node.yaml").write_text(text)
        self.env = {name: value for name, value in self.env.items() if "RAILYARD_" not in name}
        self.ready_address(self.start("railyardd", "--config", "elsewhere/node.yaml"))
        self.assertEqual(self.export(daemon.name), text)
        self.assertEqual(shape(), before)
        settings: dict[str, object] = json.loads(self.export(daemon.name, "--json"))
        return settings

    def test_it_has_everything_that_was_given(self) -> None:
        odd = self.scratch / "a: 'b' #c,[d]"
        odd.mkdir()
        (self.scratch / "key").write_text(OLD)
        self.env["RAILYARD_SEND_BUDGET"] = "4MiB"
        cpus = ",".join(map(str, os.sched_getaffinity(0)))
        eal = f"--no-huge --no-pci -m 256 --no-shconf --lcores (0-1)@({cpus})"
        exports = ["--export", f"odd={odd.name},rw", "--export", "memory=mem:4K"]
        daemon = self.daemon(*eal.split(), "--", "--key-file", "key", "--checksums", *exports)
        self.assertNotIn(OLD, self.export(daemon.name))
        settings = self.restart_from_export(daemon)
        expected = {
            "eal": eal,
            "export": [f"odd={odd},rw", "memory=mem:4K"],
            "key-file": str(self.scratch / "key"),
            "listen": daemon.address,
            "checksums": "true",
            "send-budget": "4MiB",
            "share-paths": "true",
        }
        self.assertEqual({name: settings.get(name) for name in expected}, expected)
        self.assertNotIn("net", settings)

    def test_it_follows_changes_to_the_running_node(self) -> None:
        daemon = self.daemon("--net", "shm(;attach=off),tcp0(lo),tcp1(lo)")
        for change in (
            ["net", "del", "tcp0"],
            ["net", "add", "tcp2(lo)"],
            ["net", "set", "tcp1", "--priority", "3"],
            ["paths", "set", "--paths-per-dest", "4"],
        ):
            self.succeeds("railyard", *change, "--name", daemon.name)
        settings = self.restart_from_export(daemon)
        self.assertEqual(settings["net"], "shm(;attach=off),tcp1(lo;priority=3),tcp2(lo)")
        self.assertEqual(settings["paths-per-dest"], "4")

    def test_default_rails_are_spelt_out_once_they_are_changed(self) -> None:
        daemon = self.daemon()
        self.succeeds("railyard", "net", "set", "shm", "--priority", 1, "--name", daemon.name)
        self.assertRegex(str(self.restart_from_export(daemon)["net"]), r"^shm\(;priority=1\),")

    def test_a_key_that_was_given_itself_stays_secret(self) -> None:
        self.env["RAILYARD_KEY"] = OLD
        text = self.export(self.daemon().name)
        self.assertNotIn(OLD, text)
        self.assertIn("# `key` is set", text)


class Keys(ProgramTest):
    def keys(self, name: str, *keys: str) -> list[Word]:
        (self.scratch / name).write_text("".join(f"{key}\n" for key in keys))
        return ["--key-file", name]

    def reload(self, daemon: Daemon, *keys: str) -> None:
        self.keys("served", *keys)
        daemon.process.send_signal(signal.SIGHUP)
        assert daemon.process.stdout
        self.assertEqual(daemon.process.stdout.readline(), "reloaded\n")

    def test_a_cluster_changes_its_key_under_traffic(self) -> None:
        daemon = self.daemon(*self.keys("served", OLD))
        ping: list[Word] = ["ping", daemon.address, "-c", 1]
        load: list[Word] = ["rate", daemon.address, "--seconds", 600, "--verify", "--json"]
        traffic = self.start("railyard-perf", *load, *self.keys("load", OLD, NEW))

        def wait_for_traffic() -> None:
            def received() -> int:
                return int(self.status(daemon)["workers"][0]["rx_messages"])

            before = received()
            self.wait_until(lambda: received() > before + 1000, "traffic flows")

        wait_for_traffic()
        self.fails(1, "key", "railyard", *ping, *self.keys("own", NEW, OLD))
        for served, clients in [
            ((OLD, NEW), [(OLD,), (OLD, NEW), (NEW, OLD)]),
            ((NEW, OLD), [(OLD, NEW), (NEW,)]),
            ((NEW,), [(NEW, OLD), (NEW,)]),
        ]:
            self.reload(daemon, *served)
            for own in clients:
                self.succeeds("railyard", *ping, *self.keys("own", *own))
        self.fails(1, "key", "railyard", *ping, *self.keys("own", OLD))
        wait_for_traffic()
        traffic.send_signal(signal.SIGINT)
        self.assertEqual(json.loads(self.finish(traffic)[0])["lost"], 0)

    def test_a_bad_file_leaves_the_old_keys_in_use(self) -> None:
        daemon = self.daemon(*self.keys("served", OLD))
        self.keys("served", NEW, "short")
        daemon.process.send_signal(signal.SIGHUP)
        assert daemon.process.stderr
        self.assertTrue(select.select([daemon.process.stderr], [], [], PATIENCE_S)[0])
        self.assertRegex(daemon.process.stderr.readline(), "keeping the keys.*line 2 of .*served")
        self.succeeds("railyard", "ping", daemon.address, "-c", 1, *self.keys("own", OLD))

    def test_systemd_hears_of_each_stage(self) -> None:
        for address in (str(self.scratch / "notify"), f"@railyard-{uuid.uuid4().hex}"):
            manager = self.enterContext(socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM))
            manager.bind(address.replace("@", "\0"))
            manager.settimeout(PATIENCE_S)
            self.env["NOTIFY_SOCKET"] = address
            daemon = self.daemon(*self.keys("served", OLD))
            self.reload(daemon, NEW)
            self.stop(daemon.process)
            heard = [manager.recv(99) for _ in range(4)]
            self.assertEqual(heard, [b"READY=1", b"RELOADING=1", b"READY=1", b"STOPPING=1"])
