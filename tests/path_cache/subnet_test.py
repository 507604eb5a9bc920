"""The path cache against the real OpenSM, with saquery as the oracle. The node is on host 1."""

import os
import select
import signal
import subprocess
import uuid
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from harness import PATIENCE_S, Daemon, ProgramTest, Word
from subnet import Queries, Record, Subnet, UnavailableError

HOST = 1
HOSTS = 16
SWITCHES = 6
PATHS = 16  # to a host, with LMC 2; a switch has one LID, and so four
QUICK_RETRIES = ("--path-retry-min", "100ms", "--path-retry-max", "400ms")
# For cases that count queries, which a retry on a busy machine would spoil.
NO_RETRIES = ("--path-retry-min", "1m")


@dataclass
class Client:
    process: "subprocess.Popen[str]"
    name: str


def records_in(report: Any) -> list[Record]:
    return sorted(Record(*(path[name] for name in Record._fields)) for path in report["paths"])


def words_for(records: list[Record]) -> list[str]:
    return sorted(f"{record.slid}>{record.dlid}" for record in records)


class SubnetTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        try:
            self.subnet = self.enterContext(Subnet(self.scratch, Path(os.environ["UMAD_SHIM"])))
        except UnavailableError as error:
            self.skipTest(str(error))
        # If a starved thread let other answers overtake a table, that would look like a drop.
        self.manager = self.subnet.start_manager(0, one_thread=True)

    def cache(self, *words: Word) -> Daemon:
        """A railyardd whose table has come."""
        daemon = self.daemon("--net", "shm", *words, wrapper=self.subnet.wrapper(HOST))
        self.await_port(daemon, state="ready", refreshing=False)
        return daemon

    def client(self, *words: str, wrapper: Sequence[str] = ()) -> Client:
        name = f"test-{uuid.uuid4().hex[:12]}"
        process = subprocess.Popen(
            [*wrapper, os.environ["PATH_CLIENT"], "--net", "shm", "--name", name, *words],
            env=self.env,
            cwd=self.scratch,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.enterContext(process)
        self.addCleanup(process.kill)
        self.addCleanup(self.finish, process)
        client = Client(process, name)
        self.assertEqual(self.answer_of(client), ["ready"])
        return client

    def answer_of(self, client: Client) -> list[str]:
        output = client.process.stdout
        assert output
        self.assertTrue(select.select([output], [], [], PATIENCE_S)[0], "the client is silent")
        return str(output.readline()).split()

    def ask(self, client: Client, verb: str, to: int, count: int = 1, pkey: int = 0) -> list[str]:
        assert client.process.stdin
        ends = f"{self.subnet.gid(HOST)} {self.subnet.gid(to)}"
        print(verb, ends, pkey, count, file=client.process.stdin, flush=True)
        return self.answer_of(client)

    def paths(self, node: Daemon | Client, *words: Word) -> Any:
        return self.json_of("railyard", "paths", *words, "--name", node.name)

    def port(self, node: Daemon | Client) -> Any:
        ports = self.paths(node, "--dgid", "::")["ports"]
        return ports[0] if ports else {}

    def await_port(self, node: Daemon | Client, **wanted: object) -> None:
        self.wait_until(lambda: wanted.items() <= self.port(node).items(), f"the port is {wanted}")

    def oracle(self, to: int | None = None) -> list[Record]:
        return self.subnet.saquery(HOST, *([] if to is None else ["--dgid", self.subnet.gid(to)]))

    def await_agreement(self, node: Daemon | Client, hosts: int, switches: int = SWITCHES) -> None:
        size = hosts * PATHS + switches * 4
        self.wait_until(lambda: len(self.paths(node)["paths"]) == size, f"{size} paths are cached")
        self.assertEqual(records_in(self.paths(node)), self.oracle())

    def errors_of(self, daemon: Daemon) -> str:
        daemon.process.terminate()
        return self.finish(daemon.process)[1]


class Updates(SubnetTest):
    def test_one_table_fills_it_and_reports_keep_it_true(self) -> None:
        daemon = self.cache(*NO_RETRIES)
        self.assertEqual(self.subnet.queries(), Queries(tables=1, destinations=0))
        self.assertEqual(self.subnet.subscriptions(HOST), [64, 65])
        self.await_agreement(daemon, HOSTS)

        self.subnet.command('Unlink "H15"')
        self.await_agreement(daemon, HOSTS - 1)
        self.assertEqual(self.subnet.queries().destinations, 0)
        self.subnet.command('ReLink "H15"')
        self.await_agreement(daemon, HOSTS)
        self.assertEqual(self.subnet.queries().destinations, 1)

        self.subnet.command('Unlink "L2"')
        self.await_agreement(daemon, HOSTS - 4, SWITCHES - 1)
        self.subnet.command('ReLink "L2"')
        self.await_agreement(daemon, HOSTS)
        self.await_port(daemon, table_queries=1, queries=7, subscribed=True)

        self.assertEqual(self.errors_of(daemon), "")
        self.wait_until(lambda: not self.subnet.subscriptions(HOST), "it has unsubscribed")

    def test_a_port_that_requires_a_grh(self) -> None:
        wrapper = ["env", "UMAD_SHIM_GRH=1", *self.subnet.wrapper(HOST)]
        daemon = self.daemon("--net", "shm", *NO_RETRIES, wrapper=wrapper)
        self.await_port(daemon, state="ready", subscribed=True)
        self.await_agreement(daemon, HOSTS)

    def test_nobody_waits_for_a_table_that_the_manager_drops(self) -> None:
        wrapper = ["env", "UMAD_SHIM_HARDENED=1", *self.subnet.wrapper(HOST)]
        daemon = self.daemon("--net", "shm", "--path-retry-min", "4m", wrapper=wrapper)
        self.await_port(daemon, state="failed", table_queries=1)
        self.assertIn("sa_enhanced_trust_model", self.port(daemon)["problem"])

    def test_while_another_process_has_the_reports_it_refreshes(self) -> None:
        wrapper = self.subnet.wrapper(HOST)
        holder = self.client(wrapper=wrapper)
        self.ask(holder, "find", 2)
        self.await_port(holder, subscribed=True)
        client = self.client("--path-refresh", "200ms", "--path-renewal", "200ms", wrapper=wrapper)
        self.ask(client, "find", 2)
        self.subnet.command('Unlink "H15"')
        self.await_agreement(client, HOSTS - 1)
        self.assertFalse(self.port(client)["subscribed"])

        # Both then give way to a daemon, which gets the reports.
        daemon = self.cache("--path-renewal", "200ms", *QUICK_RETRIES)
        for node in (holder, client):
            self.await_port(node, borrowed=True, subscribed=False)
        self.await_port(daemon, subscribed=True)
        self.assertEqual(self.subnet.subscriptions(HOST), [64, 65])

    def test_a_fifth_of_the_packets_are_dropped(self) -> None:
        def lose(percent: int) -> None:
            for host in ("H0", f"H{HOST}"):
                self.subnet.command(f'Error "{host}"[1] {percent}')

        def expect(records: list[Record]) -> None:
            self.wait_until(lambda: records_in(self.paths(daemon)) == records, "it is as the SA's")

        def lost() -> int:
            return int(self.port(daemon)["queries"]) - self.subnet.queries().tables

        whole = self.oracle()
        lose(20)
        # Every Report is lost as well, so only the periodic refresh can find the change.
        words = ("--net", "shm", "--path-refresh", "20ms", "--path-renewal", "100ms")
        deaf = self.subnet.wrapper(HOST, "UMAD_SHIM_DEAF=1")
        daemon = self.daemon(*words, *QUICK_RETRIES, wrapper=deaf)
        expect(whole)
        self.wait_until(lambda: lost() > 2, "queries have been lost")
        self.assertEqual(records_in(self.paths(daemon)), whole)

        # OpenSM cannot sweep a simulated subnet that loses packets, since nothing resends them.
        daemon.process.send_signal(signal.SIGSTOP)
        self.addCleanup(daemon.process.send_signal, signal.SIGCONT)
        lose(0)
        sweeps = self.manager.sweeps()
        self.subnet.command('Unlink "L2"')
        self.wait_until(lambda: self.manager.sweeps() > sweeps, "the sweep has ended")
        without_leaf = self.oracle()
        self.assertEqual(len(without_leaf), len(whole) - 4 * PATHS - 4)
        lose(20)
        daemon.process.send_signal(signal.SIGCONT)
        expect(without_leaf)


class Managers(SubnetTest):
    def test_restart(self) -> None:
        daemon = self.cache("--path-renewal", "200ms", *QUICK_RETRIES)
        before = records_in(self.paths(daemon))
        self.subnet.kill(self.manager.process)
        self.await_port(daemon, state="stale")
        self.assertEqual(records_in(self.paths(daemon)), before)
        self.subnet.command('Unlink "H15"')
        self.subnet.start_manager(0)
        self.await_agreement(daemon, HOSTS - 1)
        self.await_port(daemon, state="ready", subscribed=True)
        self.assertEqual(self.subnet.subscriptions(HOST), [64, 65])
        self.subnet.command('ReLink "H15"')
        self.await_agreement(daemon, HOSTS)

    def test_handover_and_failover(self) -> None:
        # A subscription that a busy manager answers too late is tried again only at a renewal.
        daemon = self.cache("--path-renewal", "200ms", *QUICK_RETRIES)

        def expect_it_to_follow(hosts: int) -> None:
            tables = self.port(daemon)["table_queries"]
            self.subnet.update_sysfs(daemon.process.pid, HOST)
            self.wait_until(lambda: self.port(daemon)["table_queries"] > tables, "it refreshes")
            self.await_port(daemon, state="ready", subscribed=True, refreshing=False)
            self.await_agreement(daemon, hosts)

        successor = self.subnet.start_manager(4, priority=10)
        self.subnet.await_log(successor, "SUBNET UP")
        expect_it_to_follow(HOSTS)
        self.subnet.command('Unlink "H15"')
        self.await_agreement(daemon, HOSTS - 1)

        self.subnet.kill(successor.process)
        self.subnet.await_log(self.manager, "(?s)STANDBY.*SUBNET UP")
        expect_it_to_follow(HOSTS - 1)
        self.subnet.command('ReLink "H15"')
        self.await_agreement(daemon, HOSTS)

    def test_with_none_it_says_so_and_keeps_trying(self) -> None:
        self.subnet.kill(self.manager.process)
        wrapper = self.subnet.wrapper(HOST)
        complaint = r"at LID \d+ does not answer ibsim0:1; check with `sminfo`"
        words = ("paths", "--device", "ibsim0", "--timeout", "1s", *QUICK_RETRIES)
        errors = self.finish(self.start("railyard", *words, wrapper=wrapper), 1)[1]
        self.assertRegex(errors, complaint)

        daemon = self.daemon("--net", "shm", *QUICK_RETRIES, wrapper=wrapper)
        self.wait_until(lambda: self.port(daemon)["table_queries"] >= 3, "it has tried again")
        self.assertRegex(self.port(daemon)["problem"], complaint)
        self.assertEqual(self.ask(self.client(), "find", 2), ["miss"])
        refresh = ("paths", "refresh", "--timeout", "200ms", "--name", daemon.name)
        self.fails(1, complaint, "railyard", *refresh)

        self.subnet.start_manager(0)
        self.await_agreement(daemon, HOSTS)
        errors = self.errors_of(daemon)
        self.assertEqual(errors.count("keeps trying"), 1, errors)
        self.assertIn("answers ibsim0:1 again", errors)


class Ports(SubnetTest):
    def test_one_that_is_down_has_no_paths(self) -> None:
        daemon = self.cache(*QUICK_RETRIES)
        client = self.client()
        self.assertNotEqual(self.ask(client, "find", 2), ["miss"])
        self.subnet.unplug(daemon.process.pid, HOST)
        self.await_port(client, state="down")
        self.assertEqual(self.paths(daemon)["paths"], [])
        self.assertEqual(self.ask(client, "find", 2), ["miss"])

        def is_active() -> bool:
            self.subnet.update_sysfs(daemon.process.pid, HOST)
            return bool(self.port(daemon)["state"] != "down")

        self.subnet.command(f'ReLink "H{HOST}"')
        self.wait_until(is_active, "the port is active")
        self.await_agreement(client, HOSTS)

    def test_an_event_brings_a_refresh_of_its_own_port(self) -> None:
        probe, wrapper = os.environ["PORT_EVENT_PROBE"], self.subnet.wrapper(HOST)
        for port, tables in (("ibsim0:2", 1), ("ibsim0:1", 2)):
            output = self.succeeds(probe, self.subnet.gid(HOST), port, wrapper=wrapper)
            self.assertEqual(int(output), tables)

    def test_a_device_goes_and_comes(self) -> None:
        daemon = self.cache()
        device = self.subnet.sysfs(daemon.process.pid) / "ibsim0"
        device.rename(self.scratch / "unplugged")
        self.wait_until(lambda: not self.paths(daemon)["ports"], "the port is forgotten")
        (self.scratch / "unplugged").rename(device)
        self.await_agreement(daemon, HOSTS)


class Partitions(SubnetTest):
    def test_only_members_have_paths(self) -> None:
        self.subnet.kill(self.manager.process)
        members = zip((1, 2, 3), ("full", "full", "limited"), strict=True)
        listed = ", ".join(f"{self.subnet.guid(host):#x}={kind}" for host, kind in members)
        partitions = f"Default=0x7fff : ALL=limited, SELF=full ;\nA=0x10 : {listed} ;\n"
        self.subnet.start_manager(0, partitions=partitions)
        daemon = self.cache()
        self.await_agreement(daemon, hosts=4, switches=0)
        client = self.client()
        for to, pkey, found in (
            (2, 0x8010, True),
            (3, 0x0010, True),
            (2, 0xFFFF, False),
            (0, 0x7FFF, True),
            (0, 0x8010, False),
            (9, 0, False),
        ):
            with self.subTest(to=to, pkey=pkey):
                self.assertEqual(self.ask(client, "find", to, pkey=pkey) != ["miss"], found)


class Sharing(SubnetTest):
    def test_eight_processes_cause_one_table(self) -> None:
        daemon = self.cache(*NO_RETRIES)
        # Half have the port but may not open it, and half see no InfiniBand at all.
        denied = self.subnet.wrapper(HOST, "UMAD_SHIM_DENY=1")
        clients = [self.client(wrapper=denied if number % 2 else ()) for number in range(7)]
        clients.append(self.client(wrapper=self.subnet.wrapper(HOST)))
        answers = [self.ask(client, "find", 9, count=100 * PATHS) for client in clients]
        listed = self.ask(clients[0], "list", 9)
        self.assertEqual(self.subnet.queries(), Queries(tables=1, destinations=0))

        expected = words_for(self.oracle(to=9))
        self.assertEqual(sorted(listed), expected)
        for answer in answers:
            self.assertEqual(Counter(answer), dict.fromkeys(expected, 100))
        self.assertEqual(self.ask(clients[1], "find", 99), ["miss"])
        self.await_port(clients[1], borrowed=True, hits=100 * PATHS, misses=1, queries=0)

        self.subnet.command('Unlink "H9"')
        for client in clients:
            self.await_agreement(client, HOSTS - 1)
        self.fails(1, "refresh that one", "railyard", "paths", "refresh", "--name", clients[0].name)
        self.assertEqual(self.port(daemon)["queries"], 1)

    def test_a_failed_path_is_not_chosen_next_and_is_asked_for_again(self) -> None:
        self.cache(*NO_RETRIES)
        client = self.client("--path-lookup", "random")
        (failed,) = self.ask(client, "fail", 9)
        self.assertNotIn(failed, self.ask(client, "find", 9, count=PATHS))
        self.wait_until(lambda: self.subnet.queries() == Queries(1, 1), "the SA is asked again")

    def test_without_a_daemon_a_node_fills_its_own_on_first_need(self) -> None:
        denied = self.client(wrapper=self.subnet.wrapper(HOST, "UMAD_SHIM_DENY=1"))
        self.assertEqual(self.ask(denied, "find", 9), ["miss"])
        self.assertRegex(self.port(denied)["problem"], "Permission denied.*/dev/infiniband/umad")
        client = self.client(*NO_RETRIES, wrapper=self.subnet.wrapper(HOST))
        self.assertEqual(self.paths(client)["ports"], [])
        self.assertEqual(self.subnet.queries().tables, 0)
        self.assertNotIn("miss", self.ask(client, "find", 9, count=1000))
        self.assertEqual(self.subnet.queries(), Queries(tables=1, destinations=0))
        self.await_agreement(client, HOSTS)

        self.cache()
        self.wait_until(lambda: self.ask(denied, "find", 9) != ["miss"], "it finds the daemon")

    def test_when_the_daemon_dies_its_table_is_not_used(self) -> None:
        daemon = self.cache()
        able, unable = self.client(wrapper=self.subnet.wrapper(HOST)), self.client()
        for client in (able, unable):
            self.assertNotEqual(self.ask(client, "find", 9), ["miss"])
        self.subnet.kill(daemon.process)
        self.await_port(able, state="idle", borrowed=False, queries=0)
        self.wait_until(lambda: self.ask(unable, "find", 9) == ["miss"], "the table is dropped")
        self.assertNotEqual(self.ask(able, "find", 9), ["miss"])
        self.await_port(able, state="ready", borrowed=False)


class Control(SubnetTest):
    def test_refresh_and_set(self) -> None:
        daemon = self.cache(*NO_RETRIES)
        self.assertEqual(self.paths(daemon, "refresh")["ports"][0]["table_queries"], 2)
        changed = self.paths(daemon, "set", "--paths-per-dest", 2, "--path-lookup", "random")
        self.assertEqual((changed["paths_per_dest"], changed["path_lookup"]), (2, "random"))
        self.assertEqual(records_in(self.paths(daemon)), self.subnet.saquery(HOST, "-n", "2"))

        text = self.succeeds("railyard", "paths", "--name", daemon.name)
        self.assertRegex(text, rf"\n{self.subnet.gid(9)} +\d+ +\d+ +0 +2048 +0xffff +0\n")
        self.assertRegex(text, r"\nibsim0:1 +\S+ +ready +false +true +0 +0 +3 +3")

        self.assertEqual(self.paths(daemon, "set", "--paths-per-dest", 0)["ports"], [])
        self.fails(1, "is off", "railyard", "paths", "refresh", "--name", daemon.name)
        self.paths(daemon, "set", "--paths-per-dest", 127)
        self.assertEqual(records_in(self.paths(daemon)), self.oracle())

    def test_a_device_needs_no_node(self) -> None:
        wrapper = self.subnet.wrapper(HOST)
        report = self.json_of("railyard", "paths", "--device", "ibsim0", wrapper=wrapper)
        self.assertEqual(records_in(report), self.oracle())
        words = ("paths", "--device", "ibsim0:1", "--dgid", self.subnet.gid(9))
        report = self.json_of("railyard", *words, wrapper=wrapper)
        self.assertEqual(records_in(report), self.oracle(to=9))
        self.assertEqual(self.subnet.subscriptions(HOST), [])
        wrong = self.start("railyard", "paths", "--device", "mlx5_9", wrapper=wrapper)
        self.assertIn("this machine has ibsim0:1", self.finish(wrong, 1)[1])

    def test_a_table_that_the_simulator_cuts_is_refused(self) -> None:
        self.subnet.kill(self.manager.process)
        self.subnet.shim = self.subnet.simulator
        self.subnet.start_manager(0)
        words = ("paths", "--device", "ibsim0", "--timeout", "2s")
        tool = self.start("railyard", *words, wrapper=self.subnet.wrapper(HOST))
        self.assertIn("cut short after 3 records", self.finish(tool, 1)[1])


class WithoutInfiniBand(ProgramTest):
    def test_a_daemon_has_nothing_to_show(self) -> None:
        if Path("/sys/class/infiniband").exists():
            self.skipTest("this machine has RDMA devices")
        daemon = self.daemon()
        for action in ("show", "refresh"):
            text = self.succeeds("railyard", "paths", action, "--name", daemon.name)
            self.assertIn("no InfiniBand port", text)
        self.assertEqual(self.json_of("railyard", "paths", "--name", daemon.name)["paths"], [])
        self.fails(1, "this machine has none", "railyard", "paths", "--device", "mlx5_0")

    def test_mistakes(self) -> None:
        for words, complaint in {
            "list": "not one of show, refresh, set",
            "set": "nothing to set",
            "set --paths-per-dest 128": "paths-per-dest: .*127",
            "set --path-lookup first": "not one of least-used, random",
            "--paths-per-dest 2": "only with 'paths set'",
            "--dgid 10.0.0.1": "not a GID",
            "--timeout 5": "--timeout: .*unit",
            "refresh --device mlx5_0": "--device goes only",
            "--device mlx5_0 --paths-per-dest 0": "at least 1",
            "--paths-user no-such-user": "there is no user",
            "--path-retry-min 5m": "longer than path-retry-max",
        }.items():
            with self.subTest(words):
                self.fails(2, complaint, "railyard", "paths", *words.split())
        self.fails(1, "no node of this user", "railyard", "paths", "--name", uuid.uuid4().hex)
