"""The bundle's test of two hosts, between the two ends of the rails in the guest of tools/vmrun."""

from bundle_pair_test import PairTest
from gpu_test import hide_gpus
from ib_doctor_test import shell


class OnSoftRoce(PairTest):
    longest_run_s = 1500  # It takes 440 s in a guest that has the machine to itself.
    address = "127.0.0.1"
    near = ("env", "RAILYARD_NET=o2ib0(rxe0a),o2ib1(rxe1a)")
    far = ("env", "RAILYARD_NET=o2ib0(rxe0b),o2ib1(rxe1b)")

    def test_with_no_provider_but_the_bundles(self) -> None:
        hide_gpus(self)
        shell("mount -t tmpfs none /etc/libibverbs.d")
        self.addCleanup(shell, "umount /etc/libibverbs.d")
        report = self.in_two_terminals(0)
        self.assert_verified(report, "host memory", ["10.0.0.1@o2ib", "10.1.0.1@o2ib1"])
        self.assert_drilled(report)
        self.assert_has(report, "^  /sys/class/infiniband/rxe0a/ports/1/link_layer:Ethernet$")
