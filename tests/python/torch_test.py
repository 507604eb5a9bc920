"""PyTorch's tensors on the CPU. Only `--torch` collects this."""

import importlib
from typing import Any

import pytest
from railyard import Node, PageList, RemotePageList, Session
from support import run_script

# By name, so that mypy needs no PyTorch.
torch: Any = importlib.import_module("torch")


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "float8_e4m3fn", "int64", "bool"])
def test_tensors_move_in_place(server: Node, client: Node, session: Session, kind: str) -> None:
    ours = torch.arange(-50, 4046).reshape(64, 64).to(getattr(torch, kind))
    theirs = torch.zeros_like(ours)
    local, remote = client.register(ours[1:]), server.register(theirs[1:])
    session.put(local, remote.key)
    assert torch.equal(theirs[1:].view(torch.uint8), ours[1:].view(torch.uint8))
    assert not theirs[0].view(torch.uint8).any()


def test_a_tensor_lists_pages_and_views_allocated_memory(server: Node, session: Session) -> None:
    cache = torch.arange(8, dtype=torch.bfloat16)[:, None].repeat(1, 16)
    remote = server.allocate(4 * 32)
    local = PageList(session.node.register(cache), 32)
    session.put_pages(
        local, torch.arange(8)[1::2], RemotePageList(remote.key, 32), torch.arange(4).flip(0)
    )
    landed = torch.from_dlpack(remote.memory).view(torch.bfloat16).reshape(4, 16)
    assert landed[:, 0].tolist() == [7, 5, 3, 1]


def test_tensors_that_cannot_be_used_say_why(client: Node) -> None:
    with pytest.raises(ValueError, match="not contiguous"):
        client.register(torch.zeros(4, 4).T)
    with pytest.raises((BufferError, RuntimeError), match="detach"):
        client.register(torch.zeros(4, requires_grad=True))


def test_an_exit_while_tensors_are_in_use() -> None:
    script = """
        import sys, railyard, torch
        node = railyard.Node()
        region, receiving = node.register(torch.zeros(8)), node.receive_async(torch.zeros(8), 1)
        sys.exit(7)
    """
    assert run_script(script, status=7).stderr == ""
