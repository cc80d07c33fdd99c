"""The coroutines that the compiled classes return. `src/pending.rs` is the other half.

Each event loop watches one eventfd, by which the engines' threads say what to poll again.
"""

import asyncio
import weakref
from collections.abc import Callable

from pinwise._native import Lease, Pending, Transfer, Wakeups


class Waiters:
    """The tasks of one event loop that wait for an engine."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.wakeups = Wakeups()
        self.futures: dict[int, asyncio.Future[None]] = {}
        loop.add_reader(self.wakeups.fileno(), self.wake)

    def wake(self) -> None:
        for token in self.wakeups.take():
            future = self.futures.get(token)
            if future is not None and not future.done():
                future.set_result(None)


# Only the loop's reader keeps its waiters. So closing a loop frees the tasks that it leaves, and
# that cancels their transfers.
_waiters: weakref.WeakKeyDictionary[asyncio.AbstractEventLoop, weakref.ref[Waiters]]
_waiters = weakref.WeakKeyDictionary()


def waiters_of(loop: asyncio.AbstractEventLoop) -> Waiters:
    known = _waiters.get(loop)
    waiters = known() if known else None
    if waiters is None:
        waiters = Waiters(loop)
        _waiters[loop] = weakref.ref(waiters)
    return waiters


async def result(pending: Pending) -> bytes:
    loop = asyncio.get_running_loop()
    waiters = waiters_of(loop)
    # An id may be used again, but a late wake-up only costs its new owner a poll.
    token = id(pending)
    try:
        while (value := pending.poll(waiters.wakeups, token)) is None:
            future = waiters.futures[token] = loop.create_future()
            await future
        return value
    finally:
        waiters.futures.pop(token, None)
        pending.close()


async def finish(started: Transfer) -> None:
    try:
        await result(started._ending())
    except asyncio.CancelledError:
        await result(started._cancelling())
        raise
    finally:
        # This blocks only after a second cancellation, or when the coroutine is closed.
        started.cancel()


async def transfer(start: Callable[[], Transfer]) -> None:
    await finish(start())


async def completed(lease: Lease) -> bytes:
    return await result(lease._next_notice())


async def revoke_async(lease: Lease) -> None:
    try:
        await result(lease._revoking())
    finally:
        # However this ends, the caller will use the pages next.
        if not lease.ended:
            lease.revoke()


async def enter(lease: Lease) -> Lease:
    return lease
