"""The programs that tools/compare runs. Each gives messages a second for a case.
In a ping-pong, each direction counts as a message."""

import argparse
import csv
import json
import os
import re
import subprocess
import time
from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Literal, get_args

from benchmarks import PATIENCE_S, BenchError, Word, output_of, program
from rivals import Installation, compile_ucx_program, libfabric_environment

PORT = 13337
LISTENING = re.compile(rf":{PORT:04X} \S+ 0A ")  # in /proc/net/tcp
HEAD_START_S = 0.08
BURST = 32
SMALL = 8192  # Railyard's small_message_size

Transport = Literal["shm", "tcp"]
Test = Literal["lat", "rate", "burst", "call", "bw", "put"]
Kind = Literal["railyard", "ucx", "perftest", "libfabric", "bare"]


@dataclass(frozen=True)
class Case:
    transport: Transport
    test: Test
    size: int
    tagged: bool = False
    crowd: int = 0  # of receives and unexpected messages, which only Railyard's program makes


@dataclass(frozen=True)
class Outcome:
    messages_per_s: float
    remark: str = ""


def net_for(transport: Transport) -> list[str]:
    return ["--net", "shm" if transport == "shm" else "tcp0(lo)", "--no-auth"]


def ucx_environment(transport: Transport) -> dict[str, str]:
    if transport == "shm":
        return {**os.environ, "UCX_TLS": "sm,self"}
    return {**os.environ, "UCX_TLS": "tcp", "UCX_NET_DEVICES": "lo"}


def best_methods(*command: Word, env: dict[str, str] | None = None) -> list[Outcome]:
    """Of a program on tests/bench/process_pair.hpp. UCX logs to the same stream."""
    results = map(json.loads, re.findall(r"^{.*", output_of(*command, env=env), re.MULTILINE))
    return [Outcome(result["messages_per_s"], result["method"]) for result in results]


class Contestant(ABC):
    kind: Kind
    tests: Collection[str] = get_args(Test)

    def __init__(self, name: str, path: Path, arguments: argparse.Namespace) -> None:
        self.name, self.program = name, path
        self.cpus: list[int] = arguments.cpus
        self.seconds: float = arguments.seconds

    def stand_in_for(self, case: Case) -> Case:
        """What it really does for that case. UCX has no bursts and no calls, so for those it
        sends one message at a time, one way."""
        is_ucx = self.kind in ("ucx", "perftest")
        return replace(case, test="rate") if is_ucx and case.test in ("burst", "call") else case

    @abstractmethod
    def run(self, cases: list[Case]) -> list[Outcome]:
        """The cases differ only in size, so that a program that is slow to start starts once."""


class Railyard(Contestant):
    kind = "railyard"

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__("Railyard", program(arguments, "railyard-perf"), arguments)
        self.arguments = arguments

    def run(self, cases: list[Case]) -> list[Outcome]:
        """Its two processes take one of the allowed CPUs each."""
        first = cases[0]
        if first.tagged:
            test = "lat" if first.test == "lat" else "stream"
            tags = program(self.arguments, "tags")
            command = (tags, test, net_for(first.transport)[1], first.crowd, self.seconds)
            return best_methods(*command, *(case.size for case in cases))
        tests = {
            "burst": f"rate --burst {BURST}",
            "call": "rate --op call",
            "put": "rate --op put --mem lib",
        }
        words = tests.get(first.test, first.test).split() + net_for(first.transport)
        sizes = ",".join(str(case.size) for case in cases)
        text = output_of(
            self.program, *words, "--size", sizes, "--seconds", f"{self.seconds:f}", "--json"
        )
        return [self.outcome_of(json.loads(line), first.transport) for line in text.splitlines()]

    @staticmethod
    def outcome_of(row: dict[str, Any], transport: Transport) -> Outcome:
        if (drivers := {rail["driver"] for rail in row["rails"]}) != {transport}:
            raise BenchError(f"railyard-perf used {drivers}, not {transport}")
        if latency := row.get("latency_ns"):
            tail = f"p99 {latency['p99'] / latency['p50']:.2f} x median"
            return Outcome(1e9 / latency["mean"], tail)
        return Outcome(row["messages_per_s"])


class Bare(Contestant):
    kind = "bare"
    tests = ("lat", "rate", "burst", "bw", "put")

    def __init__(self, arguments: argparse.Namespace) -> None:
        super().__init__("Bare", program(arguments, "bare"), arguments)

    def run(self, cases: list[Case]) -> list[Outcome]:
        return [self.run_one(case) for case in cases]

    def run_one(self, case: Case) -> Outcome:
        medium = "ring" if case.transport == "shm" else "socket"
        test = f"{medium}-{'lat' if case.test == 'lat' else 'stream'}"
        if case.test == "put":
            test = "memcpy"
        elif test == "ring-lat" and case.size <= 8:
            test = "line"
        count = BURST if case.test == "burst" else 1
        [best] = best_methods(self.program, test, count * case.size, self.seconds)
        return Outcome(count * best.messages_per_s, best.remark)


