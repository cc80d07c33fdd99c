"""Moves pages of host and GPU memory between hosts by RDMA, and no byte lands late.

The owner of memory registers it with an `Engine`, and gives a `Lease` on some pages. A peer that
has the lease's ticket reads or writes them. Once the lease has ended, nothing does.
"""

from pinwise._errors import (
    Cancelled,
    Error,
    InvalidInput,
    OverBudget,
    Rejected,
    Stale,
    TimedOut,
    Unreachable,
)
from pinwise._native import Engine, Lease, Ranges, Region, Transfer, __version__

__all__ = [
    "Cancelled",
    "Engine",
    "Error",
    "InvalidInput",
    "Lease",
    "OverBudget",
    "Ranges",
    "Region",
    "Rejected",
    "Stale",
    "TimedOut",
    "Transfer",
    "Unreachable",
    "__version__",
]
