"""Wildcards, names and link-local addresses, on hosts that are network namespaces."""

import contextlib
import json
import subprocess
from collections.abc import Sequence

from harness import ProgramTest, Word
from namespaces import Host, UnavailableError


class HostTest(ProgramTest):
    def setUp(self) -> None:
        super().setUp()
        self.stack = self.enterContext(contextlib.ExitStack())
        try:
            self.near = Host.first(self.stack, 1)
        except UnavailableError as reason:
            self.skipTest(str(reason))
        self.far = self.near.another(self.stack, 2)
        for host in (self.near, self.far):
            host.ip("link set lo up")

    def cable(self, near: str, far: str, *addresses: str) -> None:
        """`addresses` are the near end's and then the far end's. The kernel adds none."""
        self.near.ip(f"link add name {near} type veth peer name {far} netns {self.far.pid}")
        ends = [(self.near, near), (self.far, far)]
        for (host, name), address in zip(ends, addresses, strict=False):
            host.ip(f"address add {address} dev {name} {'nodad' if ':' in address else ''}")
        for host, name in ends:
            host.ip(f"link set dev {name} addrgenmode none", f"link set dev {name} up")
        for host, name in ends:
            host.wait_for_carrier(name)

    def start_and_stop(self, *words: Word, wrapper: Sequence[Word]) -> tuple[str, str]:
        """Returns the host that the daemon gives out, and its log."""
        process = self.start("railyardd", *words, wrapper=wrapper)
        address = self.ready_address(process)
        process.terminate()
        return address.rsplit(":", 1)[0], self.finish(process)[1]


class Wildcards(HostTest):
    def setUp(self) -> None:
        super().setUp()
        for number, name in enumerate(["docker0", "cni0", "virbr0", "br-0123456789ab"]):
            self.cable(name, f"guest{number}", f"172.{17 + number}.0.1/16")
        self.near.ip(
            "link add dead up type veth peer unplugged",
            "address add 10.7.0.1/24 dev dead",
            "link add private up type bridge",
            "address add 10.8.0.1/24 dev private",
        )

    def given_out(self, listen: str) -> tuple[str, bool]:
        host, log = self.start_and_stop("--listen", listen, wrapper=self.near.wrapper)
        return host, f"giving out {host.strip('[]')} " in log

    def test_the_default_route_decides_and_anything_else_is_a_logged_guess(self) -> None:
        self.cable("storage", "storage", "10.6.0.1/24")
        self.cable("bond0", "bond0", "10.9.0.1/24")
        self.near.ip("route add default via 10.9.0.2")
        for listen in ("0.0.0.0", "[::]"):
            self.assertEqual(self.given_out(listen), ("10.9.0.1", False))
        self.near.ip("route replace default via 10.7.0.2")
        self.assertEqual(self.given_out("0.0.0.0"), ("10.6.0.1", True))
        self.near.ip("route delete default", "link set storage down")
        self.assertEqual(self.given_out("0.0.0.0"), ("10.9.0.1", True))

    def test_ipv6_outside_beats_ipv4_among_containers(self) -> None:
        self.cable("eth0", "eth0", "fd00::1/64")
        self.assertEqual(self.given_out("[::]"), ("[fd00::1]", True))
        self.near.ip("route add default via fd00::2")
        self.assertEqual(self.given_out("[::]"), ("[fd00::1]", False))

    def test_a_net_with_no_device_leaves_out_the_links_to_containers(self) -> None:
        self.near.ip("link delete dead", "link delete private")
        self.cable("eth0", "eth0", "10.9.0.1/24")
        for listen, more in [("0.0.0.0:0", set[str]()), ("172.17.0.1:0", {"docker0"})]:
            daemon = self.daemon("--listen", listen, "--net", "tcp", wrapper=self.near.wrapper)
            words = ["status", "--name", daemon.name]
            rails = self.json_of("railyard", *words, wrapper=self.near.wrapper)["rails"]
            self.assertEqual({rail["device"] for rail in rails}, {"lo", "eth0"} | more)


