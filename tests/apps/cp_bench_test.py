"""tools/cp-bench measures every case, and leaves nothing behind."""

import os
import shutil
from pathlib import Path

from harness import ProgramTest

BENCH = str(Path(__file__).resolve().parents[2] / "tools/cp-bench")


class Benchmark(ProgramTest):
    def test_every_case(self) -> None:
        if not shutil.which("rsync"):
            self.skipTest("rsync is not installed")
        brief = ("--mib", 3, "--files", 20, "--rounds", 1)
        output = self.succeeds(BENCH, *brief, "--build", self.programs.parent, "--folder", ".")
        rows = [line.split("|")[1:-1] for line in output.splitlines()[2:]]
        self.assertEqual([float(row[3].split()[0]) > 0 for row in rows], [True] * 4)
        self.assertEqual(os.listdir(self.scratch), [])
