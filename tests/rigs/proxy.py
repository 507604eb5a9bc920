"""A TCP proxy and load balancer. It prints `ready` once it listens.

proxy.py turns|random|least HOST:PORT BACKEND:PORT...

It closes a client's connection if the backend that it chose refuses. SIGHUP makes it close every
connection and SIGUSR1 reset them, and it goes on listening.
"""

import asyncio
import contextlib
import itertools
import random
import signal
import socket
import struct
import sys
from collections import Counter


def place_of(text: str) -> tuple[str, int]:
    host, port = text.rsplit(":", 1)
    return host, int(port)


class Proxy:
    def __init__(self, policy: str, backends: list[str]) -> None:
        self.policy, self.backends = policy, backends
        self.turns = itertools.cycle(backends)
        self.chance = random.Random(1)
        self.load: Counter[str] = Counter()
        self.ends: set[asyncio.StreamWriter] = set()

    def choose(self) -> str:
        if self.policy == "least":
            return min(self.backends, key=lambda backend: self.load[backend])
        return next(self.turns) if self.policy == "turns" else self.chance.choice(self.backends)

    async def carry(self, source: asyncio.StreamReader, sink: asyncio.StreamWriter) -> None:
        self.ends.add(sink)
        with contextlib.suppress(OSError):
            while data := await source.read(1 << 16):
                sink.write(data)
                await sink.drain()
        self.ends.discard(sink)
        sink.close()

    async def join(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        backend = self.choose()
        self.load[backend] += 1
        try:
            back, onward = await asyncio.open_connection(*place_of(backend))
            await asyncio.gather(self.carry(reader, onward), self.carry(back, writer))
        except OSError:
            writer.close()
        self.load[backend] -= 1

    def drop_all(self, reset: bool) -> None:
        for end in self.ends:
            with contextlib.suppress(OSError):
                linger = struct.pack("ii", reset, 0)
                end.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, linger)
            end.transport.abort()


async def main(policy: str, front: str, *backends: str) -> None:
    proxy = Proxy(policy, list(backends))
    loop = asyncio.get_running_loop()
    loop.add_signal_handler(signal.SIGHUP, proxy.drop_all, False)
    loop.add_signal_handler(signal.SIGUSR1, proxy.drop_all, True)
    server = await asyncio.start_server(proxy.join, *place_of(front))
    print("ready", flush=True)
    await server.serve_forever()


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))
