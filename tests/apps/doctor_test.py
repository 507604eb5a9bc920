"""railyard doctor, on faults that a rig can make for real."""

import contextlib
import os
import socket
import sys
from collections import Counter
from pathlib import Path

from doctor import UNPRIVILEGED, DoctorTest
from fabric import ModelTest
from gpu_test import hide_gpus, need_stand_in
from harness import Word
from namespaces import Rig, UnavailableError, nets

CPUS = sorted(os.sched_getaffinity(0))
FORBID_ATTACH = [sys.executable, str(Path(__file__).resolve().parents[1] / "rigs/forbid_attach.py")]
NO_RDMA = ("--net", "shm,tcp0(lo)")
# A case with a dead pair waits this long. The others wait for answers, however slow the machine.
BRIEF = ("--connect-timeout", "3s")
PATIENT = ("--connect-timeout", "1m")
FAR_NIC = f"""<topology><object type="Machine">
  <object type="Package"><object type="NUMANode" os_index="0" cpuset="{"0xffffffff," * 31}0xffffffff"/>
  </object>
  <object type="Package">
    <object type="NUMANode" os_index="1"/><object type="OSDev" name="lo" osdev_type="2"/>
  </object>
</object></topology>"""


class ThisMachine(DoctorTest):
    def setUp(self) -> None:
        super().setUp()
        hide_gpus(self)
        # libibverbs then finds no device, whatever the machine has.
        self.env["SYSFS_PATH"] = str(self.scratch / "sys")

    def test_with_no_rdma_it_is_healthy_and_nothing_is_changed(self) -> None:
        self.env["RUNTIME_DIRECTORY"] = str(self.scratch)
        self.assertEqual(self.examine()["failures"], 0)
        self.finds("key", "ok", f"none yet.*{self.scratch}/config/railyard/key")
        self.finds("node", "ok", "0@shm")
        for check in ("huge-pages", "locked-memory", "ports", "subnet-manager", "gids", "mtu"):
            self.finds(check, "not_applicable")
        self.assertEqual(list(self.scratch.iterdir()), [])

    def test_a_dpdk_port_is_left_to_its_owner(self) -> None:
        eal = "--no-huge --no-pci -m 256 --vdev net_null0"
        self.examine("--net", "dpdk0(net_null0;ip=192.0.2.1/24),tcp0(lo)", eal=eal)
        self.finds("node", "warning", "net_null0.*was not tried.*--each-rail")

    def test_key_files(self) -> None:
        key = self.scratch / "key"
        self.examine("--key-file", key, status=1)
        self.finds("key", "failure", "No such file.*copy it")
        self.finds("node", "ok")
        key.write_text("short\n")
        self.env["RAILYARD_KEY_FILE"] = str(key)
        self.examine(status=1)
        self.finds("key", "failure", "5 bytes.*openssl rand")
        key.write_text("long enough to be a secret\n")
        key.chmod(0o644)
        self.examine()
        self.finds("key", "warning", "other users can read.*chmod")
        key.chmod(0)
        self.examine(status=1, wrapper=UNPRIVILEGED)
        self.finds("key", "failure", "Permission denied")

    def test_a_bad_configuration_is_a_finding_and_bad_usage_is_not(self) -> None:
        (self.scratch / "node.yaml").write_text("workers: 1\npeer-timeuot: 5s\n")
        self.examine("--config", "node.yaml", status=1)
        self.finds("config", "failure", "node.yaml:2.*peer-timeout")
        self.finds("node", "ok")
        self.fails(2, "workers", "railyard", "doctor", "--workers", "many")
        self.fails(2, "PEER", "railyard", "doctor", "1@nonsense")
        self.env["RAILYARD_IDLE"] = "spinn"
        self.examine(status=1)
        self.finds("config", "failure", "RAILYARD_IDLE.*'spin'")
        self.finds("node", "ok")

    def test_it_explains_a_node_that_cannot_start(self) -> None:
        self.examine("--net", "o2ib0(mlx5_99)", status=1)
        self.finds("node", "failure", "no InfiniBand or RoCE device 'mlx5_99'")
        self.examine(eal="--no-huge --bogus", status=1)
        self.finds("node", "failure", "EAL did not start")
        self.examine("--net", "o2ib0(mlx5_99)", eal=f"--lcores (0-3)@{CPUS[0]}", status=1)
        self.finds("lcores", "warning", f"worker 0, .*worker 3: take turns on CPU {CPUS[0]}")

    def test_too_little_memory_for_a_dpdk_port(self) -> None:
        words = ("--net", "dpdk0(net_null0;ip=192.0.2.1/24)", "--workers", "4")
        self.examine(*words, eal="--vdev net_null0 -m 32", status=1)
        advice = self.finds("eal-memory", "failure")["fix"].split("`")[1]
        self.examine(*words, eal=f"--vdev net_null0 {advice}")

    def test_more_huge_pages_than_any_machine_has(self) -> None:
        self.examine(eal=f"-l {CPUS[0]} --in-memory -m 1000000000", status=1)
        self.finds("huge-pages", "failure", "--no-huge")
        self.finds("node", "ok")

    def test_a_nic_on_another_numa_node(self) -> None:
        (self.scratch / "machine.xml").write_text(FAR_NIC)
        self.examine(*NO_RDMA, "--topology-file", "machine.xml")
        self.finds("lcores", "warning", "on NUMA node 0, far.*move it to NUMA node 1, beside lo")

    def test_hyperthreads(self) -> None:
        if len(CPUS) < 2:
            self.skipTest("needs two CPUs")
        (self.scratch / "threads").write_text(f"{CPUS[0]},{CPUS[1]}\n")
        lists = (f"/sys/devices/system/cpu/cpu{n}/topology/thread_siblings_list" for n in CPUS[:2])
        wrapper = self.namespace("--mount", ";".join(f"mount --bind threads {to}" for to in lists))
        self.examine(eal=f"--no-huge --lcores 0@{CPUS[0]},1@{CPUS[1]}", wrapper=wrapper)
        self.finds("lcores", "warning", "worker 0, worker 1: .*hyperthreads")

    def test_beside_the_running_node_that_the_configuration_describes(self) -> None:
        eal = ("--no-huge", "--no-pci", "--no-shconf", "--lcores", f"(0,1)@{CPUS[0]}", "--")
        daemon = self.daemon(*eal)
        port = daemon.address.split(":")[1]
        own = f"listen: {daemon.address}\nnet: tcp0(lo;port={port})\n"
        self.env["RAILYARD_METRICS"] = daemon.address  # which the trial node could not have either
        (self.scratch / "node.yaml").write_text(own)
        self.examine("--config", "node.yaml", "--name", daemon.name)
        self.finds("lcores", "warning", "take turns")
        self.assertNotIn("in use", str(self.report))
        self.examine("--config", "node.yaml")
        self.finds("node", "warning", "the port is in use")

    def test_seccomp(self) -> None:
        self.examine(wrapper=[*FORBID_ATTACH, "refuse"])
        self.finds("attach", "warning", "seccomp|Yama")
        peer = self.daemon(*NO_RDMA).address
        self.examine(peer, *PATIENT, status=1, wrapper=[*FORBID_ATTACH, "kill"])
        self.finds("attach", "failure", "killed.*attach=off")
        self.assertEqual(self.states()["0@shm", "0@shm"], "skipped")
        off = ("--net", "shm(;attach=off),tcp0(lo)")
        self.examine(peer, *PATIENT, *off, wrapper=[*FORBID_ATTACH, "kill"])
        self.assertEqual(self.states()["0@shm", "0@shm"], "ok")

    def test_the_text_fits_a_terminal_and_the_peer_counts_no_fault(self) -> None:
        daemon = self.daemon()
        text = self.succeeds("railyard", "doctor", daemon.address, "--name", daemon.name, *PATIENT)
        self.assertRegex(text, r"(?m)^0@shm +[\d.]+ [um]s +\.$")
        self.assertRegex(text, r"(?m)^127.0.0.1@tcp +\. +[\d.]+ [um]s$")
        self.assertLessEqual(max(map(len, text.splitlines())), 80)
        self.assertNotIn("\x1b", text)
        self.assertEqual(self.status(daemon)["workers"][0]["unhandled_messages"], 0)

    def test_a_peer_that_is_absent_or_has_another_key(self) -> None:
        unheard = self.enterContext(socket.socket())
        unheard.bind(("127.0.0.1", 0))
        self.examine(f"127.0.0.1:{unheard.getsockname()[1]}", *PATIENT, status=1)
        self.finds("peer", "failure", "cannot reach.*--listen")
        (self.scratch / "key").write_text("not the key of the daemon")
        self.examine(self.daemon().address, *PATIENT, "--key-file", "key", status=1)
        self.finds("peer", "failure", "key.*; .*same key")


