"""Two hosts, each a network namespace, joined by links that can be cut, slowed and unplugged.

    near                                far
    eth0 10.0.0.1/24 ---- veth ---- eth0 10.0.0.2/24
    eth1 10.1.0.1/24 ---- veth ---- eth1 10.1.0.2/24

`Switch` joins more hosts, by their eth0. `SharedSubnet` puts both interfaces of both hosts on one
switch, in one subnet.

The namespaces have no names and no way out. They, and what runs in them, end with this process,
even if it is killed. Without root they are made inside a user namespace.
"""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Sequence
from contextlib import ExitStack
from typing import Literal

MTU = 1500
PATIENCE_S = 30
PATH = f"{os.environ['PATH']}:/usr/sbin:/sbin"
PACKAGES = {"ip": "iproute2", "tc": "iproute2", "nft": "nftables", "setpriv": "util-linux"}

Loss = Literal["all", "outward", "inward", "full-size"]


class UnavailableError(Exception):
    """This machine cannot make the rig."""


class Host:
    def __init__(self, stack: ExitStack, number: int, unshare: Sequence[str], user: bool) -> None:
        self.number, self.user = number, user
        # It holds the namespace until its standard input is closed.
        holder = stack.enter_context(
            subprocess.Popen(
                [*unshare, "--net", "sh", "-c", "echo ready; exec cat"],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                text=True,
            )
        )
        assert holder.stdout
        if (line := holder.stdout.readline().strip()) != "ready":
            raise UnavailableError(f"cannot make a network namespace: {line}")
        self.pid = holder.pid
        identity = ["--user", "--preserve-credentials"] if user else []
        self.enter = ["nsenter", f"--target={self.pid}", "--net", *identity]

    @staticmethod
    def first(stack: ExitStack, number: int) -> "Host":
        for tool, package in PACKAGES.items():
            if not shutil.which(tool, path=PATH):
                raise UnavailableError(f"{tool} is missing; install {package}")
        plain = subprocess.run(["unshare", "--net", "true"], capture_output=True, check=False)
        user = plain.returncode != 0
        return Host(stack, number, ["unshare", *(["--map-root-user"] if user else [])], user)

    def another(self, stack: ExitStack, number: int) -> "Host":
        return Host(stack, number, [*self.enter, "unshare"], self.user)

    @property
    def wrapper(self) -> list[str]:
        """Goes before a command that is to run on this host."""
        return [*self.enter, "setpriv", "--pdeathsig=KILL"]

    @property
    def container(self) -> list[str]:
        """A `wrapper` under which /sys shows this host's interfaces, and children end too."""
        own_pids = ["unshare", "--pid", "--kill-child", "--mount-proc"]
        return [*self.wrapper, *own_pids, "sh", "-ec", 'mount -t sysfs sysfs /sys; exec "$@"', "sh"]

    def address(self, link: int) -> str:
        return f"10.{link}.0.{self.number}"

    def nid(self, link: int) -> str:
        return f"{self.address(link)}@tcp{link or ''}"

    def run(self, command: str, *script: str) -> str:
        done = subprocess.run(
            [*self.enter, *command.split()],
            input="".join(f"{line}\n" for line in script),
            env=dict(os.environ, PATH=PATH),
            capture_output=True,
            text=True,
            check=False,
        )
        if done.returncode != 0:
            raise OSError(f"'{command}' failed on {script}: {done.stderr.strip()}")
        return done.stdout

    def ip(self, *commands: str) -> None:
        self.run("ip -batch -", *commands)

    def wait_for_links(self, count: int) -> None:
        self.wait_for_carrier(*(f"eth{link}" for link in range(count)))

    def nft(self, *commands: str) -> None:
        self.run("nft -f -", *commands)

    def sysctl(self, name: str, value: int) -> None:
        self.run(f"tee /proc/sys/{name.replace('.', '/')}", str(value))

    def bytes_by(self, interface: str, direction: Literal["rx", "tx"]) -> int:
        (link,) = json.loads(self.run(f"ip -json -stats link show {interface}"))
        return int(link["stats64"][direction]["bytes"])

    def wait_for_carrier(self, *interfaces: str) -> None:
        """The kernel takes up to a second to put a new link to use."""
        deadline = time.monotonic() + PATIENCE_S
        shows = [f"link show dev {interface}" for interface in interfaces]
        while self.run("ip -batch -", *shows).count("state UP") < len(interfaces):
            if time.monotonic() > deadline:
                raise OSError("the rig's links did not come up")
            time.sleep(0.02)


def nets(*links: int) -> str:
    """For --net: link N is the net tcpN."""
    return ",".join(f"tcp{link}(eth{link})" for link in links)


