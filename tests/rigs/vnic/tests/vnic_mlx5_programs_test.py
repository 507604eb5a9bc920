"""Other people's programs on the mlx5 model. Each end is in a network namespace of its own."""

import signal
import subprocess
from typing import Any

from harness import MIB, Word
from vnic_programs_test import NamespaceTest

SERVER_IP = "10.64.0.2"
HELD = ("qps", "rc_qps", "xrc_send_qps", "xrc_recv_qps", "srqs", "cqs", "mrs", "cm_ids")
PACKAGES = {"ibv": "ibverbs-utils", "ib": "perftest", "ucx": "ucx-utils"}


class Mlx5(NamespaceTest):
    def launch(self, host: int, command: str, *options: Word) -> "subprocess.Popen[str]":
        program, *words = command.split()
        self.need(program, PACKAGES.get(program.split("_")[0], "rdmacm-utils"))
        place = [*self.rig.hosts[host].wrapper, *self.on(host, "--device", "mlx5", *options)]
        return self.start(program, *words, wrapper=place)

    def device(self, host: int) -> Any:
        return self.stats(host)["mlx5_0"]

    def serve(self, command: str) -> "subprocess.Popen[str]":
        """Returns once it listens, by TCP or by rdma_cm."""
        self.succeeds("true", wrapper=self.on(1, "--device", "mlx5"))
        server = self.launch(1, command)
        self.wait_until(
            lambda: (
                server.poll() is not None
                or self.rig.hosts[1].run("ss -Hltn")
                or self.device(1)["listeners"]
            ),
            "the server listens",
        )
        return server

    def exchange(self, server: str, client: str = "") -> tuple[Any, Any]:
        """Returns the counters of the client's device and of the server's."""
        serving = self.serve(server)
        self.finish(self.launch(0, client or f"{server} {self.rig.hosts[1].address(0)}"))
        self.finish(serving)
        devices = self.device(0), self.device(1)
        for device in devices:
            self.assertLessEqual(set(device["errors"]), {"5"}, "only flushes")
        return devices

    def test_ibv_rc_pingpong(self) -> None:
        for device in self.exchange("ibv_rc_pingpong -c -s 100000 -n 200"):
            self.assertEqual((device["receives"], device["bytes"]), (200, 200 * 100_000))
            self.assertEqual([path["source"] for path in device["paths"]], ["manual"])

    def test_ibv_rc_pingpong_with_events_and_small_messages(self) -> None:
        for device in self.exchange("ibv_rc_pingpong -e -N -s 20 -n 200"):
            self.assertEqual(device["scattered_to_cqe"], 200)
            self.assertGreater(device["events"], 0)
            self.assertGreater(device["blueflames"], 0)

    def test_ibv_srq_pingpong(self) -> None:
        for device in self.exchange("ibv_srq_pingpong -c -q 8 -n 2000"):
            self.assertGreaterEqual(device["receives"], 2000)
            self.assertEqual(device["qps_peak"], 8)

    def test_ibv_xsrq_pingpong(self) -> None:
        for device in self.exchange("ibv_xsrq_pingpong -n 300"):
            self.assertEqual((device["sends"], device["receives"]), (300, 300))

    def test_rping(self) -> None:
        words = "-V -C 100 -S 5000"
        client, server = self.exchange(f"rping -s {words}", f"rping -c {words} -a {SERVER_IP}")
        self.assertEqual((server["reads"], server["writes"]), (100, 100))
        path = {"source": "resolved", "sidr": False, "dlid": server["lid"], "slid": 4, "sl": 0}
        self.assertEqual(client["paths"], [path])

    def test_a_process_that_is_killed_disconnects_and_gives_everything_back(self) -> None:
        server = self.serve("rping -s")
        client = self.launch(0, f"rping -c -a {SERVER_IP}")
        self.wait_until(lambda: self.device(1)["writes"], "they exchange data")
        self.assertEqual([self.device(0)[name] for name in ("rc_qps", "cqs", "cm_ids")], [1, 1, 1])
        client.kill()
        self.finish(client, -signal.SIGKILL)
        self.assertIn("DISCONNECT EVENT", server.communicate(timeout=60)[1])
        device = self.device(0)
        self.assertEqual([name for name in HELD if device[name]], [])

    def test_udaddy(self) -> None:
        client, server = self.exchange("udaddy -c 3 -C 20", f"udaddy -c 3 -C 20 -s {SERVER_IP}")
        self.assertEqual(client["sidr_requests"], 3)
        self.assertEqual((client["receives"], server["receives"]), (60, 60))

    def test_ib_send_bw_on_xrc_past_the_wrap(self) -> None:
        client, server = self.exchange("ib_send_bw -F -c XRC -s 64 -n 70000 -N")
        self.assertEqual((client["sends"], server["receives"]), (70_000, 70_000))

    def test_ib_write_bw_on_xrc(self) -> None:
        client = self.exchange(f"ib_write_bw -F -c XRC -s {MIB} -n 100")[0]
        self.assertEqual((client["writes"], client["bytes"]), (100, 100 * MIB))

    def test_ib_read_bw_by_rdma_cm(self) -> None:
        command = f"ib_read_bw -F -R -s {MIB} -n 100"
        client = self.exchange(command, f"{command} {SERVER_IP}")[0]
        self.assertEqual(client["reads"], 100)
        self.assertGreater(client["cm_requests"], 0)

    def ucx(self, words: str) -> tuple[Any, Any]:
        self.env["UCX_TLS"] = "rc_mlx5,ud_verbs"  # the second only makes the connection
        return self.exchange("ucx_perftest", f"ucx_perftest {self.rig.hosts[1].address(0)} {words}")

    def test_ucx_sends_on_queues_that_it_has_taken_over(self) -> None:
        client, server = self.ucx("-t tag_bw -s 8 -n 70000 -w 0")
        self.assertGreaterEqual(client["inline_sends"], 70_000)
        self.assertGreaterEqual(server["scattered_to_cqe"], 70_000)

    def test_ucx_reads(self) -> None:
        self.assertGreaterEqual(self.ucx(f"-t tag_bw -s {MIB} -n 50 -w 0")[1]["bytes"], 50 * MIB)
