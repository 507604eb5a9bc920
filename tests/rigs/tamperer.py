"""A TCP relay that records what passes, and spoils it. It prints `ready` once it listens.

tamperer.py HOST:PORT BACKEND:PORT RECORDING [outward|inward:FAULT]...

Each fault is done once and in turn, to a connection that has carried more in that direction than
discovery does.
"""

import asyncio
import contextlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO

from proxy import place_of

UNTOUCHED_BYTES = 100_000
SHORTEST_VICTIM = 4096

FAULTS: dict[str, Callable[[bytes], bytes]] = {
    "alter": lambda data: data[:-100] + bytes([data[-100] ^ 1]) + data[-99:],
    "replay": lambda data: data + data,
    "reorder": lambda data: data[2048:] + data[:2048],
    "truncate": lambda data: data[:-3000],
    "inject": lambda data: data[:2048] + b"injected" + data[2048:],
}


class Tamperer:
    def __init__(self, backend: str, recording: BinaryIO, plan: list[str]) -> None:
        self.backend, self.recording, self.plan = backend, recording, plan

    async def carry(
        self, way: str, source: asyncio.StreamReader, sink: asyncio.StreamWriter
    ) -> None:
        carried, spoiled = 0, False
        with contextlib.suppress(OSError):
            while data := await source.read(1 << 16):
                if carried < UNTOUCHED_BYTES:
                    self.recording.write(data)
                carried += len(data)
                is_due = carried > UNTOUCHED_BYTES and len(data) >= SHORTEST_VICTIM and not spoiled
                if is_due and self.plan and self.plan[0].startswith(way):
                    data, spoiled = FAULTS[self.plan.pop(0).split(":")[1]](data), True
                sink.write(data)
                await sink.drain()
        sink.close()

    async def join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        try:
            back, onward = await asyncio.open_connection(*place_of(self.backend))
        except OSError:
            writer.close()
            return
        await asyncio.gather(
            self.carry("outward", reader, onward), self.carry("inward", back, writer)
        )


async def main(front: str, backend: str, recording: BinaryIO, plan: list[str]) -> None:
    server = await asyncio.start_server(Tamperer(backend, recording, plan).join, *place_of(front))
    print("ready", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    with Path(sys.argv[3]).open("ab", buffering=0) as file:
        asyncio.run(main(sys.argv[1], sys.argv[2], file, sys.argv[4:]))
