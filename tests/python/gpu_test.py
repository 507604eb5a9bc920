"""GPU memory through DLPack, on the stand-in libcuda that CUDA_STAND_IN names."""

import ctypes
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy
import pytest
from railyard import Node, PageList, RemotePageList, Session, copy
from support import MIB, ROOT, fails_with, on_each_net, run

PATTERN = numpy.random.default_rng(1).bytes(MIB)


@pytest.fixture(autouse=True)
def cuda(monkeypatch: pytest.MonkeyPatch) -> Any:
    if "CUDA_STAND_IN" not in os.environ:
        pytest.skip("the build found no cuda.h")
    library = Path(os.environ["CUDA_STAND_IN"])
    monkeypatch.setenv("LD_LIBRARY_PATH", str(library.parent), prepend=":")
    driver, context = ctypes.CDLL(str(library)), ctypes.c_void_p()
    assert driver.cuInit(0) == driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), 0) == 0
    assert driver.cuCtxSetCurrent(context) == 0
    return driver


def tensor(node: Node, contents: bytes) -> Any:
    """An object that has only DLPack, and whose memory faults if the CPU touches it."""
    memory = node.allocate(len(contents), "cuda:0").memory
    assert memory.__dlpack_device__() == (2, 0)
    copy(memory, contents)
    return memory


def contents_of(memory: Any) -> bytes:
    host = bytearray(MIB)
    copy(host, memory)
    return bytes(host)


@contextmanager
def running_kernel(cuda: Any, stream: int) -> Iterator[None]:
    flag, address = ctypes.c_void_p(), ctypes.c_uint64()
    assert cuda.cuMemHostAlloc(ctypes.byref(flag), ctypes.c_size_t(4), 0) == 0 and flag.value
    word = ctypes.c_uint32.from_address(flag.value)
    word.value, address.value = 0, flag.value
    assert cuda.cuStreamWaitValue32_v2(ctypes.c_void_p(stream), address, 1, 0) == 0
    try:
        yield
    finally:
        word.value = 1


@on_each_net
def test_tensors_are_registered_in_place(server: Node, client: Node, session: Session) -> None:
    ours, theirs = tensor(client, PATTERN), tensor(server, bytes(MIB))
    local, remote = client.register(ours), server.register(theirs)
    session.put(local, remote.key)
    assert contents_of(theirs) == PATTERN
    session.get_pages(PageList(local, MIB // 2), [1, 0], RemotePageList(remote.key, MIB // 2))
    assert contents_of(ours) == PATTERN[MIB // 2 :] + PATTERN[: MIB // 2]
    assert [gpu["name"] for gpu in server.status()["gpus"]] == ["cuda:0"]


def test_a_tensor_is_a_payload_a_reply_or_a_buffer(
    server: Node, client: Node, session: Session
) -> None:
    ours, theirs = tensor(client, PATTERN), tensor(server, bytes(MIB))
    server.on_call(1, lambda request: request)
    server.on_call(2, lambda _: theirs)
    assert session.call(1, ours) == PATTERN
    assert session.call(1, tensor(client, b"small")) == b"small"
    receiving = server.receive_async(theirs, 1)
    session.send_tagged(1, ours)
    assert receiving.result().size == MIB
    assert session.call(2) == PATTERN


@pytest.mark.parametrize("is_default", [True, False])
def test_a_put_waits_for_the_stream(
    server: Node, session: Session, cuda: Any, is_default: bool
) -> None:
    class Stream:
        cuda_stream = 0

    if not is_default:
        handle = ctypes.c_void_p()
        assert cuda.cuStreamCreate(ctypes.byref(handle), 1) == 0 and handle.value
        Stream.cuda_stream = handle.value
    local, remote = session.node.register(tensor(session.node, PATTERN)), server.allocate(MIB)
    session.put(local, remote.key)
    with running_kernel(cuda, Stream.cuda_stream):
        putting = session.put_async(local, remote.key, stream=None if is_default else Stream())
        assert not putting.wait(0.2)
    putting.result()


def test_a_node_that_ignores_gpus_refuses_a_tensor(client: Node) -> None:
    with Node(gpu_memory="off") as node, pytest.raises(ValueError, match="gpu-memory=off"):
        node.connect(client.address).send(1, tensor(client, b"crash"))


def test_a_missing_gpu_is_named(client: Node) -> None:
    with fails_with("no_device", "cuda:99"):
        client.allocate(8, "cuda:99")


def test_the_example() -> None:
    output = run(ROOT / "examples/kv_transfer.py", "cuda:0").stdout
    assert output.endswith("20000 of 20000 pages arrived intact in cuda:0 memory (over shm)\n")