class OnMlx5(DoctorTest, ModelTest):
    model = "mlx5"
    devices = 2

    def test_ports_that_go_down(self) -> None:
        self.examine(wrapper=self.on(0))
        self.finds("subnet-manager", "ok", "mlx5_0:1, mlx5_1:1: .*LID 1")
        self.finds("mtu", "ok", "4096")
        self.control(0, "--port-down", "mlx5_1")
        self.examine(wrapper=self.on(0))
        self.finds("ports", "warning", "^mlx5_1:1: down: polling.*cable")
        self.examine("--net", "o2ib0(mlx5_0,ib1)", status=1, wrapper=self.on(0))
        self.finds("ports", "failure", "^mlx5_1:1: down")

    def test_the_locked_memory_limit(self) -> None:
        self.examine(status=1, wrapper=[*self.on(0), "prlimit", "--memlock=65536", *UNPRIVILEGED])
        self.finds("locked-memory", "failure", "limit is 64 KiB.*41.32 MiB.*ulimit -l unlimited")

    def test_a_device_that_no_provider_knows(self) -> None:
        self.control(0, "--device", "mlx5:2", "--", "true")
        hardware = self.scratch / "fabric/host0/sys/class/infiniband/mlx5_1/device"
        (hardware / "modalias").write_text("pci:v0000FFFEd0000FFFE\n")
        self.examine(wrapper=self.on(0))
        self.finds("devices", "ok", "^mlx5_0: ")
        self.finds("devices", "warning", "mlx5_1: .*no provider.*ibverbs-providers")

    def test_gpudirect(self) -> None:
        need_stand_in(self)
        self.examine(wrapper=self.on(0))
        self.finds("gpudirect", "ok", "cuda:0, cuda:1: .* by dma-buf")
        self.assertNotIn("there is no GPU", str(self.report))
        self.env["CUDA_STAND_IN_DMA_BUF"] = "0"
        self.examine(wrapper=self.on(0))
        self.finds("gpudirect", "ok", "by peermem")
        self.env["CUDA_STAND_IN_FAIL"] = "nic_map:0:100"
        self.examine("--gpu-memory", "direct", status=1, wrapper=self.on(0))
        self.finds("gpudirect", "failure", "no NIC maps.*Bad address.*nvidia-peermem")

    def test_every_pair_with_no_fallback(self) -> None:
        peer = self.daemon(wrapper=self.on(1)).address
        self.control(1, "--cut", "mlx5_1")
        self.examine(peer, *BRIEF, status=1, wrapper=self.on(0))
        states = self.states()
        for ours in ("10.64.0.1@o2ib", "10.65.0.1@o2ib"):
            self.assertEqual(states[ours, "10.64.0.2@o2ib"], "ok")
            self.assertEqual(states[ours, "10.65.0.2@o2ib"], "unreachable")
            self.assertEqual(states[ours, "0@shm"], "other_net")


