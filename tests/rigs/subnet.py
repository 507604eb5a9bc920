"""An InfiniBand subnet: the real OpenSM, on a fat tree that ibsim simulates.

It needs no privilege and no kernel driver. A program joins as host N when it is started under
`wrapper(N)` in `folder`, and then has the one port ibsim0:1. ibsim takes ten programs at once,
managers included.
"""

import ipaddress
import os
import re
import secrets
import shutil
import subprocess
import time
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Self

PATIENCE_S = 120
LMC = 2
SPINES = 2
PACKAGES = "opensm ibsim-utils libumad2sim0 infiniband-diags"
SEARCH_PATH = os.environ.get("PATH", "") + ":/usr/sbin:/sbin"

GET_TABLE = 0x12
PATH_RECORD = 0x35
BY_DGID = 1 << 2

# It sweeps only when a switch reports a change, and a standby takes over within three seconds.
MANAGER_OPTIONS = "sweep_interval 0\nsminfo_polling_timeout 500\npolling_retry_number 2\n"


class UnavailableError(Exception):
    """The packages are not installed."""


class SubnetError(Exception):
    pass


class Record(NamedTuple):
    """The fields are named as by `railyard paths --json`."""

    sgid: str
    dgid: str
    dlid: int
    slid: int
    sl: int
    mtu: int
    pkey: int
    rate: int
    lifetime: int
    preference: int
    hop_limit: int
    traffic_class: int


class Queries(NamedTuple):
    """For paths, as the managers received them."""

    tables: int
    destinations: int


@dataclass
class Manager:
    process: "subprocess.Popen[bytes]"
    log: Path

    def sweeps(self) -> int:
        return self.log.read_text(errors="replace").count("SUBNET UP")


def tool(name: str) -> str:
    found = shutil.which(name, path=SEARCH_PATH)
    if not found:
        raise UnavailableError(f"{name} is missing; install {PACKAGES}")
    return found


def wait_for(condition: Callable[[], object], what: str) -> None:
    deadline = time.monotonic() + PATIENCE_S
    while not condition():
        if time.monotonic() > deadline:
            raise SubnetError(f"waited in vain until {what}")
        time.sleep(0.02)


def fields_of(text: str) -> dict[str, str]:
    """From the `name....value` lines that infiniband-diags prints."""
    return dict(re.findall(r"^\s*(\w+):?\.{2,}(.*)$", text, re.MULTILINE))


def record_of(text: str) -> Record:
    fields = fields_of(text)

    def number(name: str) -> int:
        return int(fields[name], 0)

    return Record(
        sgid=fields["sgid"],
        dgid=fields["dgid"],
        dlid=number("dlid"),
        slid=number("slid"),
        sl=number("sl"),
        mtu=128 << (number("mtu") & 0x3F),
        pkey=number("pkey"),
        rate=number("rate") & 0x3F,
        lifetime=number("pkt_life") & 0x3F,
        preference=number("preference"),
        hop_limit=number("hop_flow_raw") & 0xFF,
        traffic_class=number("tclass"),
    )


