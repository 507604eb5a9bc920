"""Runs other people's programs on the provider, each in a network namespace of its own."""

import contextlib
import functools
import re
import subprocess
from collections import Counter
from pathlib import Path

from harness import ProgramTest, Word
from namespaces import Host, UnavailableError

FETCH_JUDGES = Path(__file__).resolve().parents[2] / "tools/lib/fetch-judges"
# What an endpoint logs of each of its rails as it closes.
RAIL = re.compile(r"rail \S+ \((\w+)\) sent (\d+) bytes, received (\d+), and had (\d+) failovers")
# An MPI looks up the name of its host, and the namespace has no name server.
AS_LOCALHOST = ["unshare", "--uts", "sh", "-ec", 'hostname localhost; exec "$@"', "sh"]
# A rank would otherwise outlive a launcher that is killed.
MORTAL = ["setpriv", "--pdeathsig=KILL"]


@functools.cache
def judges() -> Path:
    """tools/check fills the folder beforehand, since a test cannot reach the network."""
    return Path(subprocess.check_output([FETCH_JUDGES, "--where"], text=True).strip())


def failovers_in(log: str) -> int:
    return sum(int(failovers) for *_, failovers in RAIL.findall(log))


class JudgeTest(ProgramTest):
    net = "shm"
    driver = "shm"

    def setUp(self) -> None:
        super().setUp()
        self.stack = self.enterContext(contextlib.ExitStack())
        try:
            self.host = self.make_host()
        except UnavailableError as reason:
            self.skipTest(str(reason))
        self.env |= {
            "RAILYARD_KEY": "the key of the judges",
            "RAILYARD_NET": self.net,
            "FI_LOG_LEVEL": "info",
            "FI_LOG_SUBSYS": "ep_ctrl",
            "HWLOC_COMPONENTS": "-gl,-opencl",  # They would look for displays.
            "TMPDIR": str(self.scratch),
        }

    def make_host(self) -> Host:
        host = Host.first(self.stack, 1)
        host.ip("link set lo up")
        return host

    def fetched(self, part: str) -> Path:
        if not (judges() / part / "complete").exists():
            self.skipTest(f"tools/lib/fetch-judges has not fetched {part}")
        return judges() / part

    def launch(self, program: Word, *words: Word) -> "subprocess.Popen[str]":
        return self.start(str(program), *words, wrapper=[*self.host.wrapper, *AS_LOCALHOST])

    def assert_carried(self, log: str, least: int) -> None:
        """The rails under test have moved this many bytes, and no others have moved any."""
        moved = Counter[str]()
        for driver, sent, received, _ in RAIL.findall(log):
            moved[driver] += int(sent) + int(received)
        self.assertGreaterEqual(moved[self.driver], least, log[-2000:])
        self.assertEqual(moved.total(), moved[self.driver], moved)
