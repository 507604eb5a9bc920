"""The programs over the ib driver, on mlx5 devices that tools/vnic models."""

from fabric import LOADS, OPS, ModelTest
from harness import Word

# Past the 16 bits of the queues' counters.
MANY = 70_001


class RcDirect(ModelTest):
    """The subclasses have the other queue pairs, and the other way to them."""

    model = "mlx5"
    driver = "ib"
    net = "o2ib0(;qp=rc)"

    def test_every_operation(self) -> None:
        daemon = self.daemon("--net", self.net, wrapper=self.on(1))
        for op in OPS:
            with self.subTest(op):
                self.verify_every_size(daemon.address, op)
        self.verify_the_other_forms(daemon.address)
        self.assertGreater(min(self.total(0, "reads"), self.total(0, "writes")), 0)

    def test_counters_wrap(self) -> None:
        peer = self.daemon("--net", self.net, wrapper=self.on(1)).address
        self.verify(peer, "rate", "--op", "put", "--size", 8, "--iters", MANY)
        self.verify(peer, "rate", "--size", 4200, "--iters", MANY)  # no two share a frame
        self.assertGreater(min(self.total(0, "writes"), self.total(0, "sends")), 1 << 16)

    def test_one_device_and_then_all_are_cut_with_tcp_left(self) -> None:
        self.devices = 2
        self.cut_one_and_then_all(LOADS)

    def test_one_port_and_then_all_go_down(self) -> None:
        self.devices = 2
        self.cut_one_and_then_all(LOADS[2:], "--port-down", "--port-up")


class RcVerbs(RcDirect):
    net = "o2ib0(;qp=rc;path=verbs)"


class XrcDirect(RcDirect):
    net = "o2ib0(;qp=xrc)"


class XrcVerbs(RcDirect):
    net = "o2ib0(;qp=xrc;path=verbs)"


class WithoutIp(RcDirect):
    net = "o2ib0"

    def hardware(self) -> list[Word]:
        return ["--no-ip"]


class Mixtures(ModelTest):
    model = "mlx5"
    driver = "ib"
    net = "o2ib0"

    def test_a_port_with_no_address_and_one_with(self) -> None:
        daemon = self.daemon("--net", self.net, wrapper=self.on(1, "--no-ip"))
        (nid,) = self.nids_of(daemon)
        self.assertRegex(nid, r"^fe80::.*@o2ib$")
        self.verify(daemon.address, "bw", "--op", "get", "--size", "1M", "--iters", 2)
        self.assertEqual(self.total(0, "cm_requests") + self.total(1, "cm_requests"), 0)

    def test_xrc_at_one_end_only(self) -> None:
        peer = self.daemon("--net", self.net, wrapper=self.on(1, "--no-xrc")).address
        self.verify(peer, "lat", "--iters", 10, net="o2ib0(;qp=xrc)")
