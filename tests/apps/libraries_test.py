"""The programs beside another rdma-core, and without the libraries that only some devices need."""

import os
from pathlib import Path

from fabric import ModelTest
from harness import MIB, ProgramTest


def mapped_files(pid: int) -> set[Path]:
    lines = Path(f"/proc/{pid}/maps").read_text().splitlines()
    return {Path(line.split()[-1]) for line in lines}


class WithoutLibraries(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        # The loader stops at the first file of the name. DPDK's own drivers link libmlx5.
        for name in ("libefa.so.1", "libibumad.so.3"):
            (self.scratch / name).touch()
        self.env["LD_LIBRARY_PATH"] = str(self.scratch)

    def test_a_node_serves(self) -> None:
        self.succeeds("railyard", "ping", self.daemon().address, "-c", 1)

    def test_a_device_that_needs_one_names_its_package(self) -> None:
        words = ("--listen", "127.0.0.1:0", "--name", self.scratch.name, "--net", "efa0(efa_0)")
        self.fails(1, "libefa.so.1.*install the package ibverbs-providers", "railyardd", *words)


class BesideAnotherLibibverbs(ModelTest):
    """Only libibverbs comes from there, as when another module of the process has brought it in."""

    def setUp(self) -> None:
        super().setUp()
        if not os.environ.get("CURRENT_RDMA_CORE"):
            self.skipTest("CURRENT_RDMA_CORE names no installation of a current rdma-core")
        found = Path(os.environ["CURRENT_RDMA_CORE"], "lib").glob("**/libibverbs.so.1")
        self.libibverbs = next(found).resolve()
        self.env["LD_PRELOAD"] = str(self.libibverbs)

    def carries_puts(self, provider: str) -> None:
        daemon = self.daemon("--net", self.net, wrapper=self.on(1))
        self.verify(daemon.address, "bw", "--op", "put", "--size", MIB, "--iters", 2)
        files = mapped_files(daemon.process.pid)
        for name in ("libibverbs.so", provider):
            folders = {file.parent for file in files if file.name.startswith(name)}
            self.assertEqual(folders, {self.libibverbs.parent}, name)

    def test_a_node_starts_with_no_device(self) -> None:
        daemon = self.daemon("--net", "tcp0(lo)")
        self.assertIn(self.libibverbs, mapped_files(daemon.process.pid))
        self.succeeds("railyard", "ping", daemon.address, "-c", 1, "--net", "tcp0(lo)")

    def test_mlx5(self) -> None:
        self.model, self.driver, self.net = "mlx5", "ib", "o2ib0(;path=direct)"
        self.carries_puts("libmlx5.so")
        self.assertGreater(self.total(0, "blueflames"), 0)

    def test_efa(self) -> None:
        self.model, self.driver, self.net = "efa", "efa", "efa0(;ipif=lo)"
        self.carries_puts("libefa.so")
