"""Regions, lists of their pages, and leases on those."""

import weakref
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from . import _core, _process
from ._arguments import (
    RIGHTS,
    Indices,
    Rights,
    choice,
    indices_of,
    integer,
    small_bytes,
    type_error,
)
from ._operation import Operation, blocking, started

if TYPE_CHECKING:
    from ._node import Node


class _ViewOwner:
    """Keeps an allocated region open for as long as an array points into it."""

    def __init__(self, region: _core.Region) -> None:
        self.region = region


class Region:
    """Memory that puts and gets can use, from `Node.register` or `Node.allocate`.

    Peers can reach it until it is closed or collected. `size` is in bytes.
    """

    __module__ = "railyard"

    def __init__(self, node: "Node", core: _core.Region, size: int, on_device: bool) -> None:
        self.node = node
        self.size = size
        self._core = core
        self._on_device = on_device
        self._is_read_only = False
        self._registered: object = None
        self._gpu: int | None = None
        self._views: weakref.WeakSet[_ViewOwner] = weakref.WeakSet()

    @property
    def key(self) -> bytes:
        """What a peer needs to put to the region, or get from it. Send it in a message."""
        return self._core.key()

    @property
    def memory(self) -> Any:
        """The object that was registered, or else the allocated bytes.

        `numpy.frombuffer` and `torch.from_dlpack` take those with no copy.
        """
        _process.require_unforked()
        if self._registered is not None:
            return self._registered
        owner = _ViewOwner(self._core)
        self._views.add(owner)
        return self._core.view(self._gpu, owner)

    def close(self) -> None:
        """Cancels the region's own puts and gets, stops its peers, and lets the memory go."""
        if self._views:
            raise BufferError("an array still points into the allocated region; delete it first")
        self._core.close()
        self._registered = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Lease:
    """Lends a peer some pages under one key, from `PageList.lease`.

    Through the key they seem to lie end to end. A `with` or `async with` block revokes the lease at
    its end. So does collecting it, but that costs each RDMA lane that has used the key.
    """

    __module__ = "railyard"

    def __init__(self, pages: "PageList", core: _core.Lease) -> None:
        self._pages = pages
        self._core = core
        self._key = core.key()

    @property
    def key(self) -> bytes:
        """What the peer needs to reach the pages."""
        return self._key

    def _revoke(self) -> Operation[None]:
        """Returns once no peer can reach the pages through the key, so that they can be reused."""
        _process.require_unforked()
        node = self._pages._node
        submit = partial(self._core.revoke, node._workers[0])
        return Operation(self, node._polled(0), submit, must_end=True)

    revoke = blocking(_revoke)
    revoke_async = started(_revoke)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.revoke()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self.revoke_async()


class PageList:
    """Cuts regions of one node into pages of `page_size` bytes, such as the layers of a cache.

    The pages count from 0, through the regions in the order given. The list keeps those alive.
    """

    __module__ = "railyard"

    def __init__(self, regions: Region | Iterable[Region], page_size: int) -> None:
        _process.require_unforked()
        self._regions = tuple(regions) if isinstance(regions, Iterable) else (regions,)
        if not self._regions:
            raise ValueError("a page list needs at least one region")
        for region in self._regions:
            if not isinstance(region, Region):
                raise type_error("each region", "a Region, from Node.register", region)
        self._node = self._regions[0].node
        self._on_device = any(region._on_device for region in self._regions)
        self._is_read_only = any(region._is_read_only for region in self._regions)
        cores = [region._core for region in self._regions]
        self._core = _core.PageList.create(cores, integer("page_size", page_size))

    def __len__(self) -> int:
        return self._core.size()

    def lease(self, indices: Indices, rights: Rights = "read_write") -> Lease:
        """Makes one key to these pages and no others, which can be revoked."""
        self._node._require_running()
        pages = indices_of("indices", indices)
        return Lease(self, self._core.lease(pages, choice("rights", rights, RIGHTS)))


class RemotePageList:
    """Cuts the memory under a peer's keys, of regions or leases, into pages as `PageList` does."""

    __module__ = "railyard"

    def __init__(self, keys: bytes | Iterable[bytes], page_size: int) -> None:
        is_one = isinstance(keys, bytes | bytearray | memoryview) or not isinstance(keys, Iterable)
        each: Iterable[object] = [keys] if is_one else keys
        encoded = [small_bytes("a key", key) for key in each]
        self._core = _core.RemotePageList.create(encoded, integer("page_size", page_size))

    def __len__(self) -> int:
        return self._core.size()
