"""A prefill process hands a request's pages of a KV cache to a decode process."""

import asyncio
from multiprocessing import Pipe, get_context
from multiprocessing.connection import Connection

import numpy as np

import pinwise

SHAPE = (256, 2, 16, 8, 64)  # pages of 32 KiB: keys and values of 16 tokens, for 8 heads


def prefill(channel: Connection) -> None:
    engine = pinwise.Engine("soft", listen="127.0.0.1")  # Engine() takes every card
    kv = np.zeros(SHAPE, np.float16)
    cache = engine.register(kv)
    pages = [7, 3, 200]
    for number, page in enumerate(pages, start=1):
        kv[page] = number  # the model runs
    engine.write_blocking(channel.recv_bytes(), cache, pages, notice=b"request 1")


async def decode(channel: Connection) -> None:
    engine = pinwise.Engine("soft", listen="127.0.0.1")
    kv = np.zeros(SHAPE, np.float16)
    cache = engine.register(kv)
    pages = [40, 41, 9]
    async with cache.lease(pages, access="write", timeout=30) as lease:
        channel.send_bytes(lease.ticket)
        notice = await lease.completed()
    # However the block was left, no byte lands in these pages any more.
    print(notice.decode(), "has arrived:", [float(kv[page].mean()) for page in pages])


if __name__ == "__main__":
    ours, theirs = Pipe()
    get_context("spawn").Process(target=prefill, args=(theirs,)).start()
    asyncio.run(decode(ours))