class Subnet(ExitStack):
    """Hosts H0, H1... fill leaves L0, L1... in order, and each leaf has a cable to each spine."""

    def __init__(
        self, folder: Path, shim: Path, leaves: int = 4, per_leaf: int = 4, spines: int = SPINES
    ) -> None:
        super().__init__()
        simulator = next(Path("/usr/lib").glob("*/umad2sim/libumad2sim.so"), None)
        if not simulator:
            raise UnavailableError(f"libumad2sim.so is missing; install {PACKAGES}")
        self.tools = {name: tool(name) for name in ("ibsim", "opensm", "saquery", "smpquery")}
        self.folder = folder
        self.simulator = simulator
        self.shim = shim.absolute()
        # Nodes share paths by GID over the whole machine, so no two subnets may have the same.
        self.first_guid = (secrets.randbits(32) | 1) << 24
        self.name = f"railyard-{self.first_guid:x}"
        self.topology = self.fat_tree(leaves, per_leaf, spines)
        self.managers_started = 0
        self.commands_given = 0

    def __enter__(self) -> Self:
        (self.folder / "fabric").write_text(self.topology)
        (self.folder / "requests").touch()
        # libumad2sim reads past the end of its own buffers.
        (self.folder / "asan.supp").write_text("interceptor_via_lib:libumad2sim.so\n")
        self.console_log = self.folder / "ibsim.log"
        words = [self.tools["ibsim"], "-s", "-N", "4096", "-P", "16384", "fabric"]
        self.console = self.spawn(["env", f"IBSIM_SOCKNAME={self.name}", *words], self.console_log)
        try:
            self.command("")
        except SubnetError:
            self.close()
            raise
        return self

    def fat_tree(self, leaves: int, per_leaf: int, spines: int) -> str:
        nodes = []

        def add(kind: str, name: str, cables: list[tuple[str, int]]) -> None:
            lines = [f'[{own}] "{far}"[{port}]' for own, (far, port) in enumerate(cables, 1)]
            nodes.append("\n".join([f'{kind} {len(cables)} "{name}"', *lines]))

        for host in range(leaves * per_leaf):
            add("Hca", f"H{host}", [(f"L{host // per_leaf}", host % per_leaf + 1)])
        for leaf in range(leaves):
            down = [(f"H{leaf * per_leaf + place}", 1) for place in range(per_leaf)]
            add("Switch", f"L{leaf}", down + [(f"S{spine}", leaf + 1) for spine in range(spines)])
        for spine in range(spines):
            add("Switch", f"S{spine}", [(f"L{n}", per_leaf + spine + 1) for n in range(leaves)])
        return f"caguid={self.first_guid:#x}\n" + "\n\n".join(nodes) + "\n"

    def guid(self, host: int) -> int:
        return self.first_guid + 2 * host + 1

    def gid(self, host: int) -> str:
        return str(ipaddress.IPv6Address((0xFE80 << 112) | self.guid(host)))

    def wrapper(self, host: int, *variables: str) -> list[str]:
        """tests/rigs/umad_shim.cpp lists the variables."""
        return [
            "env",
            f"IBSIM_SOCKNAME={self.name}",
            f"SIM_HOST=H{host}",
            f"UMAD_SHIM_FOLDER={self.folder}",
            f"ASAN_OPTIONS=verify_asan_link_order=0:suppressions={self.folder}/asan.supp:"
            + os.environ.get("ASAN_OPTIONS", ""),
            *variables,
            f"LD_PRELOAD={self.shim}:{self.simulator}",
        ]

    def spawn(self, words: list[str], log: Path) -> "subprocess.Popen[bytes]":
        with log.open("ab") as output:
            process = subprocess.Popen(
                words, cwd=self.folder, stdin=subprocess.PIPE, stdout=output, stderr=output
            )
        self.enter_context(process)
        self.callback(process.kill)
        return process

    def command(self, line: str) -> str:
        """Returns what ibsim prints, once it has obeyed: it echoes comments."""
        assert self.console.stdin
        earlier = len(self.console_log.read_text())
        self.commands_given += 1
        mark = f"# done {self.commands_given}."
        self.console.stdin.write(f"{line}\n{mark}\n".encode())
        self.console.stdin.flush()
        wait_for(lambda: mark in self.console_log.read_text(), f"ibsim obeys '{line}'")
        return self.console_log.read_text()[earlier:]

    def start_manager(
        self, host: int, priority: int = 5, partitions: str = "", *, one_thread: bool = False
    ) -> Manager:
        """Returns once it is the master or a standby. It remembers its host's earlier LIDs."""
        home = self.folder / f"opensm-{host}"
        home.mkdir(exist_ok=True)
        (home / "partitions").write_text(partitions or "Default=0x7fff : ALL=full ;\n")
        options = home / "options"
        options.write_text(f"{MANAGER_OPTIONS}sm_priority {priority}\n")
        self.managers_started += 1
        log = home / f"{self.managers_started}.log"
        words = self.wrapper(host, f"OSM_TMP_DIR={home}", f"OSM_CACHE_DIR={home}")
        words += [self.tools["opensm"], "-F", str(options), "-P", str(home / "partitions")]
        words += ["-l", str(LMC), "-d2", "-f", str(log), *(["-d1"] if one_thread else [])]
        manager = Manager(self.spawn(words, log), log)
        self.await_log(manager, "SUBNET UP|Entering STANDBY")
        return manager

    def kill(self, process: "subprocess.Popen[Any]") -> None:
        """Also tells ibsim, which would go on giving packets to what has died."""
        process.kill()
        process.wait()
        for number in re.findall(rf"Client (\d+): pid {process.pid} ", self.command("Attached")):
            self.command(f"X {number}")

    def await_log(self, manager: Manager, pattern: str) -> None:
        def logged() -> bool:
            text = manager.log.read_text(errors="replace")
            if manager.process.poll() is not None:
                raise SubnetError(f"OpenSM ended:\n{text}")
            return bool(re.search(pattern, text))

        wait_for(logged, f"OpenSM logs '{pattern}'")

    def run(self, host: int, name: str, *words: str) -> str:
        """`name` is one of infiniband-diags."""
        command = [*self.wrapper(host), self.tools[name], *words]
        return subprocess.run(
            command, cwd=self.folder, capture_output=True, text=True, timeout=PATIENCE_S, check=True
        ).stdout

    def saquery(self, host: int, *words: str) -> list[Record]:
        """The SA's own word on the paths from a host, sorted. It counts among `queries`."""
        output = self.run(host, "saquery", "-t", "60000", "-p", "--sgid", self.gid(host), *words)
        return sorted(map(record_of, output.split("PathRecord dump:")[1:]))

    def subscriptions(self, host: int) -> list[int]:
        output = self.run(host, "saquery", "IIR", self.gid(host))
        return sorted(map(int, re.findall(r"trap_num\.+(\d+)", output)))

    def queries(self) -> Queries:
        lines = (self.folder / "requests").read_text().splitlines()
        requests = [tuple(map(int, line.split())) for line in lines]
        masks = [mask for *kind, mask in requests if kind == [GET_TABLE, PATH_RECORD]]
        single = sum(bool(mask & BY_DGID) for mask in masks)
        return Queries(tables=len(masks) - single, destinations=single)

    def sysfs(self, pid: int) -> Path:
        """What the process sees as /sys/class/infiniband."""
        return self.folder / f"sys-{pid}/sys/class/infiniband"

    def update_sysfs(self, pid: int, host: int) -> None:
        """Plays the kernel, which keeps it true to the port. libumad2sim writes it only once."""
        info = fields_of(self.run(host, "smpquery", "-D", "portinfo", "0"))
        states = {"Down": 1, "Initialize": 2, "Armed": 3, "Active": 4}
        self.write_sysfs(
            pid,
            lid=info["Lid"],
            lid_mask_count=info["LMC"],
            sm_lid=info["SMLid"],
            state=f"{states[info['LinkState']]}: {info['LinkState'].upper()}",
        )

    def unplug(self, pid: int, host: int) -> None:
        """Plays the kernel too, since a recent smpquery will not open a port that is down."""
        self.command(f'Unlink "H{host}"')
        self.write_sysfs(pid, state="1: DOWN")

    def write_sysfs(self, pid: int, **files: str) -> None:
        port = self.sysfs(pid) / "ibsim0/ports/1"
        for name, value in files.items():
            (port / "new").write_text(f"{value}\n")
            (port / "new").replace(port / name)
