"""The HPC Challenge, which checks its own results, on two ranks of Debian's Open MPI."""

import shlex
import shutil
import subprocess
from pathlib import Path

from fabric import VNIC
from harness import LONG_RUN_S, MIB, Word
from judge import MORTAL, JudgeTest, failovers_in
from namespaces import Host, Rig, nets

EXAMPLE_INPUT = Path("/usr/share/doc/hpcc/examples/_hpccinf.txt")
ON_RAILYARD = "--mca pml cm --mca mtl ofi --mca mtl_ofi_provider_include railyard"
ANYWHERE = "--allow-run-as-root --oversubscribe --bind-to none --mca btl self"


class HpccTest(JudgeTest):
    longest_run_s = LONG_RUN_S

    def start_job(self, *placement: Word) -> "subprocess.Popen[str]":
        if not (mpirun := shutil.which("mpirun.openmpi")) or not EXAMPLE_INPUT.exists():
            self.skipTest("hpcc is not installed")
        lines = EXAMPLE_INPUT.read_text().splitlines()
        lines[5], lines[10] = "400 Ns", "1 Ps"
        (self.scratch / "hpccinf.txt").write_text("\n".join(lines) + "\n")
        return self.launch(mpirun, *ANYWHERE.split(), *ON_RAILYARD.split(), *placement)

    def finish_job(self, job: "subprocess.Popen[str]") -> str:
        log = self.finish(job)[1]
        results = (self.scratch / "hpccoutf.txt").read_text()
        self.assertIn("Success=1", results.splitlines())
        self.assertNotIn("FAILED", results)
        self.assert_carried(log, 100 * MIB)
        return log


class OnShm(HpccTest):
    def wrapper_of(self, rank: int) -> list[Word]:
        del rank
        return []

    def test_it_succeeds(self) -> None:
        first, second = (["-n", "1", *MORTAL, *self.wrapper_of(rank), "hpcc"] for rank in (0, 1))
        self.finish_job(self.start_job(*first, ":", *second))


class OnTcp(OnShm):
    net = "tcp0(lo)"
    driver = "tcp"


class OnEfa(OnShm):
    net = "efa0(;ipif=lo)"
    model = driver = "efa"

    def setUp(self) -> None:
        super().setUp()
        self.env["RAILYARD_LISTEN"] = "127.0.0.1:0"  # The model's own addresses carry no TCP.

    def wrapper_of(self, rank: int) -> list[Word]:
        fabric = self.scratch / "fabric"
        return [VNIC, "--fabric", fabric, "--host", rank, "--device", self.model, "--"]


class OnMlx5(OnEfa):
    net = "o2ib0"
    model = "mlx5"
    driver = "ib"


class Cuts(HpccTest):
    """The ranks are on two hosts with two rails. The launcher has a third link to itself."""

    net = nets(0, 1)
    driver = "tcp"

    def make_host(self) -> Host:
        self.rig = Rig(self.stack, links=3)
        return self.rig.near

    def test_each_rail_is_cut_in_turn(self) -> None:
        ssh = self.scratch / "ssh"
        ssh.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(self.rig.far.wrapper)} sh -c "$*"\n')
        ssh.chmod(0o755)
        # Bytes set off the cuts, and the job cannot end while both rails are cut. So however
        # late this process runs, it restores the first before the job ends.
        self.env["RAILYARD_PEER_TIMEOUT"] = "10m"
        self.rig.cut(0, after=4 * MIB)
        self.rig.cut(1, after=32 * MIB)
        hosts = ",".join(host.address(2) for host in self.rig.hosts)
        launcher = ["--mca", "plm_rsh_agent", str(ssh), "--mca", "oob_tcp_if_include", "eth2"]
        job = self.start_job(*launcher, "--host", hosts, *MORTAL, "hpcc")
        for link in (0, 1):
            self.wait_for_drops(job, link)
        before = self.host.bytes_by("eth0", "tx")
        self.rig.restore(0)
        self.assertGreaterEqual(failovers_in(self.finish_job(job)), 2)
        self.assertGreater(self.host.bytes_by("eth0", "tx"), before + 4 * MIB)

    def wait_for_drops(self, job: "subprocess.Popen[str]", link: int) -> None:
        self.wait_until(lambda: job.poll() is not None or self.rig.dropped(link), "a rail is cut")
        if job.poll() is not None:
            self.fail(f"the job ended before rail {link} was cut: {job.communicate()}")
