"""Lists of pages, and leases."""

import array
from typing import Any

import numpy
import pytest
from railyard import Node, PageList, RemotePageList, Session
from support import OnlyDLPack, fails_with, on_each_net

PAGE = 64


def numbered(*shape: int) -> Any:
    """Each page is full of its own index."""
    indices = numpy.arange(numpy.prod(shape), dtype=numpy.uint32)
    return indices.repeat(PAGE // 4).reshape(*shape, PAGE // 4)


@on_each_net
def test_pages_scatter_over_the_layers(server: Node, client: Node, session: Session) -> None:
    source, target = numbered(4, 6000), numpy.zeros((24000, PAGE // 4), numpy.uint32)
    local = PageList([client.register(layer) for layer in source], PAGE)
    regions = [server.register(part) for part in numpy.split(target, 3)]
    remote = RemotePageList([region.key for region in regions], PAGE)
    assert len(local) == len(remote) == 24000
    ours, theirs = (numpy.random.default_rng(seed).permutation(24000)[:20000] for seed in (1, 2))
    session.put_pages(local, ours, remote, theirs)
    expected = numpy.zeros_like(target)
    expected[theirs] = ours[:, None]
    assert (target == expected).all()

    source[:] = 0
    session.get_pages(local, theirs, remote, theirs)
    assert (source.reshape(target.shape) == expected).all()


@pytest.mark.parametrize(
    "indices",
    [
        [6, 4, 2, 0],
        range(6, -1, -2),
        array.array("i", [6, 4, 2, 0]),
        numpy.arange(8)[6::-2],
        numpy.array([[6, 4], [2, 0]]),
        numpy.array([[6, 2], [4, 0]]).T,
        OnlyDLPack(numpy.array([6, 4, 2, 0], numpy.int32)),
        *(numpy.array([6, 4, 2, 0], kind) for kind in ("u1", "i2", "u4", "u8", ">i4")),
    ],
)
def test_any_integers_are_indices(
    server: Node, client: Node, session: Session, indices: Any
) -> None:
    target = server.register(numpy.ones((4, PAGE // 4), numpy.uint32))
    local = PageList(client.register(numbered(8)), PAGE)
    session.put_pages(local, indices, RemotePageList(target.key, PAGE))
    assert target.memory[:, 0].tolist() == [6, 4, 2, 0]


def test_bad_indices_move_nothing(server: Node, client: Node, session: Session) -> None:
    target = server.register(numpy.zeros(8 * PAGE, numpy.uint8))
    local, remote = PageList(client.register(numbered(8)), PAGE), RemotePageList(target.key, PAGE)
    for index in (-1, 8, 1 << 32):
        with fails_with("out_of_range"):
            session.put_pages(local, numpy.array([1, index]), remote)
    with fails_with("invalid_argument"):
        session.put_pages(local, [1, 2], remote, [1])
    wrong: list[Any] = [numpy.ones(2), numpy.ones(2, bool), [1.0], 1, None]
    for indices in wrong:
        with pytest.raises(TypeError, match="indices must .* integers"):
            session.put_pages(local, indices, remote)
    with pytest.raises(ValueError, match="no whole number of pages"):
        PageList(target, PAGE + 1)
    with pytest.raises(ValueError, match="no whole number of pages"):
        RemotePageList(target.key, 0)
    session.flush()
    assert not target.memory.any()


@on_each_net
def test_a_lease_lends_its_pages_until_it_is_revoked(
    server: Node, client: Node, session: Session
) -> None:
    cache = numbered(3, 4)
    pages = PageList([server.register(layer) for layer in cache], PAGE)
    local = client.register(numpy.zeros((3, PAGE // 4), numpy.uint32))
    with pages.lease([9, 0, 6]) as lease:
        session.get(local, lease.key)
        assert local.memory[:, 0].tolist() == [9, 0, 6]
        local.memory[:] += 100
        session.put(local, lease.key)
        with fails_with("out_of_range"):
            session.put(local, lease.key, remote_offset=1)
    local.memory[:] = 0
    with fails_with("bad_key"):
        session.put(local, lease.key)
    assert cache[:, :, 0].ravel().tolist() == [100, 1, 2, 3, 4, 5, 106, 7, 8, 109, 10, 11]

    dropped = pages.lease([1, 2, 3]).key
    with fails_with("bad_key"):
        session.put(local, dropped)
    with pages.lease([1, 2, 3], "read") as lease, fails_with("access_denied"):
        session.put(local, lease.key)
