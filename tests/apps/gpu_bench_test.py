"""tools/gpu-bench measures every case, or says that it was skipped."""

from gpu_test import TOOLS, hide_gpus, need_stand_in
from harness import LONG_RUN_S, ProgramTest


class Benchmark(ProgramTest):
    longest_run_s = LONG_RUN_S

    def table(self, *cases: str) -> list[list[str]]:
        words = [word for case in cases for word in ("--case", case)]
        brief = ("--pages", 100, "--rounds", 1, "--seconds", "0.001", "--programs", self.programs)
        output = self.succeeds(str(TOOLS / "gpu-bench"), *words, *brief)
        lines = output.split("\n\n")[0].splitlines()[2:]
        return [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]

    def assert_measured(self, rows: list[list[str]], count: int) -> None:
        self.assertEqual([float(row[1].split()[0]) > 0 for row in rows], [True] * count)

    def test_with_no_gpu(self) -> None:
        hide_gpus(self)
        rows = self.table("pages", "ipc", "staging")
        self.assert_measured(rows[:-2], 8)
        self.assertEqual(
            [row[:2] for row in rows[-2:]], [["ipc", "skipped"], ["staging", "skipped"]]
        )

    def test_with_one(self) -> None:
        need_stand_in(self)
        self.assert_measured(self.table("ipc", "staging"), 6)
