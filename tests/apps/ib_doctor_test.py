"""railyard doctor on the kernel's Soft-RoCE, in the guest of tools/vmrun, whose devices and huge
pages are ours to break."""

import subprocess
from pathlib import Path

from doctor import UNPRIVILEGED, DoctorTest


def shell(command: str) -> None:
    subprocess.run(["sh", "-ec", command], check=True)


class InTheGuest(DoctorTest):
    def change(self, command: str, undo: str) -> None:
        self.addCleanup(shell, undo)
        shell(command)

    def test_roce_ports(self) -> None:
        self.change(
            "ip link add r9a mtu 1500 type veth peer name r9b; ip link set r9a up;"
            "ip link set r9b up; ip address add 10.9.0.1/24 dev r9a;"
            "rdma link add rxe9a type rxe netdev r9a; rdma link add rxe9b type rxe netdev r9b",
            "rdma link delete rxe9a; rdma link delete rxe9b; ip link delete r9a",
        )
        peer = self.daemon("--net", "o2ib0(rxe0b)").address
        net = "o2ib0(rxe0a),o2ib9(rxe9a,rxe9b)"
        self.examine(peer, "--net", net, "--connect-timeout", "1m", status=1)
        self.finds("gids", "ok", "rxe0a:1.*RoCE v2")
        self.finds("gids", "failure", "^rxe9b:1: no GID holds an IP address.*dev r9b")
        self.finds("mtu", "warning", "^rxe9a:1: 1024, where other ports have 4096.*r9a mtu")
        self.assertEqual(self.states()["10.0.0.1@o2ib", "10.0.0.2@o2ib"], "ok")

    def test_what_a_user_is_refused(self) -> None:
        (file,) = (
            f"/dev/infiniband/{one.name}"
            for one in Path("/sys/class/infiniband_verbs").glob("uverbs*")
            if (one / "ibdev").read_text().strip() == "rxe1a"
        )
        files = f"{file} /dev/infiniband/rdma_cm"
        self.change(f"chmod 0 {files}", f"chmod 666 {files}")
        self.examine(status=1, wrapper=["prlimit", "--memlock=65536", *UNPRIVILEGED])
        self.finds("devices", "warning", "^rxe1a: .*uverbs.*Permission denied.*chmod")
        self.finds("devices", "warning", "rdma_cm: Permission denied")
        self.finds("locked-memory", "failure", "limit is 64 KiB")

    def test_the_advice_on_huge_pages_is_enough(self) -> None:
        pages = Path("/proc/sys/vm/nr_hugepages")
        self.change(f"echo 0 >{pages}", f"echo {pages.read_text().strip()} >{pages}")
        net = ("--net", "o2ib0(rxe0b)")
        self.examine(*net, eal="-l 0 --in-memory", status=1)
        fix = self.finds("huge-pages", "failure", "none are reserved")["fix"]
        pages.write_text(fix.split("`")[1].removeprefix("sudo sysctl vm.nr_hugepages="))

        self.change(
            f"cd {self.scratch}; mkdir huge; mount -t hugetlbfs -o mode=555 none huge",
            f"umount {self.scratch}/huge",
        )
        self.examine(*net, eal="-l 0 --huge-dir huge", status=1, wrapper=UNPRIVILEGED)
        self.finds("huge-pages", "failure", "cannot write to 'huge'.*--in-memory")

        daemon = self.daemon("-l", 0, "--in-memory", "--no-pci", "--", *net)
        own = ("--name", daemon.name, "--net", "o2ib0(rxe0a)", "--connect-timeout", "1m")
        self.examine(daemon.address, *own)
        self.finds("huge-pages", "ok", "uses them")
        self.assertEqual(list(self.states().values()), ["ok"])
