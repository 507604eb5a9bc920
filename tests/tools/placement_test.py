"""tools/compare never gives a figure under the wrong placement of the cores."""

import itertools
import unittest
from unittest import mock

from cores import Placement, PlacementLostError

CLOSE_NS, APART_NS = 60, 260


class CloseCores(unittest.TestCase):
    def placement(self, *line_times: int) -> Placement:
        """The last time lasts for good. Each look at the clock takes a second."""
        times = itertools.chain(line_times, itertools.repeat(line_times[-1]))
        self.enterContext(mock.patch("cores.time", monotonic=itertools.count().__next__))
        return Placement(mock.Mock(line_ns=times.__next__, draw=times.__next__), "close", 0, 120)

    def test_a_run_in_which_they_moved_is_repeated(self) -> None:
        placement = self.placement(CLOSE_NS, APART_NS, APART_NS, CLOSE_NS)
        self.assertEqual(placement.run(iter(["moved", "kept"]).__next__), ("kept", CLOSE_NS))
        self.assertIn("60 ns", placement.summary())

    def test_there_is_no_figure_if_they_stay_apart(self) -> None:
        with self.assertRaises(PlacementLostError):
            self.placement(CLOSE_NS, APART_NS).run(lambda: "moved")
