#!/usr/bin/env python3
"""Moves prompts' KV caches from a prefill server to a decode server, layer by layer.

Each server is a process. One request is aborted and its blocks are reused, and the prefill server
crashes during another and is restarted. kv_transfer.cpp is the same in C++.

kv_transfer.py [cuda:N], with node options in RAILYARD_ variables
"""

import json
import multiprocessing
import os
import signal
import sys
from multiprocessing.connection import Connection, wait
from typing import Any, NamedTuple

import numpy
import railyard
from numpy.typing import NDArray

LAYERS = 40
CACHE_BLOCKS = 600
PROMPT_BLOCKS = 250
PAGE_SIZE = 4096  # A page is one layer of one block.
PAGE_WORDS = PAGE_SIZE // 4
PATIENCE_S = 60

# A request has this tag, and the news that a layer has landed has its prompt's number.
REQUEST_TAG = 0

Array = NDArray[Any]


class Request(NamedTuple):
    lease: str  # A key in hex, which shows the prompt's pages end to end, a layer at a time.
    prompt: int
    trouble: str  # What befalls the prefill server half way, for the sake of the example.


def contents_of(prompt: int, layer: int) -> Array:
    first = (prompt * LAYERS + layer) * PROMPT_BLOCKS * PAGE_WORDS
    words = numpy.arange(first, first + PROMPT_BLOCKS * PAGE_WORDS, dtype=numpy.uint32)
    return words.reshape(PROMPT_BLOCKS, PAGE_WORDS)


class Cache:
    """A region for each layer, and one list of all their pages."""

    def __init__(self, node: railyard.Node, device: str) -> None:
        # A model's own tensors would go to `node.register` instead.
        self.layers = [node.allocate(CACHE_BLOCKS * PAGE_SIZE, device) for _ in range(LAYERS)]
        self.pages = railyard.PageList(self.layers, PAGE_SIZE)
        # Room for two prompts, scattered as in a cache that has been in use for a while.
        blocks = numpy.random.default_rng().permutation(CACHE_BLOCKS)
        self.rooms = blocks[: 2 * PROMPT_BLOCKS].reshape(2, PROMPT_BLOCKS)

    # A model's kernels would write and read the cache. The CPU must not, if it is a GPU's.

    def compute(self, prompt: int, layer: int, blocks: Array) -> None:
        pages = numpy.zeros((CACHE_BLOCKS, PAGE_WORDS), numpy.uint32)
        pages[blocks] = contents_of(prompt, layer)
        railyard.copy(self.layers[layer].memory, pages)

    def count_intact(self, prompt: int, blocks: Array) -> int:
        pages = numpy.zeros((CACHE_BLOCKS, PAGE_WORDS), numpy.uint32)
        intact = 0
        for layer in range(LAYERS):
            railyard.copy(pages, self.layers[layer].memory)
            intact += int((pages[blocks] == contents_of(prompt, layer)).all(axis=1).sum())
        return intact


def prefill(cache: Cache, decoder: railyard.Session, request: Request, layers: range) -> None:
    """Computes these layers, and sends each as soon as it is ready."""
    leased = railyard.RemotePageList(bytes.fromhex(request.lease), PAGE_SIZE)
    blocks = cache.rooms[0]
    for layer in layers:
        cache.compute(request.prompt, layer, blocks)
        theirs = layer * PROMPT_BLOCKS + numpy.arange(PROMPT_BLOCKS)
        try:
            decoder.put_pages(cache.pages, layer * CACHE_BLOCKS + blocks, leased, theirs)
            decoder.send_tagged_async(request.prompt)
        except railyard.Error as error:
            print(
                f"prefill: dropped prompt {request.prompt} at layer {layer} ({error.code})",
                flush=True,
            )
            return


def run_prefill(device: str, listen: str | None, announce: Connection | None) -> None:
    node = railyard.Node(listen=listen)
    cache = Cache(node, device)
    if announce:
        announce.send(node.address)
    preempted = None
    text = bytearray(1024)
    while True:
        envelope = node.receive(text, REQUEST_TAG)
        request = Request(*json.loads(text[: envelope.size]))
        prefill(cache, envelope.session, request, range(LAYERS // 2 if request.trouble else LAYERS))
        if request.trouble == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        elif request.trouble == "preempted":
            preempted = envelope.session, request
        elif preempted:
            # It has not heard that the request was aborted, and that the blocks are another prompt's.
            prefill(cache, *preempted, range(LAYERS // 2, LAYERS))
            preempted = None


def fetch(
    session: railyard.Session,
    cache: Cache,
    blocks: Array,
    prompt: int,
    trouble: str = "",
    wanted: int = LAYERS,
) -> None:
    """Asks for a prompt's cache, and waits for `wanted` layers of it.

    However that ends, nothing writes to the blocks afterwards.
    """
    pages = numpy.arange(LAYERS)[:, None] * CACHE_BLOCKS + blocks
    with cache.pages.lease(pages, "write") as lease:
        session.send_tagged(
            REQUEST_TAG, json.dumps(Request(lease.key.hex(), prompt, trouble)).encode()
        )
        for _ in range(wanted):  # A decoder could start on each layer as it lands.
            session.node.receive(bytearray(), prompt, session=session, timeout=PATIENCE_S)


def run_decode(device: str, address: str) -> None:
    with railyard.Node() as node:
        cache = Cache(node, device)
        session = node.connect(address)

        fetch(session, cache, cache.rooms[0], 1, "preempted", wanted=LAYERS // 2)
        print("decode: aborted prompt 1, and gave its blocks to prompt 2", flush=True)
        fetch(session, cache, cache.rooms[0], 2)

        try:
            fetch(session, cache, cache.rooms[1], 3, "crash")
        except railyard.Error as error:
            print(f"decode: prompt 3 failed ({error.code}), so waiting for the prefill server")
            session = node.connect(address, wait=True, timeout=PATIENCE_S)
            fetch(session, cache, cache.rooms[1], 3)

        intact = cache.count_intact(2, cache.rooms[0]) + cache.count_intact(3, cache.rooms[1])
        total = 2 * LAYERS * PROMPT_BLOCKS
        memory = "host" if device == "cpu" else device
        print(
            f"{intact} of {total} pages arrived intact in {memory} memory (over {session.info.driver})"
        )
    sys.exit(intact != total)


def supervise(device: str) -> int:
    spawn = multiprocessing.get_context("spawn")
    announced, announce = spawn.Pipe(duplex=False)
    prefiller = spawn.Process(target=run_prefill, args=(device, None, announce), daemon=True)
    prefiller.start()
    announce.close()
    try:
        address = announced.recv()
    except EOFError:
        return 1  # The server has said why.
    decoder = spawn.Process(target=run_decode, args=(device, address), daemon=True)
    decoder.start()
    if decoder.sentinel not in wait([prefiller.sentinel, decoder.sentinel]):
        prefiller.join()
        spawn.Process(target=run_prefill, args=(device, address, None), daemon=True).start()
    decoder.join()
    return 0 if decoder.exitcode == 0 else 1


if __name__ == "__main__":
    sys.exit(supervise(sys.argv[1] if len(sys.argv) > 1 else "cpu"))
