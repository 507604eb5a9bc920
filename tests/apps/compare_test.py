"""tools/compare measures each kind of case, and draws its charts."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

from harness import LONG_RUN_S
from scale_test import InPrivate

COMPARE = str(Path(__file__).resolve().parents[2] / "tools/compare")
FIGURE = r" [\d.,e+]*[1-9][\d.,e+-]* \S+ \|"


class Comparison(InPrivate):
    longest_run_s = LONG_RUN_S

    def compare(self, words: str) -> str:
        """With the system's UCX and libfabric, so that nothing is fetched."""
        tools = shutil.which("ucx_perftest") and shutil.which("fi_pingpong")
        if not (tools and Path("/usr/include/ucp").exists()):
            self.skipTest("UCX or libfabric is not installed")
        brief = ("--rounds", 1, "--seconds", "0.01", "--rivals", "/usr")
        run = self.start(COMPARE, *words.split(), *brief, "--build", self.programs.parent)
        output: str = self.finish(run)[0]
        return output

    def assert_figures(self, output: str, title: str, count: int) -> None:
        self.assertRegex(output, rf"\| {title} \|({FIGURE}){{{count}}}")

    def test_each_kind_of_case(self) -> None:
        rows = "shm-lat shm-burst shm-call shm-put tag-lat tag-crowd tcp-lat tcp-1m"
        output = self.compare(f"--case {rows} behind rings bulk --long-put 1M --cores any")
        self.assertRegex(
            output, r"\| Railyard \| UCX .* \| ucx_perftest .* \| libfabric .* \| Bare"
        )
        for title, count in (
            ("shm, 8 B, one way", 5),
            ("shm, 8 B, bursts of 32", 3),
            ("shm, 8 B calls", 3),
            ("shm, 8 B put", 1),
            ("shm, 8 B tagged, one way", 5),
            ("shm, 8 B tagged, among 100,000", 3),
            ("TCP, 8 B, one way", 6),
            ("TCP, 1 MiB", 3),
            ("shm, 8 B", 3),
            ("shm", 5),
            ("tcp", 5),
        ):
            self.assert_figures(output, title, count)
        self.assertRegex(output, r"\| shm, 8 B put \|.* x \| 1 x `ucp_put_bw` \| (yes|no) \|")
        self.assertRegex(output, r"\| tcp \|.* ms \|.* ms \|.* x \| 0.1 x \| (yes|no) \|")

    def test_sizes_are_drawn_for_each_placement_of_the_cores(self) -> None:
        output = self.compare("--case sizes-bw sizes-lat --sizes 1 100K --svg .")
        for size in ("1 B", "100 KiB"):
            self.assert_figures(output, size, 4)
        for name in ("latency", "bandwidth"):
            chart = ElementTree.parse(next(self.scratch.glob(f"{name}-*.svg")))
            words_in_it = "".join(chart.getroot().itertext())
            self.assertRegex(words_in_it, rf"(?s){name}.*100 KiB.*Railyard.*UCX.*Bare")