class Names(HostTest):
    def setUp(self) -> None:
        super().setUp()
        self.cable("eth0", "eth0", "10.0.0.1/24", "10.0.0.2/24")

    def knowing(self, host: Host, *addresses: str) -> list[Word]:
        """A wrapper under which the name `node` has these addresses."""
        lines = ["127.0.0.1 localhost", *(f"{address} node" for address in addresses)]
        (self.scratch / "hosts").write_text("".join(f"{line}\n" for line in lines))
        return [*host.wrapper, *self.namespace("--mount", "mount --bind hosts /etc/hosts")]

    def test_the_daemon_and_the_doctor_say_when_a_name_is_on_loopback(self) -> None:
        wrapper = self.knowing(self.near, "127.0.1.1")
        host, log = self.start_and_stop("--listen", "node", wrapper=wrapper)
        self.assertEqual(host, "127.0.1.1")
        self.assertIn("'node' stands for 127.0.1.1 here, a loopback address", log)
        log = self.start_and_stop("--listen", "localhost", wrapper=wrapper)[1]
        self.assertNotIn("loopback", log)
        words = ["doctor", "--listen", "node", "--gpu-memory", "off"]
        findings = self.json_of("railyard", *words, wrapper=wrapper)["findings"]
        faults = [one for one in findings if one["verdict"] != "ok"]
        said = [(one["check"], one["verdict"]) for one in faults if "loopback" in one["summary"]]
        self.assertEqual(said, [("node", "warning")])

    def test_of_several_addresses_it_listens_on_one_that_others_can_reach(self) -> None:
        wrapper = self.knowing(self.near, "127.0.1.1", "10.0.0.9", "10.0.0.1")
        host, log = self.start_and_stop("--listen", "node", wrapper=wrapper)
        self.assertEqual(host, "10.0.0.1")
        self.assertNotIn("loopback", log)

    def test_a_silent_address_does_not_hold_up_the_next(self) -> None:
        self.daemon("--listen", "10.0.0.2", wrapper=self.far.wrapper)
        # The resolver puts the address that is most like this host's own first.
        self.near.ip("address add 10.0.1.2/24 dev eth0")
        self.near.ip("neighbour add 10.0.1.3 lladdr 02:00:00:00:00:01 dev eth0")
        wrapper = self.knowing(self.near, "10.0.1.3", "10.0.0.2")
        words: list[Word] = ["ping", "node", "-c", 1, "--connect-timeout", "1h"]
        self.succeeds("railyard", *words, wrapper=wrapper)


class LinkLocal(HostTest):
    """The hosts differ in the link's name and index, and each has the other's address elsewhere."""

    def setUp(self) -> None:
        super().setUp()
        self.near.ip("link add spare type bridge")
        self.cable("docker0", "docker0", "fe80::2/64", "fe80::1/64")
        self.cable("Near0", "far0", "fe80::1/64", "fe80::2/64")

    def client(self, program: str, *words: Word) -> "subprocess.Popen[str]":
        return self.start(program, *words, wrapper=self.near.wrapper)

    def test_every_kind_of_rail_works(self) -> None:
        (index,) = (link["ifindex"] for link in json.loads(self.near.run("ip -j link show Near0")))
        by_address: list[Word] = ["--net", "tcp0(fe80::1%Near0)"]
        cases: list[tuple[list[Word], str, list[Word]]] = [
            (["[fe80::2%far0]"], "[fe80::2%Near0]", []),
            (["[::]"], f"[fe80::2%{index}]:7988", ["--net", "tcp0(Near0)"]),
            (["fe80::2%far0", "--net", "tcp"], "fe80::2%Near0@tcp", []),
            (["[::]", "--net", "tcp0(far0;port=7990)"], "fe80::2%Near0", by_address),
        ]
        for listen, address, options in cases:
            with self.subTest(listen):
                daemon = self.daemon("--listen", *listen, wrapper=self.far.wrapper)
                words = ["bw", address, *options, "--size", "4K", "--verify", "--iters", 2]
                (rail,) = self.json_of("railyard-perf", *words, wrapper=self.near.wrapper)["rails"]
                self.assertIn("fe80::1%Near0@tcp", rail.values())
                self.stop(daemon.process)

    def test_the_programs_print_and_take_zones(self) -> None:
        words = ["--listen", "[fe80::2%far0]", "--metrics", "[fe80::2%far0]:9100"]
        daemon = self.daemon(*words, "--export", "files=.,rw", wrapper=self.far.wrapper)
        self.assertEqual(daemon.address, "[fe80::2%far0]:7988")
        (self.scratch / "file").write_text("text")
        self.finish(self.client("railyard", "cp", "file", "ry://[fe80::2%Near0]/files/copy"))
        self.assertEqual((self.scratch / "copy").read_text(), "text")
        words = ["doctor", "[fe80::2%Near0]", "--connect-timeout", "1m", "--gpu-memory", "off"]
        pairs = self.json_of("railyard", *words, wrapper=self.near.wrapper)["peer"]["pairs"]
        working = [(pair["local_nid"], pair["peer_nid"]) for pair in pairs if pair["state"] == "ok"]
        self.assertEqual(working, [("fe80::1%Near0@tcp", "fe80::2%far0@tcp")])

    def test_a_missing_or_foreign_zone_is_named(self) -> None:
        causes = {"fe80::2": "needs a zone", "fe80::2%far0": "no interface 'far0'"}
        for address, cause in causes.items():
            for words in (["railyard", "ping", address], ["railyardd", "--listen", address]):
                process = self.client(*words)
                self.assertIn(cause, process.communicate()[1])
                self.assertNotEqual(process.returncode, 0)
