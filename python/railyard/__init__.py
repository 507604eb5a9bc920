"""Moves messages, and host or GPU memory, between processes, over shared memory, TCP and RDMA.

Start a `Node`, set its handlers, and `connect` it to a peer for a `Session`. Each operation has a
blocking form, and one whose name ends in `_async` and which returns an awaitable `Operation`.
"""

from ._arguments import Memory, copy
from ._core import version as __version__
from ._errors import Error
from ._memory import Lease, PageList, Region, RemotePageList
from ._node import Claim, Envelope, Node
from ._operation import Operation
from ._queue import CompletionQueue
from ._session import Session, SessionInfo

__all__ = [
    "Claim",
    "CompletionQueue",
    "Envelope",
    "Error",
    "Lease",
    "Memory",
    "Node",
    "Operation",
    "PageList",
    "Region",
    "RemotePageList",
    "Session",
    "SessionInfo",
    "__version__",
    "copy",
]
