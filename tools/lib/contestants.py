"""The programs that tools/compare runs. Each gives messages a second for a case, or nothing if it
has no such test. In a ping-pong, each direction counts as a message."""

import argparse
import csv
import json
import os
import re
import subprocess
import time
from abc import ABC, abstractmethod
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from benchmarks import PATIENCE_S, BenchError, Word, output_of, program

PORT = 13337
BURST = 32

Transport = Literal["shm", "tcp"]


@dataclass(frozen=True)
class Case:
    transport: Transport
    test: Literal["lat", "rate", "burst", "bw", "put"]
    size: int


def net_for(transport: Transport) -> list[str]:
    return ["--net", "shm" if transport == "shm" else "tcp0(lo)", "--no-auth"]


class Railyard:
    name = "Railyard"

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.perf = program(arguments, "railyard-perf")
        self.seconds: float = arguments.seconds
        self.tails: dict[Case, list[float]] = defaultdict(list)  # p99 over the median

    def run(self, case: Case) -> float | None:
        """Its two processes take one of the allowed CPUs each."""
        tests = {"burst": f"rate --burst {BURST}", "put": "bw --op put --mem lib"}
        test = tests.get(case.test, case.test).split()
        options: list[Word] = ["--size", case.size, "--seconds", f"{self.seconds:f}", "--json"]
        row = json.loads(output_of(self.perf, *test, *options, *net_for(case.transport)))
        if (drivers := {rail["driver"] for rail in row["rails"]}) != {case.transport}:
            raise BenchError(f"railyard-perf used {drivers}, not {case.transport}")
        if latency := row.get("latency_ns"):
            self.tails[case].append(latency["p99"] / latency["p50"])
            return float(1e9 / latency["mean"])
        return float(row["messages_per_s"])


class Bare:
    name = "Bare"

    def __init__(self, arguments: argparse.Namespace) -> None:
        self.program = program(arguments, "bare")
        self.seconds: float = arguments.seconds

    def run(self, case: Case) -> float | None:
        count = BURST if case.test == "burst" else 1
        if case.transport == "tcp":
            test = "socket-lat" if case.test == "lat" else "socket-stream"
        elif case.test in ("bw", "put"):
            test = "memcpy"
        elif case.test == "lat" and case.size <= 64:
            test = "line"
        else:
            return None
        return count * float(output_of(self.program, test, count * case.size, self.seconds))


class Rival(ABC):
    """A server and a client that take a count, not a time: so each run sizes the next."""

    name: str

    def __init__(self, path: Path, arguments: argparse.Namespace) -> None:
        self.program = path.absolute()
        self.cpus: list[int] = arguments.cpus
        self.seconds: float = arguments.seconds
        self.rates: dict[Case, float] = {}

    @abstractmethod
    def iterate(self, case: Case, count: int) -> float: ...

    def run(self, case: Case) -> float | None:
        if case not in self.rates:
            self.rates[case] = self.iterate(case, max(min(10_000, (200 << 20) // case.size), 4))
        rounds_per_s = self.rates[case] / (2 if case.test == "lat" else 1)
        self.rates[case] = self.iterate(case, max(int(rounds_per_s * self.seconds), 10))
        return self.rates[case]

    def version(self, tool: str, flag: str) -> str:
        path = self.program.with_name(tool)
        found = re.search(r"\d+\.\d+", output_of(path, flag) if path.exists() else "")
        return found[0] if found else str(self.program)

    def pair(self, server_words: str, client_words: str, env: dict[str, str]) -> str:
        def on(cpu: int, words: str) -> list[str]:
            return ["taskset", "--cpu-list", str(cpu), str(self.program), *words.split()]

        env = {**os.environ, **env}
        listening = re.compile(rf":{PORT:04X} \S+ 0A ")
        deadline = time.monotonic() + PATIENCE_S
        command = on(self.cpus[1], server_words)
        with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as server:
            try:
                while not listening.search(Path("/proc/self/net/tcp").read_text()):
                    if server.poll() is not None or time.monotonic() > deadline:
                        raise BenchError(f"{self.program} did not start to listen")
                    time.sleep(0.02)
                text = output_of(*on(self.cpus[0], client_words), env=env)
                server.wait(PATIENCE_S)
                return text
            finally:
                server.kill()


class Ucx(Rival):
    def __init__(self, path: Path, arguments: argparse.Namespace) -> None:
        super().__init__(path, arguments)
        self.name = f"UCX {self.version('ucx_info', '-v')}"

    def iterate(self, case: Case, count: int) -> float:
        env = {"UCX_TLS": "sm,self"}
        if case.transport == "tcp":
            env = {"UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}
        test = {"lat": "ucp_am_lat", "put": "ucp_put_bw"}.get(case.test, "tag_bw")
        options = f"127.0.0.1 -t {test} -s {case.size} -n {count} -w {max(count // 10, 2)} -v -f"
        text = self.pair(f"-p {PORT}", f"-p {PORT} {options}", env)
        rows = list(csv.DictReader(re.findall(r"^ *(?:iterations|\d+),.*", text, re.MULTILINE)))
        if not rows:
            raise BenchError(f"{self.program} printed no result:\n{text}")
        # Each is rounded: the rate to whole messages, and the time to nanoseconds.
        rate, time_us = float(rows[-1]["overall_mr"]), float(rows[-1]["overall_lat"])
        return rate if time_us < 10 else 1e6 / time_us


class Libfabric(Rival):
    def __init__(self, path: Path, arguments: argparse.Namespace) -> None:
        super().__init__(path, arguments)
        self.name = f"libfabric {self.version('fi_info', '--version')}"

    def run(self, case: Case) -> float | None:
        return super().run(case) if case.test == "lat" else None

    def iterate(self, case: Case, count: int) -> float:
        provider = "-p shm -e rdm" if case.transport == "shm" else "-p tcp -e msg"
        options = f"{provider} -S {case.size} -I {count}"
        text = self.pair(f"-B {PORT} {options}", f"-P {PORT} {options} 127.0.0.1", {})
        lines = [line.split() for line in text.splitlines()]
        if len(lines) < 2 or "usec/xfer" not in lines[0]:
            raise BenchError(f"{self.program} printed no result:\n{text}")
        return 1e6 / float(lines[1][lines[0].index("usec/xfer")])
