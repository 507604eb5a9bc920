"""The programs over the efa driver, on hosts that tools/vnic models."""

import contextlib
import json
import os

from fabric import LOADS, OPS, ModelTest
from harness import MIB, Word
from namespaces import Rig, UnavailableError
from traffic import USABLE, Load, Traffic

# On loopback every host has the same address, and so the same small NIDs.
EFA = "efa0(;ipif=lo)"
NIDS = ["0.1.0.79@efa", "0.1.0.80@efa"]
LARGE = "efa0(;nid=large)"


class EfaTest(ModelTest):
    model = driver = "efa"
    net = EFA
    generation = "read"

    def setUp(self) -> None:
        super().setUp()
        if self.generation == "write":  # rdma-core 44 cannot
            if not os.environ.get("CURRENT_RDMA_CORE"):
                self.skipTest("CURRENT_RDMA_CORE names no installation of a current rdma-core")
            self.env["LD_LIBRARY_PATH"] = os.environ["CURRENT_RDMA_CORE"] + "/lib"

    def hardware(self) -> list[Word]:
        return ["--generation", self.generation]


class VerifiedByRead(EfaTest):
    """Every operation. The subclasses have other devices, and more of them."""

    def moved_by(self, op: str) -> set[str]:
        """Who moves the bytes of a large operation, and how, beyond sending."""
        if op in ("send", "call") or self.generation == "send":
            return set()
        if op == "get":
            return {"client reads"}
        # Each batch of writes is read back.
        return {"client writes", "client reads"} if self.generation == "write" else {"server reads"}

    def copies(self) -> dict[str, int]:
        return {
            f"{name} {counter}": self.total(host, counter)
            for host, name in enumerate(("client", "server"))
            for counter in ("reads", "writes")
        }

    def test_every_operation(self) -> None:
        peer = self.daemon("--net", EFA, wrapper=self.on(1)).address
        self.verify_the_other_forms(peer)
        for op in OPS:
            with self.subTest(op):
                before = self.copies()
                self.verify_every_size(peer, op)
                now = self.copies()
                grown = {name for name in now if now[name] > before[name]}
                self.assertEqual(grown, self.moved_by(op))
        self.assertGreater(self.total(0, "reordered") + self.total(1, "reordered"), 0)


class VerifiedByReadOnFour(VerifiedByRead):
    devices = 4


class VerifiedByFrames(VerifiedByRead):
    generation = "send"


class VerifiedByFramesOnFour(VerifiedByFrames):
    devices = 4


class VerifiedByWrite(VerifiedByRead):
    generation = "write"


class VerifiedByWriteOnFour(VerifiedByWrite):
    devices = 4