class OnEfa(DoctorTest, ModelTest):
    model = "efa"
    devices = 2

    def test_every_pair(self) -> None:
        peer = self.daemon("--net", "efa", wrapper=self.on(1)).address
        self.examine(peer, "--net", "efa", *PATIENT, wrapper=self.on(0))
        self.finds("devices", "ok", "efa_0, efa_1")
        self.assertEqual(list(self.states().values()), ["ok"] * 4)


class BetweenHosts(DoctorTest):
    def setUp(self) -> None:
        super().setUp()
        try:
            self.rig = Rig(self.enterContext(contextlib.ExitStack()), links=4)
        except UnavailableError as reason:
            self.skipTest(str(reason))
        self.near, self.far = self.rig.hosts

    def examine_far(self, ours: Word, theirs: Word) -> None:
        listen = f"{self.far.address(0)}:0"
        peer = self.daemon("--listen", listen, "--net", theirs, wrapper=self.far.wrapper).address
        self.examine(peer, "--net", ours, *BRIEF, status=1, wrapper=self.near.wrapper)

    def test_a_black_hole_is_told_from_a_cut_and_from_a_link_that_is_down(self) -> None:
        self.rig.cut(1, "full-size")
        self.rig.cut(2)
        self.near.ip("link set eth3 down")
        self.examine_far(f"shm,{nets(0, 1, 2, 3)}", f"shm,{nets(0, 1, 2, 3)}")
        states = self.states()
        self.assertEqual(
            [states[self.near.nid(link), self.far.nid(link)] for link in range(4)],
            ["ok", "stalls", "unreachable", "down"],
        )
        self.assertEqual(states["0@shm", "0@shm"], "no_route")
        self.finds("peer", "failure", f"{self.far.nid(1)}: .*full-size.*same MTU")
        self.finds("ports", "failure", "ip link set eth3 up")

    def test_32_by_32_with_dead_pairs(self) -> None:
        addresses = [[f"10.0.0.{first + n}" for n in range(32)] for first in (100, 200)]
        for host, own in zip(self.rig.hosts, addresses, strict=True):
            host.ip(*(f"address add {address}/24 dev eth0" for address in own))
        self.far.nft("add rule netdev rig eth0 ip saddr 10.0.0.128/30 drop")
        self.examine_far(*(f"tcp0({','.join(own)})" for own in addresses))
        self.assertEqual(Counter(self.states().values()), {"ok": 28 * 32, "unreachable": 4 * 32})
        blamed = self.finds("peer", "failure", "no answer")["subjects"]
        self.assertEqual(blamed, [f"from {address}@tcp" for address in addresses[0][28:]])
