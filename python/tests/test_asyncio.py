"""Coroutines, their cancellation, and loops that end."""

import asyncio
import gc
import os

import numpy as np
import pytest
from conftest import PAGES, until

import pinwise


async def started(stalled):
    task = asyncio.create_task(stalled.engine.read(stalled.peer.ticket, stalled.region))
    await asyncio.sleep(0)
    until(lambda: stalled.engine.stats()["transfers"])
    return task


def test_many_at_once_need_no_thread(pair):
    async def move(page):
        async with pair.remote.lease([page], access="write") as lease:
            writing = pair.engine.write(lease.ticket, pair.local, [page], notice=bytes([page]))
            notice, _ = await asyncio.gather(lease.completed(), writing)
        assert lease.ended
        return notice[0]

    async def main():
        await move(0)
        threads = set(os.listdir("/proc/self/task"))
        assert await asyncio.gather(*map(move, range(PAGES))) == list(range(PAGES))
        assert set(os.listdir("/proc/self/task")) <= threads

    asyncio.run(main())
    assert np.array_equal(pair.target, pair.source)


def test_one_lease_serves_loop_after_loop(pair):
    lease = pair.remote.lease(access="write")

    async def main():
        await pair.engine.start_write(lease.ticket, pair.local)
        await lease.completed()

    asyncio.run(main())
    gc.collect()
    descriptors = len(os.listdir("/proc/self/fd"))
    for _ in range(50):
        asyncio.run(main())
    gc.collect()
    assert len(os.listdir("/proc/self/fd")) < descriptors + 10


@pytest.mark.parametrize("times", [1, 2])
def test_cancelling_a_task_cancels_its_transfer(stalled, times):
    async def main():
        task = await started(stalled)
        for _ in range(times):
            task.cancel()
            await asyncio.sleep(0)
        with pytest.raises(asyncio.CancelledError):
            await task
        assert stalled.engine.stats()["transfers"] == 0
        stalled.assert_nothing_lands()

    asyncio.run(main())


@pytest.mark.parametrize("timeout", [0, 0.1])
def test_a_timeout_of_asyncio_cancels(stalled, timeout):
    async def main():
        reading = stalled.engine.read(stalled.peer.ticket, stalled.region)
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(reading, timeout)
        stalled.assert_nothing_lands()

    asyncio.run(main())


def test_a_closed_loop_cancels_what_it_leaves(stalled):
    loop = asyncio.new_event_loop()
    loop.run_until_complete(started(stalled))
    loop.close()
    del loop
    gc.collect()
    assert stalled.engine.stats()["transfers"] == 0
    stalled.assert_nothing_lands()


def test_a_transfer_may_end_after_its_loop(stalled):
    loop = asyncio.new_event_loop()
    task = loop.run_until_complete(started(stalled))
    loop.close()
    stalled.peer.resume()
    until(lambda: stalled.engine.stats()["transfers"] == 0)
    assert not task.done()


def test_a_cancelled_wait_loses_no_notice(pair):
    async def main():
        lease = pair.remote.lease(access="write")
        first = asyncio.create_task(lease.completed())
        second = asyncio.create_task(lease.completed())
        await asyncio.sleep(0)
        pair.engine.write_blocking(lease.ticket, pair.local, notice=b"kept")
        first.cancel()
        assert await second == b"kept"

    asyncio.run(main())


def test_a_waiter_learns_that_its_lease_has_ended(pair):
    async def main():
        lease = pair.remote.lease(access="write")
        waiting = asyncio.create_task(lease.completed())
        await asyncio.sleep(0)
        await lease.revoke_async()
        with pytest.raises(pinwise.Stale):
            await waiting
        with pytest.raises(pinwise.Stale):
            await pair.engine.write(lease.ticket, pair.local)

    asyncio.run(main())
