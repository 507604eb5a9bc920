"""mpi4py's own tests, on two ranks of MPICH."""

import re

from harness import LONG_RUN_S, MIB, Word
from judge import MORTAL, JudgeTest


class Mpi4pyTest(JudgeTest):
    longest_run_s = LONG_RUN_S

    def run_suite(self, least_cases: int, *selection: str) -> None:
        programs = self.fetched("mpich") / "bin"
        suite: list[Word] = [programs / "python", "-B", self.fetched("mpi4py") / "main.py"]
        # Without the second, ranks on one host would use MPICH's own shared memory.
        self.env |= {"MPIR_CVAR_CH4_NETMOD": "ofi", "MPIR_CVAR_NOLOCAL": "1"}
        job = self.launch(programs / "mpiexec", "-n", 2, *MORTAL, *suite, *selection)
        log = self.finish(job)[1]
        counts = [int(count) for count in re.findall(r"Ran (\d+) tests", log)]
        self.assertEqual([count >= least_cases for count in counts], [True, True], log[-2000:])
        self.assert_carried(log, MIB)


class PointToPoint(Mpi4pyTest):
    def test_on_shm(self) -> None:
        self.run_suite(177, "-i", "test_p2p")


class Everything(Mpi4pyTest):
    def test_on_shm(self) -> None:
        # MPICH 5.0's MPI_Dist_graph_create probes for any source, and may then receive from
        # another. So this case also fails now and then on libfabric's own tcp and shm.
        racy = "*.TestTopoWorld*.testDistgraphcomm"
        self.run_suite(2077, "-e", "test_spawn", "-e", "test_dynproc", "-x", racy)