class Ucx(Contestant):
    """Our own program, which does the same work as railyard-perf."""

    kind = "ucx"
    # Nobody reads a put, so ucx_perftest does the same work there.
    tests = ("lat", "rate", "burst", "call", "bw")

    def __init__(self, ucx: Installation, arguments: argparse.Namespace) -> None:
        path = compile_ucx_program(ucx, program(arguments, "bare").parent)
        super().__init__(f"UCX {ucx.version}", path, arguments)

    def run(self, cases: list[Case]) -> list[Outcome]:
        test = "lat" if cases[0].test == "lat" else "stream"
        test = f"tag-{test}" if cases[0].tagged else test
        env = ucx_environment(cases[0].transport)
        return best_methods(self.program, test, self.seconds, *(c.size for c in cases), env=env)


class ServerAndClient(Contestant):
    """Another project's pair of programs. They take a count, so each run sizes the next."""

    def __init__(self, name: str, path: Path, arguments: argparse.Namespace) -> None:
        super().__init__(name, path, arguments)
        self.rates: dict[Case, float] = {}

    @abstractmethod
    def iterate(self, case: Case, count: int) -> float: ...

    def run(self, cases: list[Case]) -> list[Outcome]:
        return [self.run_one(case) for case in cases]

    def run_one(self, case: Case) -> Outcome:
        if case not in self.rates:
            first = 20_000 if case.transport == "shm" else 2000
            self.rates[case] = self.iterate(case, max(min(first, (50 << 20) // case.size), 4))
        rounds_per_s = self.rates[case] / (2 if case.test == "lat" else 1)
        self.rates[case] = self.iterate(case, max(int(rounds_per_s * self.seconds), 10))
        return Outcome(self.rates[case])

    def pair(self, server_words: str, client_words: str, env: dict[str, str]) -> str:
        def on(cpu: int, words: str) -> list[str]:
            return ["taskset", "--cpu-list", str(cpu), str(self.program), *words.split()]

        def await_listening(seconds: float) -> bool:
            deadline = time.monotonic() + seconds
            while not LISTENING.search(Path("/proc/self/net/tcp").read_text()):
                if server.poll() is not None or time.monotonic() > deadline:
                    return False
                time.sleep(0.005)
            return True

        command = on(self.cpus[1], server_words)
        client = partial(output_of, *on(self.cpus[0], client_words), env=env)
        with subprocess.Popen(command, env=env, stdout=subprocess.DEVNULL) as server:
            try:
                # Where the server is slow to start, so is the client, and the two can overlap.
                was_listening = await_listening(HEAD_START_S)
                try:
                    text = client()
                except BenchError:
                    if was_listening or not await_listening(PATIENCE_S):
                        raise
                    text = client()
                server.wait(PATIENCE_S)
                return text
            finally:
                server.kill()


class UcxPerftest(ServerAndClient):
    kind = "perftest"

    def __init__(self, ucx: Installation, arguments: argparse.Namespace) -> None:
        super().__init__(f"ucx_perftest {ucx.version}", ucx.prefix / "bin/ucx_perftest", arguments)

    def iterate(self, case: Case, count: int) -> float:
        latency = "ucp_am_lat" if case.size <= SMALL and not case.tagged else "tag_lat"
        test = {"lat": latency, "put": "ucp_put_bw"}.get(case.test, "tag_bw")
        options = f"127.0.0.1 -t {test} -s {case.size} -n {count} -w {max(count // 10, 2)} -v -f"
        text = self.pair(f"-p {PORT}", f"-p {PORT} {options}", ucx_environment(case.transport))
        rows = list(csv.DictReader(re.findall(r"^ *(?:iterations|\d+),.*", text, re.MULTILINE)))
        if not rows:
            raise BenchError(f"{self.program} printed no result:\n{text}")
        # Each is rounded: the rate to whole messages, and the time to nanoseconds.
        rate, time_us = float(rows[-1]["overall_mr"]), float(rows[-1]["overall_lat"])
        return rate if time_us < 10 else 1e6 / time_us


class Libfabric(ServerAndClient):
    kind = "libfabric"
    tests = ("lat",)

    def __init__(self, libfabric: Installation, arguments: argparse.Namespace) -> None:
        super().__init__(f"libfabric {libfabric.version}", Path("fi_pingpong"), arguments)
        self.env = {**os.environ, **libfabric_environment(libfabric.prefix)}

    def iterate(self, case: Case, count: int) -> float:
        provider = "-p shm -e rdm" if case.transport == "shm" else "-p tcp -e msg"
        options = f"{provider} -S {case.size} -I {count}"
        text = self.pair(f"-B {PORT} {options}", f"-P {PORT} {options} 127.0.0.1", self.env)
        lines = [line.split() for line in text.splitlines()]
        if len(lines) < 2 or "usec/xfer" not in lines[0]:
            raise BenchError(f"{self.program} printed no result:\n{text}")
        return 1e6 / float(lines[1][lines[0].index("usec/xfer")])
