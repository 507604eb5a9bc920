"""tools/encrypt-bench measures every case."""

from pathlib import Path

from harness import ProgramTest

ENCRYPT_BENCH = str(Path(__file__).resolve().parents[2] / "tools/encrypt-bench")


class Benchmark(ProgramTest):
    def test_each_case_is_measured_both_ways(self) -> None:
        brief = ("--rounds", 1, "--seconds", "0.05", "--build", self.programs.parent)
        output = self.succeeds(ENCRYPT_BENCH, *brief)
        rows = [line.split("|")[2:4] for line in output.splitlines()[2:] if line.startswith("|")]
        self.assertEqual([float(cell) > 0 for row in rows for cell in row], [True] * 6, output)
        self.assertRegex(output, r"OpenSSL alone seals 40 B in [1-9]\d* ns")
