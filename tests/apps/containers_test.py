"""Nodes of one host in separate PID, mount and network namespaces, as containers are."""

import contextlib
import subprocess
from collections.abc import Sequence

from harness import ProgramTest, Word
from namespaces import Rig, UnavailableError

# Like a container's runtime, it passes the request to stop on to process 1.
OWN_PIDS = ["unshare", "--map-root-user", "--pid", "--fork", "--kill-child=TERM", "--mount-proc"]


class Containers(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        trial = subprocess.run([*OWN_PIDS, "true"], capture_output=True, text=True, check=False)
        if trial.returncode != 0:
            self.skipTest(trial.stderr.strip())
        self.own_mounts = self.namespace("--mount", "mount -t tmpfs none /dev/shm")

    def drivers_between(
        self, server: Sequence[Word], client: Sequence[Word], listen: str = "127.0.0.1"
    ) -> set[str]:
        """Moves verified data in every way."""
        daemon = self.start("railyardd", "--listen", f"{listen}:0", wrapper=server)
        address = self.ready_address(daemon)
        drivers = set()
        for op, memory in [("send", "heap"), ("put", "heap"), ("get", "heap"), ("put", "lib")]:
            words: list[Word] = ["--op", op, "--mem", memory, "--size", "3M", "--iters", 3]
            row = self.json_of("railyard-perf", "bw", address, *words, "--verify", wrapper=client)
            drivers |= {rail["driver"] for rail in row["rails"]}
        return drivers

    def test_separate_mounts_still_share_memory(self) -> None:
        self.assertEqual(self.drivers_between(self.own_mounts, self.own_mounts), {"shm"})

    def test_two_processes_numbered_1_still_share_memory(self) -> None:
        self.assertEqual(self.drivers_between(OWN_PIDS, OWN_PIDS), {"shm"})

    def test_a_process_that_sees_its_peer_but_is_not_seen(self) -> None:
        self.assertEqual(self.drivers_between(OWN_PIDS, []), {"shm"})

    def test_separate_in_everything_they_use_tcp(self) -> None:
        try:
            near, far = Rig(self.enterContext(contextlib.ExitStack()), links=1).hosts
        except UnavailableError as reason:
            self.skipTest(str(reason))
        server, client = ([*host.wrapper, *OWN_PIDS, *self.own_mounts] for host in (far, near))
        self.assertEqual(self.drivers_between(server, client, far.address(0)), {"tcp"})
