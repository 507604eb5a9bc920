"""Where the host of a virtual machine has put two cores, as a cache line's time between them shows.

A core that sleeps may wake on another die, and every figure then changes severalfold. So the cores
are kept awake, and are let sleep only to draw another placement.
"""

import argparse
import math
import signal
import sys
import time
from contextlib import ExitStack
from statistics import median

from benchmarks import output_of, program, running

SAMPLES = 100
MOST_DRAWS = 100
LEAST_CONTRAST = 2.5
# It gives way at once, also to a worker that yields.
LOOP = "import os\nwhile True: os.sched_yield()"


class Cores:
    def __init__(self, stack: ExitStack, arguments: argparse.Namespace) -> None:
        self.bare = program(arguments, "bare")
        loop = ["chrt", "--idle", "0", sys.executable, "-c", LOOP]
        self.loops = [
            stack.enter_context(running("taskset", "--cpu-list", cpu, *loop))
            for cpu in arguments.cpus
        ]
        times = sorted(self.draw() for _ in range(SAMPLES))
        low, high = times[1], times[-5]
        self.border = math.sqrt(low * high) if high > LEAST_CONTRAST * low else math.inf
        groups: dict[str, list[float]] = {}
        for each in times:
            groups.setdefault(self.name_of(each), []).append(each)
        self.placements = {name: median(group) for name, group in groups.items()}  # in ns

    def line_ns(self) -> float:
        return 1e9 / float(output_of(self.bare, "line", 8, 0.003))

    def name_of(self, line_ns: float) -> str:
        if self.border == math.inf:
            return "fixed"
        return "close" if line_ns < self.border else "apart"

    def draw(self) -> float:
        for order in (signal.SIGSTOP, signal.SIGCONT):
            for loop in self.loops:
                loop.send_signal(order)
            time.sleep(0.01)
        return self.line_ns()

    def are(self, placement: str) -> bool:
        return self.name_of(self.line_ns()) == placement

    def seek(self, placement: str) -> bool:
        draws = (self.name_of(self.draw()) == placement for _ in range(MOST_DRAWS))
        return self.are(placement) or any(draws)
