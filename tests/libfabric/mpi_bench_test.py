"""tools/mpi-bench measures every case."""

from pathlib import Path

from harness import LONG_RUN_S
from judge import JudgeTest

MPI_BENCH = str(Path(__file__).resolve().parents[2] / "tools/mpi-bench")


class Benchmark(JudgeTest):
    longest_run_s = LONG_RUN_S

    def test_each_size_is_measured_on_both_transports(self) -> None:
        self.fetched("mpich")
        del self.env["RAILYARD_KEY"]  # The benchmark uses none.
        brief = ("--rounds", 1, "--seconds", "0.001", "--build", self.programs.parent)
        output = self.succeeds(MPI_BENCH, *brief)
        rows = [line.split("|")[2:4] for line in output.splitlines() if "B |" in line]
        self.assertEqual([float(cell) > 0 for row in rows for cell in row], [True] * 24, output)
