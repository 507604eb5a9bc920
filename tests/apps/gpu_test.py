"""The programs with GPU memory, on the stand-in libcuda."""

import os
import re
from pathlib import Path
from typing import Any

from fabric import OPS, ModelTest
from harness import MIB, ProgramTest, Word
from traffic import FAULTS

TOOLS = Path(__file__).resolve().parents[2] / "tools"
KV_TRANSFER = "../examples/kv_transfer"
SIZES = (0, 1, 8192, 8193, MIB + 3)
ABSENT = "cuda:999"


def need_stand_in(case: ProgramTest) -> Path:
    if "CUDA_STAND_IN" not in os.environ:
        case.skipTest("the build found no cuda.h")
    return Path(os.environ["CUDA_STAND_IN"])


def story_of_example(memory: str, driver: str) -> str:
    return (
        r"\Adecode: aborted prompt 1, and gave its blocks to prompt 2\n"
        r"prefill: dropped prompt 1 at layer 20 \(bad_key\)\n"
        r"decode: prompt 3 failed \(peer_(lost|restarted)\), so waiting for the prefill server\n"
        rf"20000 of 20000 pages arrived intact in {memory} memory \(over {driver}\)\n\Z"
    )


def hide_gpus(case: ProgramTest) -> None:
    case.env.pop("LD_LIBRARY_PATH", None)
    case.env["CUDA_VISIBLE_DEVICES"] = ""


class OverShm(ModelTest):
    """Every test and operation. The subclasses have the other rails."""

    driver = net = "shm"
    counter = "ipc_bytes"
    mapping = "ipc"

    def setUp(self) -> None:
        need_stand_in(self)
        super().setUp()
        self.peer = self.daemon("--net", self.net, wrapper=self.on(1))

    def on(self, host: int, *more: Word) -> list[Word]:
        return super().on(host, *more) if self.model else []

    def move(self, test: str, op: str, sizes: tuple[int, ...], *more: Word) -> None:
        words = [test, "--op", op, "--size", ",".join(map(str, sizes)), *more]
        with self.subTest(" ".join(map(str, words))):
            rows = self.verify(self.peer.address, *words, "--depth", 2, "--iters", 5)
            messages = 10 if "--bidirectional" in more else 5
            self.assertEqual(
                [(row["size"], row["messages"]) for row in rows], [(n, messages) for n in sizes]
            )

    def gpu(self) -> Any:
        (gpu,) = self.status(self.peer)["gpus"]
        return gpu

    def test_transfers(self) -> None:
        self.assertEqual(self.status(self.peer)["gpus"], [])
        for op in OPS[2:]:
            self.move("bw", op, SIZES, "--mem", "cuda:0", "--bidirectional")
        gpu = self.gpu()
        # The daemon's own five puts and five gets, at the least.
        grown = {name for name in ("ipc_bytes", "staged_bytes") if gpu[name] >= 10 * MIB}
        self.assertEqual(grown, {self.counter} - {""}, gpu)
        self.assertEqual(gpu["name"], "cuda:0")

        text = self.succeeds("railyard", "status", "--name", self.peer.name)
        self.assertRegex(text, rf"\nGPU +PCI +STAGED +IPC\ncuda:0 +{gpu['pci']} +\d.*B +\d.*B\n")
        (nid,) = self.nids_of(self.peer)
        self.assertEqual(gpu["rails"], [{"nid": nid, "mapping": self.mapping}])
        self.assertRegex(text, rf"\nON RAIL +MAPPING\n{re.escape(nid)} +{self.mapping}\n")

    def test_messages(self) -> None:
        both_ways = ("--mem", "cuda:0", "--bidirectional")
        for op in OPS[:2]:
            self.move("bw", op, SIZES, *both_ways)
        self.move("lat", "send", (1, 8193), *both_ways)
        self.move("rate", "send", (1, 8192), "--burst", 3, *both_ways)

    def test_pages(self) -> None:
        for op in ("send", "put", "get"):
            self.move("pages", op, (1, 4096), "--pages", 101, "--mem", "cuda:0")

    def test_host_memory_at_one_end(self) -> None:
        for op, host in zip(OPS[2:], ("heap", "lib"), strict=True):
            ends = ("--mem", host, "--peer-mem", "cuda:1", "--bidirectional")
            self.move("bw", op, (1, MIB + 3), *ends)
        self.assertEqual(self.gpu()["name"], "cuda:1")


class OverTcp(OverShm):
    driver = "tcp"
    net = "tcp0(lo)"
    counter = "staged_bytes"
    mapping = "staged"


class OverEfa(OverShm):
    model = driver = "efa"
    net = "efa0(;ipif=lo)"
    counter = ""
    mapping = "dma-buf"


class OverMlx5(OverEfa):
    model = "mlx5"
    driver = "ib"
    net = "o2ib0"


class Alone(ProgramTest):
    def setUp(self) -> None:
        need_stand_in(self)
        super().setUp()

    def test_its_own_second_process(self) -> None:
        words = ("--op", "put", "--mem", "cuda:0", "--iters", 3, "--depth", 2, "--verify")
        row = self.json_of("railyard-perf", "bw", *words)
        self.assertEqual([row[fault] for fault in FAULTS], [0] * len(FAULTS))

    def test_a_peer_that_cannot_write_a_payload_says_why(self) -> None:
        # Its first copy overwrites the new buffer, and its second offers a payload.
        peer = self.daemon(wrapper=["env", "CUDA_STAND_IN_FAIL=cuMemcpyAsync:1:1"]).address
        words = ("lat", peer, "--op", "get", "--peer-mem", "cuda:0", "--verify")
        self.fails(1, f"{peer}: .*CUDA_ERROR_UNKNOWN", "railyard-perf", *words)

    def test_the_example(self) -> None:
        self.assertRegex(self.succeeds(KV_TRANSFER, "cuda:0"), story_of_example("cuda:0", "shm"))


class MissingGpu(ProgramTest):
    def assert_refused(self, device: str) -> None:
        peer = self.daemon().address
        for words, complaint in (
            (("--mem", device, "--peer-mem", "heap"), device),
            (("--peer-mem", device), rf"127\.0\.0\.1:\d+: .*{device}.*--peer-mem"),
            ((peer, "--op", "put", "--peer-mem", device), f"{peer}: .*{device}.*--peer-mem"),
        ):
            self.assertEqual(self.fails(1, complaint, "railyard-perf", "bw", *words), "")
        self.fails(1, device, KV_TRANSFER, device)

    def test_a_host_with_none(self) -> None:
        hide_gpus(self)
        self.assert_refused("cuda:0")

    def test_a_host_with_fewer(self) -> None:
        need_stand_in(self)
        self.assert_refused(ABSENT)


class HostMemory(ProgramTest):
    def test_the_example(self) -> None:
        self.assertRegex(self.succeeds(KV_TRANSFER), story_of_example("host", "shm"))

    def test_the_example_over_tcp(self) -> None:
        output = self.succeeds(KV_TRANSFER, "--net", "tcp0(lo)")
        self.assertRegex(output, story_of_example("host", "tcp"))
