"""railyard-perf --pattern on hosts that are network namespaces, joined by a bridge."""

import contextlib
import shutil

from namespaces import Switch, UnavailableError
from pattern_test import ALL, BRIEFLY, PatternTest, rows_in


class Cluster(PatternTest):
    def switch(self, hosts: int) -> Switch:
        try:
            return Switch(self.enterContext(contextlib.ExitStack()), hosts)
        except UnavailableError as reason:
            self.skipTest(str(reason))

    def test_mpirun_on_16_hosts(self) -> None:
        if not (mpirun := shutil.which("mpirun.openmpi")):
            self.skipTest("openmpi-bin is not installed")
        switch = self.switch(16)
        perf = [str(self.programs / "railyard-perf"), "bw", "--op", "put", "--size", "64K"]
        perf += [*ALL, "--rendezvous", switch.hosts[0].address(0), *BRIEFLY, "--verify", "--json"]
        ranks = [word for host in switch.hosts for word in (":", "-n", "1", *host.wrapper, *perf)]
        # mpirun listens on every address, so it runs in the rig. It need not look for displays.
        self.env["HWLOC_COMPONENTS"] = "-gl,-opencl"
        options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
        rows = rows_in(self.succeeds(mpirun, *options, *ranks[1:], wrapper=switch.head.wrapper))
        self.assert_measured(rows, 16)
        for row in rows:
            host = switch.hosts[row["from_rank"]]
            self.assertEqual(row["from"].split(":")[0], host.address(0))
            self.assertEqual(row["rails"][0]["driver"], "tcp")

    def test_a_host_that_answers_nothing_gives_failed_rows(self) -> None:
        switch = self.switch(4)
        for host in switch.hosts:
            self.daemon("--listen", host.address(0), wrapper=host.wrapper)
        (self.scratch / "hosts").write_text("".join(f"{h.address(0)}\n" for h in switch.hosts))
        switch.isolate(switch.hosts[2])
        words = ["lat", *ALL, "--hosts", "hosts", *BRIEFLY, "--json"]
        perf = self.start("railyard-perf", *words, wrapper=switch.head.wrapper)
        self.assert_measured(rows_in(self.finish(perf, 1)[0]), 4, dead=2)
