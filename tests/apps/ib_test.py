"""railyard-perf over the ib driver, between the two ends of a rail in the guest of tools/vmrun."""

import json
from pathlib import Path

from harness import MIB, ProgramTest, Word

FAULTS = ("lost", "duplicated", "reordered", "corrupt")
SIZES = (0, 1, 8, 129, 4096, 8192, 8193, 65537, 4 * MIB)
MEMORIES = ("heap", "lib")


class VerifiedOverSoftRoce(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.peer = self.daemon("--net", "o2ib0(rxe0b)").address

    def verify(self, test: str, op: str, sizes: tuple[int, ...], iters: int, *more: Word) -> None:
        words = [test, self.peer, "--op", op, "--size", ",".join(map(str, sizes)), *more]
        words += ["--iters", iters, "--net", "o2ib0(rxe0a)", "--verify", "--json"]
        with self.subTest(" ".join(map(str, words))):
            output = self.succeeds("railyard-perf", *words)
            rows = [json.loads(line) for line in output.splitlines()]
            self.assertEqual([row["size"] for row in rows], list(sizes))
            for row in rows:
                self.assertEqual(row["messages"], iters)
                self.assertEqual([row[fault] for fault in FAULTS], [0] * len(FAULTS))
                (rail,) = row["rails"]
                self.assertEqual((rail["nid"], rail["driver"]), ("10.0.0.1@o2ib", "ib"))
                self.assertGreaterEqual(rail["bytes"], iters * row["pages"] * row["size"])

    def test_every_operation(self) -> None:
        for memory in MEMORIES:
            for op in ("send", "call", "put", "get"):
                self.verify("bw", op, SIZES, 2, "--depth", 2, "--mem", memory)

    def test_pages(self) -> None:
        for memory in MEMORIES:
            for op in ("put", "get"):
                self.verify("pages", op, (0, 1, 4096), 2, "--pages", 301, "--mem", memory)

    def test_more_messages_than_credits(self) -> None:
        self.verify("rate", "send", (8, 8192), 2000, "--burst", 32)


class OnHugePages(ProgramTest):
    """Here because the guest is the one machine whose huge pages are ours to reserve."""

    def test_rings_pools_and_rdma_buffers_use_them(self) -> None:
        pool = Path("/sys/kernel/mm/hugepages/hugepages-2048kB")
        (pool / "nr_hugepages").write_text("64")
        before = int((pool / "free_hugepages").read_text())
        daemon = self.daemon("--in-memory", "--no-pci", "-l", 0, "--", "--net", "o2ib0(rxe0b)")
        self.succeeds("railyard", "ping", daemon.address, "-c", 1, "--net", "o2ib0(rxe0a)")
        self.assertTrue(self.status(daemon)["huge_pages"])
        free = int((pool / "free_hugepages").read_text())
        self.assertGreater((before - free) * 2 * MIB, 10 * MIB)
        # The port's buffers grow with the session's credits.
        flood = ("rate", daemon.address, "--size", 8, "--iters", 5000, "--net", "o2ib0(rxe0a)")
        self.succeeds("railyard-perf", *flood)
        self.assertLess(int((pool / "free_hugepages").read_text()), free)
