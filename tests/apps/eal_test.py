"""The programs with good and bad EAL arguments, and a large node with none."""

import os

from efa_test import EFA, EfaTest
from gpu_test import need_stand_in
from harness import ProgramTest
from traffic import Load, Traffic

CPU = min(os.sched_getaffinity(0))


class Arguments(ProgramTest):
    def test_each_leaves_the_other_defaults(self) -> None:
        for words, workers in (
            ("-m 32 -- --workers 4", 4),
            (f"-l {CPU} --", 1),
            ("--log-level=4 --no-pci --no-pci --", 1),
        ):
            with self.subTest(words):
                status = self.status(self.daemon(*words.split()))
                self.assertEqual((len(status["workers"]), status["huge_pages"]), (workers, False))

    def test_a_mistake_gets_its_own_advice_and_no_usage(self) -> None:
        for eal, advice in (
            ("--in-memory --no-huge", "--in-memory needs huge pages, and --no-huge .*; remove one"),
            ("--no-hug3", "did you mean '--no-huge'"),
            ("--listen 127.0.0.1", "own options go after '--'"),
            ("-l 0 stray", "'stray' is not an EAL argument"),
            ("-l", "-l has no value"),
            ("-l 1023", "cannot run on CPU 1023; choose lcores among"),
            ("-m 4G", "plain number of MiB"),
            ("-m 2000000000", "the machine has .*; give fewer"),
            ("--no-pci=yes", "takes no value"),
            ("--file-prefix a/b", "is not a name"),
            ("--log-level help", "would print its help"),
            ("--hel", "would print its help"),
            # EAL itself refuses these.
            ("--lcores 0@x", "lcore.*; correct its arguments"),
            ("-n 0", "channel.*; correct its arguments"),
            ("--vfio-intr x", "vfio.*; correct its arguments"),
        ):
            with self.subTest(eal):
                self.assertEqual(self.fails(2, advice, "railyardd", *eal.split(), "--"), "")

    def test_missing_huge_pages_are_blamed_on_what_asked_for_them(self) -> None:
        advice = "--huge-dir calls for huge pages, so reserve them .*, or add --no-huge"
        self.env["RUNTIME_DIRECTORY"] = str(self.scratch)
        self.fails(1, advice, "railyardd", "--huge-dir", self.scratch, "--")


class LargeNode(EfaTest):
    devices = 32

    def test_eight_workers_use_every_rail_with_no_eal_argument(self) -> None:
        need_stand_in(self)
        self.env["CUDA_STAND_IN_GPUS"] = "8"
        patient = ("--net", EFA, "--peer-timeout", "1m", "--connect-timeout", "1m")
        daemon = self.daemon(*patient, "--workers", 8, wrapper=self.on(1))
        bulk = Load("bw", "put", 256 << 10, 2)  # Small messages would open only two lanes.
        for worker in range(8):
            words = ("--peer-worker", worker, "--peer-mem", f"cuda:{worker}", *patient)
            client = Traffic(self, bulk, daemon.address, *words, wrapper=self.on(0))

            def has_every_rail(index: int = worker) -> bool:
                lanes = self.status(daemon)["lanes"]
                nids = {lane["local_nid"] for lane in lanes if lane["worker"] == index}
                return len(nids) == self.devices

            client.wait_beside(has_every_rail, "the worker has a lane on every rail")
            client.wait_for_bytes()
            client.finish()
        self.assertEqual(len(self.status(daemon)["gpus"]), 8)