class Mixtures(EfaTest):
    def test_the_first_part_and_a_later_one_use_frames(self) -> None:
        self.generation = "write"
        peer = self.daemon("--net", EFA, wrapper=self.on(1)).address
        self.generation = "read"
        for op in OPS[2:]:
            self.verify(peer, "bw", "--op", op, "--size", MIB, "--iters", 2)
        self.assertGreater(min(self.total(0, "sends"), self.total(1, "sends")), 2 * MIB // 8900)
        for host in (0, 1):
            self.assertNotIn("18", json.loads(self.control(host, "--stats"))["efa_0"]["errors"])

    def test_a_device_that_ignores_qkeys_keeps_its_rdma(self) -> None:
        daemon = self.daemon("--net", EFA, wrapper=self.on(1, "--ignore-qkeys"))
        self.verify(daemon.address, "bw", "--op", "get", "--size", MIB, "--iters", 20)
        self.assertGreaterEqual(self.total(0, "reads"), 20)

    def test_devices_are_found_by_default_whatever_their_names(self) -> None:
        self.devices = 2
        host = self.on(1, "--name", "rdmap16s27,rdmap32s27", "--pci", "10:1b.0,20:1b.0")
        rails = self.status(self.daemon(wrapper=host))["rails"]
        found = {rail["device"]: rail["nid"] for rail in rails if rail["driver"] == "efa"}
        self.assertEqual(set(found), {"rdmap16s27", "rdmap32s27"})
        self.assertRegex(found["rdmap32s27"], r"^\d+\.\d+\.32\.216@efa$")

    def test_two_devices_with_one_small_nid(self) -> None:
        self.devices = 2
        host = self.on(1, "--pci", "0000:00:09.7,0001:00:09.7")
        daemon = self.daemon("--net", EFA, wrapper=host)
        small, large = self.nids_of(daemon)
        self.assertEqual(small, NIDS[0])
        self.assertIn(":", large)
        daemon.process.terminate()
        self.assertRegex(self.finish(daemon.process)[1], "efa_1 gets a large NID: .* of efa_0")
        words = ("--listen", "127.0.0.1:0", "--net", "efa(;nid=small)")
        insisting = self.start("railyardd", *words, wrapper=host)
        self.assertRegex(self.finish(insisting, 2)[1], "efa_1 can have no small NID.*nid=large")

    def test_too_many_registrations(self) -> None:
        host = self.on(0, "--max-mr", 2)
        run = self.start("railyard-perf", "bw", "--op", "put", "--net", EFA, wrapper=host)
        self.assertRegex(self.finish(run, 1)[1], "holds 2 registrations.*pages.*huge pages")


class CutsByRead(EfaTest):
    devices = 4
    loads: tuple[Load, ...] = LOADS

    def test_one_device_and_then_all_with_tcp_left(self) -> None:
        self.cut_one_and_then_all(self.loads)


class CutsByWrite(CutsByRead):
    generation = "write"
    loads = (Load("bw", "put", MIB + 3, 2), Load("pages", "put", 4096, 2, pages=255))


class CutsByFrames(CutsByRead):
    generation = "send"
    loads = (Load("bw", "get", MIB + 3, 2),)


class OnlyEfa(EfaTest):
    def test_a_cut_of_the_only_device_is_waited_out(self) -> None:
        nets = ("--net", LARGE, "--peer-timeout", "1m")
        (nid,) = self.nids_of(self.daemon(*nets, wrapper=self.on(1)))
        client = Traffic(self, Load("bw", "put", MIB + 3, 2), nid, *nets, wrapper=self.on(0))
        client.wait_for_bytes()
        (own,) = (rail["nid"] for rail in client.status()["rails"])
        self.control(1, "--cut", "efa_0")
        client.wait_for_path(own, ["failed"])
        self.control(1, "--restore", "efa_0")
        client.wait_for_path(own, USABLE)
        client.wait_for_bytes()
        client.finish()

    def test_a_closed_security_group_is_named(self) -> None:
        peer = self.daemon("--net", EFA, wrapper=self.on(1)).address
        self.control(1, "--cut", "efa_0")
        self.fails_on(self.on(0), "security group must allow", "ping", peer, "--net", EFA)


class SmallNids(EfaTest):
    devices = 2

    def test_eight_nodes_share_a_hosts_nids(self) -> None:
        daemons = [self.daemon("--net", EFA, wrapper=self.on(1)) for _ in range(8)]
        for index, daemon in enumerate(daemons):
            self.assertEqual(self.nids_of(daemon), NIDS)
            peer = (f"{NIDS[index % 2]}:{daemon.address.split(':')[1]}", "--net", EFA)
            found = self.json_of("railyard", "discover", *peer, wrapper=self.on(0))
            self.assertEqual(found["name"], daemon.name)
            answer = self.json_of("railyard", "ping", *peer, wrapper=self.on(0))
            self.assertEqual((answer["received"], answer["driver"]), (3, "efa"))


class Namespaces(EfaTest):
    def setUp(self) -> None:
        super().setUp()
        try:
            self.rig = Rig(self.enterContext(contextlib.ExitStack()), links=1)
        except UnavailableError as reason:
            self.skipTest(str(reason))
        self.near = [*self.rig.near.wrapper, *self.on(0)]
        self.far = [*self.rig.far.wrapper, *self.on(1)]

    def address(self, near: str, far: str) -> None:
        for host, address in zip(self.rig.hosts, (near, far), strict=True):
            # An interface that comes first and has no default route is not the primary one.
            host.ip(
                "address flush dev eth0",
                "address add 192.0.2.1/32 dev lo",
                f"address add {address}/16 dev eth0",
                "route add default dev eth0",
            )

    def test_a_small_nid_needs_no_name_server(self) -> None:
        self.address("172.86.5.9", "172.86.23.4")
        self.daemon("--listen", "0.0.0.0", "--net", "efa0", wrapper=self.far)
        answer = self.json_of("railyard", "ping", "23.4.0.79@efa", wrapper=self.near)
        self.assertEqual((answer["received"], answer["peer_nid"]), (3, "23.4.0.79@efa"))
        missing = "no such rail: the node at 172.86.23.4:7988 has 23.4.0.79@efa, and not 23.4.0.80@"
        self.fails_on(self.near, missing, "ping", "23.4.0.80@efa")

    def test_a_peer_outside_the_16_is_reached_by_its_host_address(self) -> None:
        self.address("172.86.5.9", "10.9.23.4")
        self.daemon("--listen", "0.0.0.0", "--net", "efa0", wrapper=self.far)
        nowhere = r"23.4.0.79@efa leads nowhere.*172.86.23.4.*172.86.0.0/16.*host address"
        self.fails_on(self.near, nowhere, "ping", "23.4.0.79@efa", "--connect-timeout", "200ms")
        answer = self.json_of("railyard", "ping", "10.9.23.4", wrapper=self.near)
        self.assertEqual((answer["received"], answer["peer_nid"]), (3, "23.4.0.79@efa"))

    def test_a_large_nid_needs_no_tcp(self) -> None:
        for host in self.rig.hosts:
            host.ip("link set eth0 down")
        daemon = self.daemon("--net", LARGE, wrapper=self.far)
        self.rig.far.ip("link set lo down")
        self.rig.near.ip("link set lo down")
        words = ("status", "--name", daemon.name)
        (rail,) = self.json_of("railyard", *words, wrapper=self.far)["rails"]
        answer = self.json_of("railyard", "ping", rail["nid"], wrapper=self.near)
        self.assertEqual((answer["received"], answer["peer_nid"]), (3, rail["nid"]))


class LargeNids(EfaTest):
    def test_the_key_is_proved_and_every_rail_found(self) -> None:
        self.devices = 2
        nids = self.nids_of(self.daemon("--net", LARGE, wrapper=self.on(1)))
        words = ("bw", "--op", "get", "--size", 16 * MIB, "--iters", 2)
        (row,) = self.verify(nids[1], *words, net=LARGE)
        self.assertEqual(len(row["rails"]), 2)
        other = self.scratch / "other-key"
        other.write_text("another cluster's key, which is long enough")
        other.chmod(0o600)
        self.fails_on(self.on(0), "key", "ping", nids[0], "--net", LARGE, "--key-file", other)

    def test_errors(self) -> None:
        daemon = self.daemon("--net", LARGE, wrapper=self.on(1))
        (nid,) = self.nids_of(daemon)
        self.fails(2, "remove the port", "railyard", "ping", f"{nid}:7988")
        self.fails_on(self.on(0), "no rail on efa", "ping", nid, "--net", "shm")
        self.stop(daemon.process)
        gone = "exited, and its large NID can change"
        self.fails_on(self.on(0), gone, "ping", nid, "--net", LARGE)