class Rig:
    """Close `stack` to take it down."""

    def __init__(self, stack: ExitStack, links: int = 2) -> None:
        self.near = Host.first(stack, 1)
        self.far = self.near.another(stack, 2)
        self.hosts = (self.near, self.far)
        try:
            for link in range(links):
                self.add_link(link)
        except OSError as error:
            raise UnavailableError(f"the kernel needs veth and nf_tables: {error}") from error
        for host in self.hosts:
            host.wait_for_links(links)

    def add_link(self, link: int) -> None:
        end = f"name eth{link} mtu {MTU}"
        self.near.ip(f"link add {end} type veth peer {end} netns {self.far.pid}")
        for host in self.hosts:
            host.ip(
                "link set lo up",
                f"address add {host.address(link)}/24 dev eth{link}",
                f"link set eth{link} up",
            )
            # On arrival, so that the sender sees no error; and below IP, so that ARP is lost too.
            hook = f"type filter hook ingress device eth{link} priority 0;"
            host.nft("add table netdev rig", f"add chain netdev rig eth{link} {{ {hook} }}")

    def cut(self, link: int, loss: Loss = "all", at: int | None = None, after: int = 0) -> None:
        """Drops packets silently: from now, from a Unix time, or after so many bytes in their
        direction. `outward` is from near to far."""
        # A veth carries a run of segments as one long packet. It is as long as the MTU only if at
        # least one of them is full.
        match = f"meta length >= {MTU}" if loss == "full-size" else ""
        match += f" meta time >= {at}" if at else ""
        match += f" quota over {after} bytes" if after else ""
        for host in {"outward": [self.far], "inward": [self.near]}.get(loss, self.hosts):
            host.nft(f"add rule netdev rig eth{link} {match} counter drop")

    def restore(self, link: int) -> None:
        for host in self.hosts:
            host.nft(f"flush chain netdev rig eth{link}")

    def dropped(self, link: int) -> int:
        """Packets, since the link was cut."""
        listings = (host.run(f"nft -j list chain netdev rig eth{link}") for host in self.hosts)
        return sum(
            int(statement["counter"]["packets"])
            for listing in listings
            for item in json.loads(listing)["nftables"]
            for statement in item.get("rule", {}).get("expr", [])
            if "counter" in statement
        )

    def limit(self, link: int, mbit_per_s: int) -> None:
        """In each direction. The bucket holds a run of segments, and the queue never drops."""
        shape = f"tbf rate {mbit_per_s}mbit burst 256k limit 64m"
        for host in self.hosts:
            host.run(f"tc qdisc replace dev eth{link} root {shape}")


class Switch:
    """Hosts 10.0.0.1 and up. `head` holds their bridge, as 10.0.0.254."""

    def __init__(self, stack: ExitStack, count: int) -> None:
        self.head = Host.first(stack, 254)
        self.hosts = [self.head.another(stack, number + 1) for number in range(count)]
        try:
            self.head.ip("link add eth0 type bridge")
            for host in self.hosts:
                port = f"port{host.number}"
                self.head.ip(
                    f"link add {port} type veth peer eth0 netns {host.pid}",
                    f"link set {port} master eth0 up",
                )
        except OSError as error:
            raise UnavailableError(f"the kernel needs veth and bridges: {error}") from error
        everyone = [self.head, *self.hosts]
        for host in everyone:
            address = f"address add {host.address(0)}/24 dev eth0"
            host.ip("link set lo up", address, "link set eth0 up")
        for host in everyone:
            host.wait_for_links(1)

    def isolate(self, host: Host) -> None:
        """Its link stays up, and carries nothing."""
        self.head.ip(f"link set port{host.number} nomaster")


class SharedSubnet:
    """Hosts 1 and 2 each have eth0 and eth1 on one switch, with the kernel's default for ARP."""

    def __init__(self, stack: ExitStack, ipv6: bool = False) -> None:
        self.ipv6 = ipv6
        self.switch = Host.first(stack, 254)
        self.near, self.far = self.hosts = [self.switch.another(stack, number) for number in (1, 2)]
        try:
            self.switch.ip("link add switch up type bridge mcast_snooping 0")
            for host in self.hosts:
                # A new namespace inherits these from the machine.
                for setting in ("rp_filter", "arp_ignore", "arp_announce", "arp_filter"):
                    for scope in ("all", "default"):
                        host.sysctl(f"net.ipv4.conf.{scope}.{setting}", 0)
                host.ip("link set lo up")
                for link in (0, 1):
                    self.add_link(host, link)
        except OSError as error:
            raise UnavailableError(f"the kernel needs veth and bridges: {error}") from error
        for host in self.hosts:
            host.wait_for_links(2)
            self.switch.wait_for_carrier(self.port(host, 0), self.port(host, 1))

    def add_link(self, host: Host, link: int) -> None:
        port = self.port(host, link)
        self.switch.ip(f"link add {port} type veth peer eth{link} netns {host.pid}")
        self.restore(host, link)
        length = "64 nodad" if self.ipv6 else "24"
        host.ip(
            f"address add {self.address(host, link)}/{length} dev eth{link}",
            f"link set eth{link} up",
        )

    def address(self, host: Host, link: int) -> str:
        return f"{'fd00::' if self.ipv6 else '10.5.0.'}{host.number}{link}"

    @staticmethod
    def port(host: Host, link: int) -> str:
        return f"port{host.number}{link}"

    def cut(self, host: Host, link: int) -> None:
        """The link stays up, and carries nothing."""
        self.switch.ip(f"link set {self.port(host, link)} nomaster")

    def unplug(self, host: Host, link: int) -> None:
        self.switch.ip(f"link set {self.port(host, link)} down")

    def restore(self, host: Host, link: int) -> None:
        self.switch.ip(f"link set {self.port(host, link)} master switch up")
