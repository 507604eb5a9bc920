"""Where the host of a virtual machine has put two cores, as a cache line's time between them shows.

A core that sleeps may wake on another die, and every figure then changes severalfold. So the cores
are kept awake, and are let sleep only to draw another placement.
"""

import argparse
import math
import signal
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack
from statistics import median
from typing import TypeVar

from benchmarks import program, running
from contestants import best_methods

SAMPLES = 60
LEAST_CONTRAST = 2.5
# For one placement, so that a host that seldom offers it cannot prolong the comparison.
MOST_SECONDS_LOST = 90
# It gives way at once, also to a worker that yields.
LOOP = "import os\nwhile True: os.sched_yield()"

T = TypeVar("T")


class PlacementLostError(Exception):
    """The host would not keep the cores in a placement for long enough."""


class Cores:
    def __init__(self, stack: ExitStack, arguments: argparse.Namespace) -> None:
        self.bare = program(arguments, "bare")
        loop = ["chrt", "--idle", "0", sys.executable, "-c", LOOP]
        self.loops = [
            stack.enter_context(running("taskset", "--cpu-list", cpu, *loop))
            for cpu in arguments.cpus
        ]

    def line_ns(self) -> float:
        return 1e9 / best_methods(self.bare, "line", 8, 0.002)[0].messages_per_s

    def draw(self) -> float:
        for order in (signal.SIGSTOP, signal.SIGCONT):
            for loop in self.loops:
                loop.send_signal(order)
            time.sleep(0.01)
        return self.line_ns()

    def placements(self) -> list["Placement"]:
        """Close and apart, or only one if the cores do not move."""
        times = sorted(self.draw() for _ in range(SAMPLES))
        low, high = times[1], times[-4]
        if high < LEAST_CONTRAST * low:
            # They may yet move, and a run that they spoil is then repeated.
            margin, usual = math.sqrt(LEAST_CONTRAST), median(times)
            return [Placement(self, "fixed", usual / margin, usual * margin)]
        border = math.sqrt(low * high)
        return [Placement(self, "close", 0, border), Placement(self, "apart", border)]


class Placement:
    """A range of times for a cache line, within which runs are made."""

    def __init__(self, cores: Cores, name: str, low_ns: float = 0, high_ns: float = math.inf):
        self.cores, self.name, self.low_ns, self.high_ns = cores, name, low_ns, high_ns
        self.seconds_lost = 0.0
        self.is_kept = False
        self.times_ns: list[float] = []

    def holds(self, line_ns: float) -> bool:
        return self.low_ns <= line_ns < self.high_ns

    def seek(self) -> bool:
        start = time.monotonic()
        found = self.holds(self.cores.line_ns())
        while not found and self.seconds_lost + time.monotonic() - start < MOST_SECONDS_LOST:
            found = self.holds(self.cores.draw())
        self.seconds_lost += time.monotonic() - start
        return found

    def run(self, run_once: Callable[[], T]) -> tuple[T, float]:
        """With a line's time just after it. It is repeated if the cores moved meanwhile."""
        while self.seconds_lost < MOST_SECONDS_LOST and (self.is_kept or self.seek()):
            start = time.monotonic()
            result = run_once()
            line_ns = self.cores.line_ns()
            self.is_kept = self.holds(line_ns)
            if self.is_kept:
                self.times_ns.append(line_ns)
                return result, line_ns
            self.seconds_lost += time.monotonic() - start
        raise PlacementLostError

    def summary(self) -> str:
        return f"Cores {self.name}: a cache line took {median(self.times_ns):.0f} ns."
