"""The command line of tools/vnic, and the host that it makes."""

import json
import os
import signal
import subprocess
from pathlib import Path
from typing import Any

from harness import ProgramTest, Word

VNIC = os.environ["VNIC"]


class FabricTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.fabric = self.scratch / "fabric"

    def on(self, host: int, *options: Word) -> list[Word]:
        """A wrapper for a program."""
        return [VNIC, "--fabric", self.fabric, "--host", host, *options, "--"]

    def tool(self, host: int, *words: Word) -> "subprocess.Popen[str]":
        return self.start(VNIC, "--fabric", self.fabric, "--host", host, *words)

    def stats(self, host: int) -> Any:
        return json.loads(self.finish(self.tool(host, "--stats"))[0])


class Tool(FabricTest):
    def shell(self, script: str, *options: Word) -> str:
        return self.finish(self.tool(3, *options, "--", "sh", "-ec", script))[0]

    def test_the_command_takes_over_the_process(self) -> None:
        process = self.tool(0, "--device", "efa", "--", "sh", "-c", "echo $$; exit 7")
        self.assertEqual(self.finish(process, 7), (f"{process.pid}\n", ""))
        self.finish(self.tool(0, "--", "sh", "-c", "kill $$"), -signal.SIGTERM)

    def test_sysfs_leads_to_the_pci_device(self) -> None:
        script = """cd "$SYSFS_PATH/class/infiniband"
            for name in *; do
              echo $name $(basename $(readlink $name/device)) $(cd $name/device &&
                basename $(pwd -P) && cat vendor device numa_node)
            done"""
        self.assertEqual(
            self.shell(script, "--device", "efa:2"),
            "efa_0 0000:00:09.7 0000:00:09.7 0x1d0f 0xefa1 0\n"
            "efa_1 0000:00:0a.0 0000:00:0a.0 0x1d0f 0xefa1 0\n",
        )
        self.fabric = self.scratch / "other"
        options = "--device efa:2 --generation read --name a,rdmap0s9 --pci 10:1b.0,1:10:1b.0"
        self.assertEqual(
            self.shell(script, *options.split()),
            "a 0000:10:1b.0 0000:10:1b.0 0x1d0f 0xefa0 0\n"
            "rdmap0s9 0001:10:1b.0 0001:10:1b.0 0x1d0f 0xefa0 0\n",
        )

    def test_many_can_make_one_host_at_once(self) -> None:
        count = ["sh", "-c", 'ls "$SYSFS_PATH/class/infiniband" | wc -l']
        for process in [self.tool(1023, "--device", "efa:64", "--", *count) for _ in range(8)]:
            self.assertEqual(self.finish(process)[0], "64\n")
        self.assertEqual(os.listdir(self.fabric), ["host1023"])
        self.assertEqual(
            self.stats(1023)["efa_63"]["gid"], "fe80:0000:0000:0000:0076:03ff:feff:003f"
        )

    def test_a_cut_shows_in_the_statistics(self) -> None:
        self.shell("true", "--device", "efa:2")
        for action, expected in (("--cut", [False, True]), ("--restore", [False, False])):
            self.finish(self.tool(3, action, "efa_1"))
            self.assertEqual([device["cut"] for device in self.stats(3).values()], expected)

    def test_an_infiniband_port_has_an_interface(self) -> None:
        script = """ls /sys/class/net | grep -E '^(ib[0-9]|lo$)' | xargs
            cat /sys/class/net/ib1/address /sys/class/net/ib1/carrier; hostname -I"""
        report = self.shell(script, "--device", "mlx5:2")
        self.assertRegex(report, r"^ib0 ib1 lo\n.*:00:76:00:ff:fe:03:00:01\n1\n")
        self.assertIn("10.64.0.4 10.65.0.4", report)
        self.finish(self.tool(3, "--port-down", "mlx5_1"))
        self.assertEqual(self.shell("cat /sys/class/net/ib1/carrier"), "0\n")

    def test_mistakes_are_explained(self) -> None:
        self.shell("true", "--device", "efa")
        for words, complaint in {
            "--host 4 -- true": "a new host needs --device",
            "--host 4 --stats": "there is no host 4",
            "--host 65536 --stats": "from 0 to 65535",
            "--host 4 --device mlx4 -- true": "no device model 'mlx4'; use efa",
            "--host 4 --device efa:257 -- true": "from 1 to 256",
            "--host 4 --device efa:2 --name a -- true": "one item for each of the 2",
            "--host 4 --device mlx5:9 -- true": "from 1 to 8",
            "--host 2000 --device mlx5 -- true": "use a lower --host",
            "--host 4 --device mlx5 --max-ah 1 -- true": "not an option of mlx5",
            "--host 4 --device mlx5 --bond 2 -- true": "need --roce",
            "--host 4 --device mlx5 --mtu 1500 -- true": "1024, 2048 or 4096",
            "--no-xrc -- true": "not an option of efa",
            "--device mlx5 -- true": "exists with other hardware",
            "--cm-loss 101 -- true": "from 0 to 100",
            "--port-down efa_0": "use --cut",
            "--name ../a -- true": "letters, digits",
            "--pci 00:20.0 -- true": "such as 00:09.7",
            "--pci 0:9.7,00:09.7 -- true": "twice",
            "--generation 4 -- true": "use send, read or write",
            "--max-ah 8 -- true": "exists with other hardware",
            "--switch 0,1 -- true": "one value, or one for each of the 1",
            "--absent efa_1 -- true": "the host does not have",
            "--cut efa_0 --for 1": "only with --pause",
            "--seed": "--seed takes a number",
            "--cut efa_1": "no device 'efa_1'; it has efa_0",
            "--stats -- true": "either a command",
            "--": "either a command",
            "--fast -- true": "no option '--fast'",
        }.items():
            with self.subTest(words):
                self.assertIn(complaint, self.finish(self.tool(3, *words.split()), 125)[1])
        self.assertIn("cannot run", self.finish(self.tool(3, "--", self.scratch / "none"), 127)[1])

    def test_it_compiles_a_model_when_it_is_given_none(self) -> None:
        del self.env["VNIC_MODEL"]
        model = self.shell('test -c /dev/infiniband/uverbs0; echo "$VNIC_MODEL"', "--device", "efa")
        self.assertEqual(Path(model.strip()).parent.parent.name, "vnic")
