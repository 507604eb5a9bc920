"""Sessions that are idle while the network fails, and buffers on NUMA nodes."""

import os
import select
import subprocess
import time
import uuid
from pathlib import Path

from harness import PATIENCE_S
from namespaces import Host, nets
from rails_test import MANAGEMENT, PUTS, RigTest
from traffic import total


class End:
    def __init__(self, test: RigTest, host: Host, *words: str) -> None:
        self.test, self.host, self.name = test, host, f"test-{uuid.uuid4().hex[:12]}"
        command = [*host.wrapper, os.environ["IDLE_PEER"], "--name", self.name, *words]
        self.process = test.enterContext(
            subprocess.Popen(
                command, env=test.env, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
            )
        )
        test.addCleanup(self.process.kill)
        self.address = self.hear()

    def say(self, line: str) -> None:
        assert self.process.stdin
        self.process.stdin.write(f"{line}\n".encode())

    def hear(self) -> str:
        assert self.process.stdout
        self.test.assertTrue(select.select([self.process.stdout], [], [], PATIENCE_S)[0])
        line: bytes = self.process.stdout.readline()
        return line.decode().strip()

    def wait_for_lanes(self, count: int) -> None:
        def has_them() -> bool:
            words = ["status", "--name", self.name]
            status = self.test.json_of("railyard", *words, wrapper=self.host.wrapper)
            return total(status, "lanes") == count

        self.test.wait_until(has_them, f"it has {count} lanes")


class Idle(RigTest):
    def connect(self, *words: str, discovery: int = MANAGEMENT) -> tuple[End, End]:
        acceptor = End(self, self.far, "--listen", f"{self.far.address(discovery)}:0", *words)
        connector = End(self, self.near, *words)
        acceptor.say("")
        connector.say(acceptor.address)
        self.assertEqual([acceptor.hear(), connector.hear()], ["up", "up"])
        return acceptor, connector

    def test_the_acceptor_speaks_first_during_a_cut(self) -> None:
        for discovery in (MANAGEMENT, 0):
            acceptor, connector = self.connect(
                "--net", nets(0), "--peer-timeout", "1m", "--keepalive", "100ms", discovery=discovery
            )
            time.sleep(0.5)  # until neither has anything to acknowledge
            self.rig.cut(0)
            acceptor.say("late")
            connector.wait_for_lanes(0)
            self.rig.restore(0)
            self.assertEqual(connector.hear(), "late")

    def test_it_outlives_the_network_of_discovery_with_no_lane(self) -> None:
        words = ["--net", nets(0, 1), "--peer-timeout", "2s", "--idle-timeout", "100ms"]
        acceptor, connector = self.connect(*words)
        acceptor.wait_for_lanes(0)
        self.rig.cut(MANAGEMENT)
        self.rig.cut(0)
        time.sleep(4)
        acceptor.say("still here")
        self.assertEqual(connector.hear(), "still here")


class Numa(RigTest):
    def test_a_buffer_leaves_by_the_nearer_rail_while_that_works(self) -> None:
        if len(list(Path("/sys/devices/system/node").glob("node[0-9]*"))) > 1:
            self.skipTest("the test's buffers might not be on NUMA node 0")
        packages = "".join(
            f'<object type="Package"><object type="NUMANode" os_index="{node}"/>'
            f'<object type="OSDev" name="eth{1 - node}" osdev_type="2"/></object>'
            for node in (0, 1)
        )
        file = self.scratch / "machine.xml"
        file.write_text(f'<topology><object type="Machine">{packages}</object></topology>')
        self.serve()
        (client,) = self.traffic(PUTS, more=["--topology-file", file])
        client.wait_for_bytes(self.nids[1])

        def keeps_to_it(_: object) -> bool:
            before = client.carried(self.nids[0])
            for _ in range(3):
                client.wait_for_bytes(self.nids[1])
            return client.carried(self.nids[0]) - before < PUTS.size

        client.wait_until(keeps_to_it, "the farther rail is idle")
        self.rig.cut(1)
        client.wait_for_bytes(self.nids[0])
        client.finish()

        self.rig.restore(1)
        (client,) = self.traffic(PUTS, more=["--topology-file", file, "--numa-range", 20])
        for _ in range(3):
            client.wait_for_bytes(self.nids[0])
        client.finish()
