"""libfabric's own tests, under libfabric 2: each that asks only for what the provider offers."""

import functools
import re
import subprocess
from collections.abc import Callable
from pathlib import Path

from judge import JudgeTest

LOOPBACK = "127.0.0.1"
ALONE = [
    f"getinfo_test -s {LOOPBACK} {LOOPBACK}",
    f"av_test -e rdm -n 1 -g {LOOPBACK} -s {LOOPBACK}",
    "dom_test -n 2",
    "eq_test",
    "cq_test",
    "mr_test",
    "cntr_test",
    "setopt_test",
]
FEW = [
    "rdm_tagged_peek",
    "multi_recv -e rdm -I 5",
    "rma_bw -e rdm -o writedata -I 5 -S 65536 -v",
    "rdm_atomic -I 5 -o all -v",
]
# -U asks for delivery completion.
EITHER_WAY = [
    "rdm",
    "flood -e rdm -v -T 1",
    "rdm_multi_client -C 3 -I 5",
    "rdm_atomic -I 5 -o all",
    *(f"rdm_{test} -I 5 -v" for test in ("pingpong", "bw", "tagged_pingpong", "tagged_bw")),
    *(f"rma_bw -e rdm -I 5 -v -o {op}" for op in ("write", "read", "writedata")),
    *(f"rma_pingpong -e rdm -I 5 -o {op}" for op in ("write", "writedata")),
]
OTHERS = [
    "av_xfer -e rdm",
    "recv_cancel -e rdm -V",
    "unexpected_msg -e rdm -I 10 -v",
    "unmap_mem -e rdm -I 5",
    "rdm_cntr_pingpong -I 5",
    "rdm_multi_client -C 3 -I 5 -R",
    *(f"cq_data -e rdm -o {op}" for op in ("senddata", "writedata")),
    *(f"inject_test -v -A {flag}{n}" for flag in ("inject", "inj_complete") for n in ("", " -N")),
    *(f"multi_ep -e rdm -v {how}" for how in ("-A", "-Q", "-A -Q", "--threading completion")),
    *(test + way for test in EITHER_WAY for way in ("", " -U")),
]


class FabtestsTest(JudgeTest):
    def run_one(self, test: str, *more: str) -> "subprocess.Popen[str]":
        name, *words = test.split()
        return self.launch(self.fetched("fabtests") / f"fi_{name}", "-p", "railyard", *words, *more)

    def is_listening(self) -> bool:
        sockets = Path(f"/proc/{self.host.pid}/net/tcp").read_text().splitlines()
        return any(socket.split()[3] == "0A" for socket in sockets)

    def run_alone(self, test: str) -> None:
        self.finish(self.run_one(test))

    def run_together(self, test: str, *clients: list[str]) -> None:
        server = self.run_one(test, "-s", LOOPBACK)
        self.wait_until(lambda: self.is_listening() or server.poll(), "the server listens")
        others = [self.run_one(test, "-s", LOOPBACK, *words) for words in clients]
        self.assert_carried("".join(self.finish(each)[1] for each in (*others, server)), 1)

    def run_pair(self, test: str) -> None:
        self.run_together(test, [LOOPBACK])

    @classmethod
    def add_cases(cls, run: Callable[..., None], tests: list[str]) -> None:
        for test in tests:
            setattr(cls, re.sub(r"\W+", "_", f"test {test}"), functools.partialmethod(run, test))


class Few(FabtestsTest):
    pass


class OnShm(FabtestsTest):
    def test_loopback(self) -> None:
        self.assert_carried(self.finish(self.run_one("loopback"))[1], 1)

    def test_multinode_msg(self) -> None:
        self.run_together("multinode -n 3 -I 5 -x msg", [], [])

    def test_multinode_rma(self) -> None:
        self.run_together("multinode -n 3 -I 5 -x rma", [], [])


class OnTcp(OnShm):
    net = "tcp0(lo)"
    driver = "tcp"


Few.add_cases(FabtestsTest.run_pair, FEW)
OnShm.add_cases(FabtestsTest.run_alone, ALONE)
OnShm.add_cases(FabtestsTest.run_pair, FEW + OTHERS)
