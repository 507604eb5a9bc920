"""railyard-perf --pattern on loopback: among daemons, and among a launcher's ranks."""

import itertools
import json
import signal
import socket
import subprocess
from collections.abc import Iterable
from typing import Any

from harness import Daemon, ProgramTest, Word
from traffic import FAULTS, total

ALL = ("--pattern", "all-to-all")
BRIEFLY = ("--iters", "20")
LAUNCHERS = {
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE"),
    "MPICH": ("PMI_RANK", "PMI_SIZE"),
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS"),
}


def rows_in(output: str) -> list[Any]:
    return [json.loads(line) for line in output.splitlines()]


def pairs_of(rows: Iterable[Any]) -> list[tuple[int, int]]:
    return sorted((row["from_rank"], row["to_rank"]) for row in rows)


class PatternTest(ProgramTest):
    def assert_measured(self, rows: list[Any], hosts: int, dead: int | None = None) -> None:
        """Every pair once; exactly those of the dead host have failed."""
        self.assertEqual(pairs_of(rows), list(itertools.permutations(range(hosts), 2)))
        for row in rows:
            fails = dead in (row["from_rank"], row["to_rank"])
            self.assertEqual(("error" in row, row["messages"] == 0), (fails, fails), row)


class Daemons(PatternTest):
    def hosts(self, count: int, *words: Word) -> list[Daemon]:
        daemons = [self.daemon(*words) for _ in range(count)]
        (self.scratch / "hosts").write_text("".join(f"{each.address}\n" for each in daemons))
        return daemons

    def perf(self, *words: Word) -> "subprocess.Popen[str]":
        return self.start("railyard-perf", *words, "--hosts", "hosts", "--json")

    def wait_for_traffic(self, daemon: Daemon) -> None:
        self.wait_until(lambda: total(self.status(daemon), "tx_bytes") > 1 << 20, "it sends")

    def wait_for_quiet(self, daemon: Daemon) -> None:
        self.wait_until(lambda: not self.status(daemon)["workers"][0]["sessions"], "it is idle")

    def test_all_to_all_verifies_every_test_and_operation(self) -> None:
        daemons = self.hosts(3)
        loads = [("lat", "send"), ("rate", "call"), ("bw", "put"), ("pages", "get")]
        for test, op in loads:
            rows = rows_in(self.finish(self.perf(test, "--op", op, *ALL, *BRIEFLY, "--verify"))[0])
            self.assert_measured(rows, 3)
            for row in rows:
                self.assertEqual(row["from"], daemons[row["from_rank"]].address)
                self.assertEqual(row["to"], daemons[row["to_rank"]].address)
                self.assertEqual([row[field] for field in FAULTS], [0] * len(FAULTS))
                self.assertEqual((row["messages"], row["rails"][0]["driver"]), (20, "shm"))
                self.assertEqual(row.get("latency_ns", {}).get("p50", 0) > 0, test == "lat")
                self.assertEqual(row.get("submit_ns", {}).get("max", 0) > 0, test == "pages")

    def test_many_to_one_aims_at_the_first_host_with_each_size(self) -> None:
        self.hosts(3)
        words = ["bw", "--pattern", "many-to-one", "--size", "4K,64K", *BRIEFLY]
        rows = rows_in(self.finish(self.perf(*words))[0])
        self.assertEqual(
            [(row["size"], row["from_rank"], row["to_rank"]) for row in rows],
            [(size, rank, 0) for size in (4096, 65536) for rank in (1, 2)],
        )

    def test_a_weak_row_is_named_and_fails(self) -> None:
        one, other = self.hosts(2)
        for limit, value in (("--min-bandwidth", "1000G"), ("--max-p99", "1ns")):
            words = ["lat", *ALL, "--hosts", "hosts", *BRIEFLY, limit, value]
            complaint = f"for {one.address} -> {other.address}, .* {limit}"
            table = self.fails(1, complaint, "railyard-perf", *words)
            self.assertRegex(table, f"p99 us.*\n.*\n.*{other.address} -> {one.address}\n$")

    def test_a_host_that_is_dead_gives_failed_rows(self) -> None:
        self.stop(self.hosts(3)[1].process)
        rows = rows_in(self.finish(self.perf("bw", *ALL, *BRIEFLY), 1)[0])
        self.assert_measured(rows, 3, dead=1)

    def test_a_host_that_dies_or_stops_in_mid_row_gives_failed_rows(self) -> None:
        for ending in (signal.SIGKILL, signal.SIGSTOP):
            daemons = self.hosts(2, "--peer-timeout", "4s")
            perf = self.perf("bw", *ALL, "--size", "1M,4K", "--seconds", 3600, "--peer-timeout=4s")
            for daemon in daemons:
                self.wait_for_traffic(daemon)
            daemons[1].process.send_signal(ending)
            rows = rows_in(self.finish(perf, 1)[0])
            daemons[1].process.kill()
            daemons[1].process.wait()
            self.assertEqual([daemons[1].address in row["error"] for row in rows], [True] * 4, rows)

    def test_the_hosts_stop_when_the_program_does(self) -> None:
        for ending, status in ((signal.SIGINT, 1), (signal.SIGKILL, -signal.SIGKILL)):
            daemons = self.hosts(2)
            perf = self.perf("bw", *ALL, "--seconds", 3600)
            self.wait_for_traffic(daemons[0])
            perf.send_signal(ending)
            self.assertEqual(self.finish(perf, status)[0], "")
            for daemon in daemons:
                self.wait_for_quiet(daemon)

    def test_a_host_file_may_be_one_for_mpi(self) -> None:
        one, other = (daemon.address for daemon in self.hosts(2))
        for end in ("\r\n", "\r"):
            lines = ["\ufeff# rack 1", f" {one} slots=4", "", one, f"{other}\tslots=4 # spare"]
            (self.scratch / "hosts").write_bytes(end.join(lines).encode())
            self.assert_measured(rows_in(self.finish(self.perf("lat", *ALL, *BRIEFLY))[0]), 2)

    def test_wrong_usage(self) -> None:
        (self.scratch / "one").write_text("127.0.0.1\n127.0.0.1:7988\n")
        (self.scratch / "bad").write_text("127.0.0.1\n127.0.0.1:port\n")
        (self.scratch / "many").write_text("".join(f"127.0.0.1:{n + 1}\n" for n in range(16385)))
        for complaint, words in (
            ("needs either --hosts", ALL),
            ("--hosts goes only with --pattern", ("--hosts", "one")),
            ("did you mean 'all-to-all'", ("--pattern", "all-to-al", "--hosts", "one")),
            ("--each-rail and --pattern exclude", (*ALL, "--hosts", "one", "--each-rail")),
            ("two hosts or more", (*ALL, "--hosts", "one")),
            ("bad:2: ", (*ALL, "--hosts", "bad")),
            ("more than 16384 hosts", (*ALL, "--hosts", "many")),
            ("check the path", (*ALL, "--hosts", "missing")),
            ("cannot guess a port", (*ALL, "--rendezvous", "127.0.0.1:0")),
            ("start it with mpirun or srun", (*ALL, "--rendezvous", "127.0.0.1")),
        ):
            with self.subTest(complaint):
                self.fails(2, complaint, "railyard-perf", "bw", *words)


