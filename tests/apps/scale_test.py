"""Crowds of peers: a storm of them, what they cost, and those that come past a limit."""

import json
import select
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from harness import PATIENCE_S, PROGRAMS, Daemon, ProgramTest, Word
from namespaces import Host, UnavailableError

SCALE = str(Path(__file__).resolve().parents[2] / "tools/scale")
CROWD = str(PROGRAMS.parent / "tests/bench/crowd")
NETS = ("shm", "tcp0(lo)")


def own_kib(daemon: Daemon) -> int:
    status = Path(f"/proc/{daemon.process.pid}/status").read_text()
    return int(status.split("RssAnon:")[1].split()[0])


class InPrivate(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        try:
            self.host = Host.first(self.enterContext(ExitStack()), 1)
        except UnavailableError as error:
            self.skipTest(str(error))
        self.host.ip("link set lo up")


class Crowd:
    def __init__(self, test: InPrivate, daemon: Daemon, peers: int, net: str) -> None:
        words: list[Word] = [daemon.address.split(":")[-1], peers, peers, "--net", net]
        self.process = test.start(CROWD, *words, wrapper=test.host.wrapper, with_input=True)
        self.order("")

    def order(self, letter: str) -> Any:
        assert self.process.stdout
        print(letter, end="", file=self.process.stdin, flush=True)
        assert select.select([self.process.stdout], [], [], PATIENCE_S)[0], "no answer"
        return json.loads(self.process.stdout.readline())


class Crowds(InPrivate):
    def listening(self, net: str, *words: Word, descriptors: str = "4096") -> Daemon:
        """Its warnings about each refusal would fill a pipe that nobody reads."""
        wrapper = [*self.host.wrapper, "prlimit", f"--nofile={descriptors}"]
        # Meson's setting fills each allocation, and so makes unused pages resident.
        wrapper += ["env", "-u", "MALLOC_PERTURB_"]
        options = ("--listen", "0.0.0.0:0", "--net", net, "--log-level", "error")
        return self.daemon(*options, *words, wrapper=wrapper)

    def test_the_benchmark_prints_both_tables(self) -> None:
        brief = ("--rounds", 1, "--seconds", "0.01", "--build", self.programs.parent)
        output = self.succeeds(SCALE, "--sessions", 20, "--driver", "tcp", *brief)
        self.assertRegex(output, r"\| tcp \| 20 of 20 \|.* x \|\n(?s:.*)\| tcp \|.* ms \|")

    def test_the_benchmark_counts_pinned_buffers(self) -> None:
        output = self.succeeds(SCALE, "--driver", "mlx5", "--build", self.programs.parent)
        self.assertRegex(output, r"\| mlx5 \| 0.0 MiB \| [1-5]\d\.\d MiB \|")

    def assert_cheap(self, net: str) -> None:
        daemon = self.listening(net)
        self.assertEqual(Crowd(self, daemon, 1, net).order("c")["up"], 1)
        before = own_kib(daemon)
        crowd = Crowd(self, daemon, 1000, net)
        for order in "ce":
            answer = crowd.order(order)
            self.assertEqual((answer["up"], answer["failures"]), (1000, {}))
        # OpenSSL keeps 14 KiB of that, and 33 KiB more if it does not release its buffers.
        self.wait_until(lambda: own_kib(daemon) - before < 25 * 1000, "each took under 25 KiB")

    def test_a_thousand_connect_at_once_and_then_cost_little(self) -> None:
        for net in NETS:
            with self.subTest(net):
                self.assert_cheap(net)

    def assert_only_newcomers_suffer(self, daemon: Daemon, net: str, reason: str) -> None:
        old = Crowd(self, daemon, 10, net)
        self.assertEqual(old.order("c")["up"], 10)
        new = Crowd(self, daemon, 400, net)
        storm = new.order("c")
        self.assertLess(storm["up"], 400)
        for failure in storm["failures"]:
            self.assertRegex(failure, reason)
        echoes = old.order("e")
        self.assertEqual((echoes["up"], echoes["failures"]), (10, {}))

        new.process.kill()
        tool = ("railyard", "status", "--name", daemon.name)
        self.wait_until(
            lambda: len(self.json_of(*tool, wrapper=self.host.wrapper)["peers"]) == 10,
            "the newcomers had gone",
        )
        self.assertEqual(Crowd(self, daemon, 10, net).order("c")["up"], 10)

    def test_past_the_descriptor_limit(self) -> None:
        for net in NETS:
            with self.subTest(net):
                daemon = self.listening(net, descriptors="256")
                self.assert_only_newcomers_suffer(
                    daemon, net, "256 descriptors.* raise its ulimit -n"
                )

    def test_past_the_cap_on_peers(self) -> None:
        daemon = self.listening(NETS[1], "--max-peers", 50)
        self.assert_only_newcomers_suffer(daemon, NETS[1], "50 peers; raise its max-peers")

    def test_a_program_raises_its_soft_limit(self) -> None:
        daemon = self.listening(NETS[1], descriptors="128:1024")
        self.assertEqual(Crowd(self, daemon, 200, NETS[1]).order("c")["up"], 200)
