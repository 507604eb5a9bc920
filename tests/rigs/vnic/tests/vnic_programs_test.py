"""Other people's programs on the model. The two ends are in different network namespaces."""

import contextlib
import gzip
import re
import shutil
from pathlib import Path
from typing import Any

from harness import MIB, Word
from namespaces import Rig, UnavailableError
from vnic_tool_test import FabricTest

EFA = ("--device", "efa")
PORT = 18515
RDMA_CORE_TESTS = Path("/usr/share/doc/rdma-core/tests")


class DebianTest(FabricTest):
    def need(self, file: str | Path, package: str) -> None:
        if not (self.programs / file).exists():
            self.skipTest(f"{file} is missing; install {package}")


class OneHost(DebianTest):
    def test_ibv_devinfo(self) -> None:
        self.need("ibv_devinfo", "ibverbs-utils")
        host = self.on(258, "--device", "efa:2", "--max-ah", 8)
        report = self.succeeds("ibv_devinfo", "-v", "-d", "efa_1", wrapper=host)
        for line in (
            r"vendor_id:\s+0x1d0f",
            r"max_ah:\s+8\n",
            r"state:\s+PORT_ACTIVE",
            r"GID\[  0\]:\s+fe80:0000:0000:0000:0076:01ff:fe02:0001",
        ):
            self.assertRegex(report, line)

    def rdma_core_tests(self, *modules: str, device: str = "efa") -> tuple[int, int]:
        """How many ran, and how many of those were skipped."""
        self.need(RDMA_CORE_TESTS / "run_tests.py", "python3-pyverbs, with its documentation")
        copy = Path(shutil.copytree(RDMA_CORE_TESTS, self.scratch / "tests"))
        for packed in copy.glob("*.gz"):
            packed.with_suffix("").write_bytes(gzip.decompress(packed.read_bytes()))
        self.env["PYTHONPATH"] = str(self.scratch)
        # They look at the target's memory as soon as a write has completed.
        host = self.on(0, "--device", device, "--late-writes", 0)
        run = self.start("python3", copy / "run_tests.py", *modules, wrapper=host)
        report = self.finish(run)[1]
        summary = re.search(r"Ran (\d+) tests .*\n\nOK(?: \(skipped=(\d+)\))?\n", report)
        assert summary, report
        return int(summary[1]), int(summary[2] or 0)

    def test_rdma_cores_efa_tests(self) -> None:
        ran, skipped = self.rdma_core_tests("test_efa_srd", "test_efadv")
        self.assertGreaterEqual(ran - skipped, 16)
        device = self.stats(0)["efa_0"]
        self.assertGreater(device["receives"], 1000)
        self.assertGreater(device["reads"], 0)

    def test_rdma_cores_general_tests(self) -> None:
        """Most need RC, or something else that EFA lacks. A few draw such a feature at random."""
        subjects = ("addr", "cq", "cq_events", "cqex", "device", "mr.MRTest", "pd", "qp", "qpex")
        ran, skipped = self.rdma_core_tests(*(f"test_{subject}" for subject in subjects))
        self.assertGreaterEqual(ran - skipped, 35)
        self.assertGreater(self.stats(0)["efa_0"]["events"], 0)

    def test_rdma_cores_general_tests_on_mlx5(self) -> None:
        subjects = ("cq", "cq_events", "cqex", "parent_domain", "qp", "qpex")
        modules = (f"test_{subject}" for subject in subjects)
        ran, skipped = self.rdma_core_tests(*modules, device="mlx5")
        self.assertGreaterEqual(ran - skipped, 35)
        self.assertGreater(self.stats(0)["mlx5_0"]["receives"], 1000)


class NamespaceTest(DebianTest):
    def setUp(self) -> None:
        super().setUp()
        try:
            self.rig = Rig(self.enterContext(contextlib.ExitStack()), links=1)
        except UnavailableError as reason:
            self.skipTest(str(reason))


class TwoHosts(NamespaceTest):
    def exchange(self, program: str, *words: Word, generation: str = "write") -> tuple[Any, Any]:
        """Returns the counters of the client's device and of the server's."""
        near, far = self.rig.hosts
        hardware = (*EFA, "--generation", generation)
        ports = ("-B", "-P") if program == "fi_pingpong" else ("-p", "-p")
        server = self.start(
            program, *words, ports[0], PORT, wrapper=[*far.wrapper, *self.on(1, *hardware)]
        )
        self.wait_until(
            lambda: server.poll() is not None or far.run(f"ss -Hltn sport {PORT}"),
            "the server listens",
        )
        client = [*near.wrapper, *self.on(0, *hardware)]
        self.succeeds(program, *words, ports[1], PORT, far.address(0), wrapper=client)
        self.finish(server)
        return self.stats(0)["efa_0"], self.stats(1)["efa_0"]

    def perftest(self, program: str, size: int, count: int) -> tuple[Any, Any]:
        self.need(program, "perftest")
        return self.exchange(program, "-c", "SRD", "-x", 0, "-F", "-s", size, "-n", count)

    def pingpong(self, kind: str, size: int, generation: str) -> tuple[Any, Any]:
        """It checks the data."""
        self.need("fi_pingpong", "libfabric-bin")
        words: list[Word] = ["-p", "efa", "-e", kind, "-c", "-I", 20, "-S", size]
        return self.exchange("fi_pingpong", *words, generation=generation)

    def test_ib_send_bw(self) -> None:
        client, server = self.perftest("ib_send_bw", 4096, 20_000)
        self.assertEqual((client["sends"], client["bytes"]), (20_000, 20_000 * 4096))
        self.assertEqual((server["receives"], client["errors"]), (20_000, {}))
        self.assertGreater(server["reordered"], 0)

    def test_ib_read_bw(self) -> None:
        client, server = self.perftest("ib_read_bw", MIB, 200)
        self.assertEqual((client["reads"], client["bytes"], client["errors"]), (200, 200 * MIB, {}))
        self.assertGreater(server["reordered"], 0)

    def test_fi_pingpong_on_ud(self) -> None:
        for device in self.pingpong("dgram", 4000, "write"):
            self.assertGreaterEqual(device["receives"], 20)

    def test_fi_pingpong_by_sends(self) -> None:
        for device in self.pingpong("rdm", MIB, "send"):
            self.assertGreaterEqual(device["bytes"], 20 * MIB)
            self.assertGreater(device["reordered"], 0)

    def test_fi_pingpong_by_reads(self) -> None:
        self.env["FI_EFA_USE_DEVICE_RDMA"] = "1"
        for device in self.pingpong("rdm", 4 * MIB, "read"):
            self.assertGreaterEqual(device["bytes"], 20 * 4 * MIB)
            self.assertGreater(device["reads"], 0)

    def test_a_fabric_with_a_long_path(self) -> None:
        self.fabric = self.scratch / ("long " * 40) / ("path" * 50)
        self.assertEqual(self.perftest("ib_send_bw", 8, 100)[1]["receives"], 100)
        for host in (0, 1):
            alias = self.succeeds("printenv", "SYSFS_PATH", wrapper=self.on(host))
            Path(alias.strip()).unlink()