class Ranks(PatternTest):
    """The test plays the launcher. cluster_test.py has the real mpirun."""

    def setUp(self) -> None:
        super().setUp()
        # Bound but not listening, it keeps the port from all but a listener that asks for it.
        holder = self.enterContext(socket.socket())
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        self.rendezvous = f"127.0.0.1:{holder.getsockname()[1]}"

    def rank(
        self, rank: int, size: int, *words: Word, launcher: str = "Slurm"
    ) -> "subprocess.Popen[str]":
        rank_name, size_name = LAUNCHERS[launcher]
        variables = [f"{rank_name}={rank}", f"{size_name}={size}"]
        common = ["bw", *ALL, "--rendezvous", self.rendezvous, *BRIEFLY, "--json"]
        return self.start("railyard-perf", *common, *words, wrapper=["env", *variables])

    def test_only_rank_0_prints_though_it_starts_last(self) -> None:
        for launcher in LAUNCHERS:
            *others, first = (self.rank(rank, 3, launcher=launcher) for rank in (2, 1, 0))
            self.assert_measured(rows_in(self.finish(first)[0]), 3)
            self.assertEqual([self.finish(other)[0] for other in others], ["", ""])

    def test_a_rank_that_never_joins_gives_failed_rows(self) -> None:
        other = self.rank(2, 3, "--reconnect-max", "50ms")
        output, errors = self.finish(self.rank(0, 3, "--join-timeout", "10s"), 1)
        self.assert_measured(rows_in(output), 3, dead=1)
        self.assertIn("rank 1 did not join", errors)
        self.finish(other)

    def test_a_rank_gives_up_on_rank_0(self) -> None:
        errors = self.finish(self.rank(1, 2, "--join-timeout", "100ms"), 1)[1]
        self.assertIn(f"with rank 0: cannot reach {self.rendezvous}", errors)

    def test_a_rank_of_another_job_is_refused(self) -> None:
        first = self.rank(0, 2)
        self.assertIn("another job meets here", self.finish(self.rank(1, 3), 1)[1])
        other = self.rank(1, 2)
        self.assert_measured(rows_in(self.finish(first)[0]), 2)
        self.finish(other)

    def test_a_daemon_is_no_rendezvous(self) -> None:
        self.rendezvous = self.daemon().address
        self.assertIn("is not rank 0", self.finish(self.rank(1, 2), 1)[1])

    def test_a_rank_must_fit_the_size(self) -> None:
        self.assertIn("SLURM_PROCID", self.finish(self.rank(2, 2), 2)[1])
        self.assertIn("SLURM_STEP_NUM_TASKS", self.finish(self.rank(0, 1), 2)[1])
