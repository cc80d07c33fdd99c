"""One end of each transfer engine in Python, as a process that `pages` commands."""

import asyncio
import ctypes
import importlib
import os
import socket
import time
import zlib
from collections.abc import Callable
from functools import partial
from multiprocessing.connection import Connection
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .harness import HOST

Pages = NDArray[np.int64]
Run = Callable[[], Any]


class End:
    """One end of an engine. The target offers pages, and the initiator moves them."""

    def __init__(self, memory: NDArray[np.uint8], device: str) -> None:
        self.base = memory.ctypes.data

    def offer(self, pages: Pages, size: int) -> Any:
        """What the initiator needs to know."""
        raise NotImplementedError

    def prepare(self, offer: Any, pages: Pages, size: int, writes: bool) -> Run:
        """A call that moves the pages once, and returns when they have landed."""
        raise NotImplementedError

    def repeat(self, run: Run, seconds: float) -> float:
        """The mean time of a call."""
        run()
        times = 0
        started = time.perf_counter()
        while (elapsed := time.perf_counter() - started) < seconds:
            run()
            times += 1
        return elapsed / times

    def serve(self, control: Connection, writes: bool) -> None:
        """What the target must do until the next command."""

    def finish(self) -> None:
        """What the initiator does after its turn."""


class Pinwise(End):
    def __init__(self, memory: NDArray[np.uint8], device: str) -> None:
        import pinwise

        self.engine = pinwise.Engine(device, listen=HOST)
        self.region = self.engine.register(memory)

    def offer(self, pages: Pages, size: int) -> Any:
        self.lease = self.region.lease(pages, page_bytes=size, access="read-write", timeout=None)
        return self.lease.ticket

    def prepare(self, offer: Any, pages: Pages, size: int, writes: bool) -> Run:
        # The other engines send no notice either.
        call = self.engine.write_blocking if writes else self.engine.read_blocking
        return partial(call, offer, self.region, pages, page_bytes=size, notice=None)


class Asyncio(Pinwise):
    def prepare(self, offer: Any, pages: Pages, size: int, writes: bool) -> Run:
        call = self.engine.write if writes else self.engine.read
        return partial(call, offer, self.region, pages, page_bytes=size, notice=None)

    def repeat(self, run: Run, seconds: float) -> float:
        async def loop() -> float:
            await run()
            times = 0
            started = time.perf_counter()
            while (elapsed := time.perf_counter() - started) < seconds:
                await run()
                times += 1
            return elapsed / times

        return asyncio.run(loop())


class Mooncake(End):
    module = "mooncake.engine"

    def __init__(self, memory: NDArray[np.uint8], device: str) -> None:
        super().__init__(memory, device)
        os.environ.update(MC_FORCE_TCP="1", MC_LOG_LEVEL="ERROR", GLOG_minloglevel="2")
        self.engine = importlib.import_module(self.module).TransferEngine()
        assert self.engine.initialize(HOST, "P2PHANDSHAKE", "tcp", "") == 0
        assert self.engine.register_memory(self.base, memory.nbytes) == 0

    def offer(self, pages: Pages, size: int) -> Any:
        return f"{HOST}:{self.engine.get_rpc_port()}", (self.base + pages * size).tolist()

    def prepare(self, offer: Any, pages: Pages, size: int, writes: bool) -> Run:
        peer, remote = offer
        local = (self.base + pages * size).tolist()
        lengths = [size] * len(pages)
        call = getattr(self.engine, f"batch_transfer_sync_{'write' if writes else 'read'}")

        def run() -> None:
            assert call(peer, local, remote, lengths) == 0

        # One page only: a long batch overflows Mooncake's queue unless its I/O thread goes first.
        assert call(peer, local[:1], remote[:1], lengths[:1]) == 0
        if self.module == Mooncake.module:
            # Its caller spins beside its I/O thread, which has been started by now.
            os.sched_setscheduler(0, os.SCHED_IDLE, os.sched_param(0))
        return run


class PinwiseAsMooncake(Mooncake):
    module = "pinwise.mooncake"


class Nixl(End):
    """Both ends poll, as its progress thread would spin beside them. A request is built once."""

    def __init__(self, memory: NDArray[np.uint8], device: str) -> None:
        super().__init__(memory, device)
        # By default, UCX takes shared memory on one host.
        transports = "tcp" if device == "soft" else "all"
        os.environ.update(UCX_TLS=transports, UCX_NET_DEVICES="lo", NIXL_LOG_LEVEL="ERROR")
        api = importlib.import_module("nixl_cu12._api")
        config = api.nixl_agent_config(enable_prog_thread=False)
        self.agent = api.nixl_agent(str(os.getpid()), config)
        self.agent.register_memory([(self.base, memory.nbytes, 0, "")], "DRAM")
        self.peer: str | None = None

    def ranges(self, pages: Pages, size: int) -> list[tuple[int, int, int]]:
        return [(self.base + page * size, size, 0) for page in pages.tolist()]

    def offer(self, pages: Pages, size: int) -> Any:
        return self.agent.get_agent_metadata(), self.ranges(pages, size)

    def prepare(self, offer: Any, pages: Pages, size: int, writes: bool) -> Run:
        agent = self.agent
        self.peer = self.peer or agent.add_remote_agent(offer[0])
        local = agent.get_xfer_descs(self.ranges(pages, size), "DRAM")
        remote = agent.get_xfer_descs(offer[1], "DRAM")
        request = agent.initialize_xfer("WRITE" if writes else "READ", local, remote, self.peer)

        def run() -> None:
            state = agent.transfer(request)
            while state == "PROC":
                state = agent.check_xfer_state(request)
            assert state == "DONE"

        return run

    def serve(self, control: Connection, writes: bool) -> None:
        while not control.poll():
            for _ in range(2000):
                self.agent.get_new_notifs()


