"""What a worker pins for its RDMA rails, as the device model counts it."""

import argparse
import json
import os
from contextlib import ExitStack
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks import ROOT, BenchError, Word, output_of, print_table, program, running

# A modelled host has at most eight mlx5 devices. Rails share no buffers, so the figure scales.
DEVICES = 8
RAILS = 32
MODELS = {"mlx5": "o2ib{0}(mlx5_{0})", "efa": "efa{0}(efa_{0};ipif=lo)"}


def pinned_buffers(arguments: argparse.Namespace, model: str) -> list[str]:
    with ExitStack() as stack:
        fabric = Path(stack.enter_context(TemporaryDirectory()))
        vnic: list[Word] = [ROOT / "tools/vnic", "--fabric", fabric, "--host"]
        nets = [MODELS[model].format(device) for device in range(DEVICES)]

        def on(host: int, name: str) -> list[Word]:
            return [*vnic, host, "--device", f"{model}:{DEVICES}", "--", program(arguments, name)]

        def mib_by_rail() -> list[float]:
            devices = json.loads(output_of(*vnic, 1, "--stats")).values()
            return [device["pages"] * os.sysconf("SC_PAGE_SIZE") / (1 << 20) for device in devices]

        options = ["--listen", "127.0.0.1:0", "--name", fabric.name, "--net", ",".join(nets)]
        daemon = stack.enter_context(running(*on(1, "railyardd"), *options))
        assert daemon.stdout
        address = daemon.stdout.readline().removeprefix("ready").strip()
        if not address:
            raise BenchError(f"railyardd did not start on the model of {model}")
        idle = sum(mib_by_rail())
        for net in nets:
            output_of(*on(0, "railyard"), "ping", address, "-c", 1, "--net", net)
        light = sum(mib_by_rail())
        output_of(*on(0, "railyard-perf"), "rate", address, "--iters", 20_000, "--net", nets[0])
        figures = [idle * RAILS / DEVICES, light * RAILS / DEVICES, max(mib_by_rail())]
    return [model, *(f"{figure:.1f} MiB" for figure in figures)]


def print_pinned_buffers(arguments: argparse.Namespace, models: list[str]) -> None:
    heading = ["Device", f"Pinned for {RAILS} rails", "After a ping on each", "One flooded rail"]
    print_table(heading, [pinned_buffers(arguments, model) for model in models])
