"""railyard topo."""

from pathlib import Path

from harness import ProgramTest

MACHINE = """<topology version="2.0"><object type="Machine">
 <object type="Package" os_index="0">
  <object type="NUMANode" os_index="0" cpuset="0x0000000f"/>
  <object type="Bridge" bridge_type="0-1" bridge_pci="0000:[40-4f]">
   <object type="Bridge" bridge_type="1-1" pci_busid="0000:40:00.0">
    <object type="Bridge" bridge_type="1-1" pci_busid="0000:41:00.0">
     <object type="Bridge" bridge_type="1-1" pci_busid="0000:42:00.0">
      <object type="PCIDev" pci_busid="0000:43:00.0" pci_type="0207 [15b3:1021]">
       <object type="OSDev" name="ib0" osdev_type="2"/>
       <object type="OSDev" name="mlx5_0" osdev_type="3"/>
      </object>
     </object>
     <object type="Bridge" bridge_type="1-1" pci_busid="0000:42:01.0">
      <object type="PCIDev" pci_busid="0000:44:00.0" pci_type="0302 [10de:2330]">
       <info name="PCIDevice" value="H100"/>
      </object>
     </object>
    </object>
   </object>
  </object>
 </object>
 <object type="Package" os_index="1">
  <object type="NUMANode" os_index="1" cpuset="0x000000f0"/>
 </object>
 <object type="Bridge" bridge_type="0-1" bridge_pci="0001:[00-00]">
  <object type="PCIDev" pci_busid="0001:00:01.0" pci_type="0302 [10de:2330]"/>
  <object type="PCIDev" pci_busid="0001:00:02.0" pci_type="0200 [8086:1521]">
   <object type="OSDev" name="eth0" osdev_type="2"/>
  </object>
 </object>
</object></topology>"""

TREE = """\
Machine
|- Package 0
|  |- NUMA node 0  CPUs 0-3
|  `- Host bridge 0000:40
|     `- Switch 0000:41:00.0
|        |- RDMA NIC 0000:43:00.0 mlx5_0 ib0  [15b3:1021]
|        `- GPU 0 0000:44:00.0  H100  -> mlx5_0 (same switch)
|- Package 1
|  `- NUMA node 1  CPUs 4-7
`- Host bridge 0001:00
   |- GPU 1 0001:00:01.0  [10de:2330]  -> mlx5_0 (same machine)
   `- NIC 0001:00:02.0 eth0  [8086:1521]
"""


class Topo(ProgramTest):
    def file(self, xml: str) -> Path:
        path = self.scratch / "machine.xml"
        path.write_text(xml, encoding="utf-8")
        return path

    def drawing(self, xml: str) -> str:
        return self.succeeds("railyard", "topo", "--xml", self.file(xml))

    def gpus(self, *words: str) -> list[tuple[str, int, list[str]]]:
        result = self.json_of("railyard", "topo", "--xml", self.file(MACHINE), *words)
        return [(gpu["pci"], gpu["numa"], gpu["nics"]) for gpu in result["gpus"]]

    def test_the_tree(self) -> None:
        self.assertEqual(self.drawing(MACHINE), TREE)

    def test_json(self) -> None:
        nics = ["0000:43:00.0"]
        self.assertEqual(self.gpus(), [("0000:44:00.0", 0, nics), ("0001:00:01.0", -1, nics)])

    def test_a_choice_of_nics(self) -> None:
        self.assertEqual(self.gpus("--gpu-nics", "1=eth0")[1][2], ["0001:00:02.0"])
        words = ("railyard", "topo", "--xml", self.file(MACHINE), "--gpu-nics")
        self.fails(2, "no PCI NIC 'eth9'", *words, "1=eth9")
        self.fails(2, "is not GPU=NIC", *words, "eth0")

    def test_this_machine_needs_no_key(self) -> None:
        output, errors = self.finish(self.start("railyard", "topo"))
        self.assertRegex(output, r"^Machine\n(.*\n)*.*NUMA node \d")
        self.assertEqual(errors, "")
        self.assertEqual(list(self.scratch.iterdir()), [])

    def test_a_machine_that_hides_sysfs(self) -> None:
        wrapper = self.namespace("--mount", "mount -t tmpfs none /sys")
        result = self.json_of("railyard", "topo", wrapper=wrapper)
        self.assertEqual((result["gpus"], result["nics"]), ([], []))

    def test_missing_nics_are_pointed_out(self) -> None:
        no_driver = MACHINE.replace('osdev_type="3"', 'osdev_type="0"')
        self.assertIn("load the RDMA driver", self.drawing(no_driver))
        no_rdma = no_driver.replace("0207 [15b3:1021]", "0200 [8086:1521]")
        self.assertIn("has no RDMA NIC", self.drawing(no_rdma))
        no_nic = no_rdma.replace("0200 [", "0108 [").replace('osdev_type="2"', 'osdev_type="0"')
        self.assertRegex(self.drawing(no_nic), r"(?s)H100  -> no NIC.*This machine has no NIC")

    def test_names_cannot_steer_the_terminal(self) -> None:
        drawing = self.drawing(MACHINE.replace("mlx5_0", "a&#10;&#155;2J{}"))
        self.assertEqual(drawing.count("\n"), TREE.count("\n"))
        self.assertNotIn("\x9b", drawing)

    def test_bad_files(self) -> None:
        for xml, reason in (("", "is empty"), (MACHINE[:300], r"line \d+: malformed XML")):
            words = ("railyard", "topo", "--json", "--xml", self.file(xml))
            self.assertEqual(self.fails(1, f"machine.xml.*{reason}.*lstopo", *words), "")
        self.fails(1, "absent.xml.*No such file", "railyard", "topo", "--xml", "absent.xml")
        self.fails(2, "name is empty", "railyard", "topo", "--xml", "")