class Sockets(End):
    """A blocking socket, which gathers and scatters by lists that are built once."""

    READ = b"r"

    def __init__(self, memory: NDArray[np.uint8], device: str) -> None:
        super().__init__(memory, device)
        self.libc = ctypes.CDLL(None)
        self.libc.recvmsg.restype = self.libc.sendmsg.restype = ctypes.c_ssize_t
        self.listener = self.tuned()
        self.listener.bind((HOST, 0))
        self.listener.listen()
        self.stream: socket.socket | None = None

    def tuned(self) -> socket.socket:
        stream = socket.socket()
        stream.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        return stream

    def describe(self, pages: Pages, size: int) -> None:
        """Builds a `msghdr` for each 1,024 pages, which is all that one call takes."""
        self.vectors = np.column_stack([self.base + pages * size, np.full(len(pages), size)])
        self.headers = []
        for start in range(0, len(pages), 1024):
            part = self.vectors[start : start + 1024]
            header = (ctypes.c_size_t * 7)(0, 0, part.ctypes.data, len(part))
            self.headers.append((header, len(part) * size))

    def move(self, stream: socket.socket, sends: bool) -> None:
        call, flags = (self.libc.sendmsg, 0) if sends else (self.libc.recvmsg, socket.MSG_WAITALL)
        for header, length in self.headers:
            assert call(stream.fileno(), header, flags) == length

    def offer(self, pages: Pages, size: int) -> Any:
        self.describe(pages, size)
        return self.listener.getsockname()

    def prepare(self, offer: Any, pages: Pages, size: int, writes: bool) -> Run:
        self.describe(pages, size)
        if self.stream is None:
            self.stream = self.tuned()
            self.stream.connect(offer)
        stream = self.stream

        def write() -> None:
            self.move(stream, sends=True)
            stream.recv(1)

        def read() -> None:
            stream.send(self.READ)
            self.move(stream, sends=False)

        return write if writes else read

    def serve(self, control: Connection, writes: bool) -> None:
        self.stream = self.stream or self.listener.accept()[0]
        # The pages hold no 0, which is what ends a turn.
        while self.stream.recv(1, socket.MSG_PEEK) != b"\0":
            if writes:
                self.move(self.stream, sends=False)
                self.stream.send(self.READ)
            else:
                self.stream.recv(1)
                self.move(self.stream, sends=True)
        self.stream.recv(1)

    def finish(self) -> None:
        assert self.stream
        self.stream.send(b"\0")


ENGINES: dict[str, type[End]] = {
    "pinwise": Pinwise,
    "asyncio": Asyncio,
    "pinwise.mooncake": PinwiseAsMooncake,
    "Mooncake": Mooncake,
    "NIXL": Nixl,
    "bare sockets": Sockets,
}


def work(name: str, device: str, core: int, room: int, control: Connection) -> None:
    """The process of one end, which does what `control` says."""
    os.sched_setaffinity(0, {core})
    memory = np.ones(room, np.uint8)
    random = np.random.default_rng(core)
    control.send(None)
    control.recv()
    end = ENGINES[name](memory, device)
    control.send(None)
    while True:
        match control.recv():
            case ("shape", count, size, is_source):
                pages = 2 * random.permutation(count)
                rows = memory[: 2 * count * size].reshape(-1, size)
                rows[:] = 0
                if is_source:
                    # Each page is another stretch of the same noise.
                    noise = np.random.default_rng(1).integers(1, 256, size + count, np.uint8)
                    for number, page in enumerate(pages):
                        rows[page] = noise[number : number + size]
                run = None
                control.send(end.offer(pages, size))
            case ("serve", writes):
                end.serve(control, writes)
            case ("time", offer, writes, seconds):
                run = run or end.prepare(offer, pages, size, writes)
                mean = end.repeat(run, seconds)
                end.finish()
                control.send(mean)
            case ("sum",):
                checksum = 0
                for page in pages:
                    checksum = zlib.crc32(rows[page].data, checksum)
                control.send((checksum, bool(rows[1::2].any())))
            case ("pause",):
                control.send(None)
