"""Several lanes on one pair of rails."""

from typing import Any

from fabric import ModelTest
from harness import MIB, Word
from namespaces import nets
from rails_test import PUTS, RigTest
from traffic import Load, Traffic


def wait_for_busy_lanes(client: Traffic, nid: str, count: int) -> None:
    def are_busy(status: Any) -> bool:
        lanes = [lane for lane in status["lanes"] if lane["local_nid"] == nid]
        return len(lanes) == count and all(lane["tx_bytes"] > MIB for lane in lanes)

    client.wait_until(are_busy, f"{count} lanes from {nid} carry traffic")


class Lanes(RigTest):
    def test_the_setting_of_either_side_counts_and_else_the_lower(self) -> None:
        self.serve(net="tcp0(eth0;lanes=4),tcp1(eth1)")
        for ours, counts in (
            ("tcp0(eth0),tcp1(eth1;lanes=3)", (4, 3)),
            ("tcp0(eth0;lanes=2),tcp1(eth1)", (2, 1)),
        ):
            (client,) = self.traffic(PUTS, net=ours)
            for nid, count in zip(self.nids, counts, strict=True):
                wait_for_busy_lanes(client, nid, count)
            client.finish()

    def test_they_fail_over_and_come_back_together(self) -> None:
        self.serve(net="tcp0(eth0;lanes=4),tcp1(eth1;lanes=4)")
        (client,) = self.traffic(PUTS, net=nets(0, 1))
        wait_for_busy_lanes(client, self.nids[0], 4)
        self.rig.cut(0)
        client.wait_for_bytes(self.nids[1])
        client.wait_until(lambda status: len(status["lanes"]) == 4, "the cut lanes close")
        self.rig.restore(0)
        wait_for_busy_lanes(client, self.nids[0], 4)
        client.finish()

    def test_a_number_out_of_range_is_refused(self) -> None:
        for lanes in (0, 17):
            self.fails(2, "lanes on tcp.*1 to 16", "railyardd", "--net", f"tcp(lo;lanes={lanes})")


class FastLink(ModelTest):
    model = "mlx5"

    def hardware(self) -> list[Word]:
        return ["--speed", "ndr"]

    def test_only_a_busy_session_gets_a_second_lane(self) -> None:
        peer = self.daemon("--net", "o2ib0", wrapper=self.on(1)).address
        for load, count in ((Load("rate", "call", 200, 1), 1), (Load("bw", "put", 8 * MIB, 4), 2)):
            client = Traffic(self, load, peer, "--net", "o2ib0", wrapper=self.on(0))
            client.wait_for_bytes()
            wait_for_busy_lanes(client, client.status()["rails"][0]["nid"], count)
            client.finish()
