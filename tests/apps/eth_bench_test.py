"""tools/eth-bench measures every case."""

import shutil
from pathlib import Path

from harness import ProgramTest

ETH_BENCH = str(Path(__file__).resolve().parents[2] / "tools/eth-bench")


class Benchmark(ProgramTest):
    def assert_measures(self, *cases: str) -> None:
        words = [word for case in cases for word in ("--case", case)]
        brief = ("--rounds", 1, "--seconds", "0.05", "--build", self.programs.parent)
        output = self.succeeds(ETH_BENCH, *words, *brief)
        ours = [float(line.split("|")[2].split()[0]) for line in output.splitlines()[2:-3]]
        self.assertEqual([figure > 0 for figure in ours], [True] * len(cases), output)

    def test_beside_itself(self) -> None:
        self.assert_measures("latency", "loss")

    def test_beside_testpmd(self) -> None:
        if not shutil.which("dpdk-testpmd"):
            self.skipTest("there is no dpdk-testpmd")
        self.assert_measures("rate")
