"""tools/compare measures each kind of case, and draws its charts."""

import shutil
from pathlib import Path
from xml.etree import ElementTree

from harness import LONG_RUN_S
from scale_test import InPrivate

COMPARE = str(Path(__file__).resolve().parents[2] / "tools/compare")


class Comparison(InPrivate):
    longest_run_s = LONG_RUN_S

    def test_each_kind_of_case(self) -> None:
        if not (shutil.which("ucx_perftest") and shutil.which("fi_pingpong")):
            self.skipTest("UCX or libfabric is not installed")
        cases = ("shm-put", "tcp-lat", "sizes", "rings", "bulk")
        words = [word for case in cases for word in ("--case", case)]
        brief = ("--rounds", 1, "--seconds", "0.01", "--largest", 1)
        run = self.start(COMPARE, *words, *brief, "--build", self.programs.parent, "--svg=.")
        # It repeats every case for each placement of the cores, and waits for that to come about.
        output, _ = self.finish(run)
        figure = r" [\d.,e+]*[1-9][\d.,e+]* \S+ \|"
        for title, count in (("TCP, 8 B, one way", 4), ("shm, 8 B", 3), ("shm", 5), ("tcp", 5)):
            self.assertRegex(output, rf"\| {title} \|({figure}){{{count}}}")
        for name, drawn in (("latency", "libfabric"), ("bandwidth", "Bare")):
            chart = ElementTree.parse(next(self.scratch.glob(f"{name}-*.svg")))
            words_in_it = "".join(chart.getroot().itertext())
            self.assertRegex(words_in_it, rf"(?s){name}.*1 B.*Railyard.*UCX.*{drawn}")
