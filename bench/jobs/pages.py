"""Transfers of shuffled pages that are never adjacent, beside Mooncake, NIXL and bare copies."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from importlib.util import find_spec
from multiprocessing import get_context
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from .harness import (
    CLIENT_CORE,
    GIB,
    HOST,
    KIB,
    LOOPS,
    MIB,
    PINWISE,
    SERVER_CORE,
    SERVERS,
    TURN,
    Job,
    Measure,
    Missing,
    field,
    pair,
    run,
    size_text,
)

# Each engine's Python module.
MODULES = {"Mooncake": "mooncake", "NIXL": "nixl_cu12", "bare sockets": "numpy"}


@dataclass(frozen=True)
class Shape:
    count: int
    size: int
    writes: bool = True

    @property
    def name(self) -> str:
        return f"{'write' if self.writes else 'read'} {self.count:,} x {size_text(self.size)}"

    @property
    def unit(self) -> tuple[str, float]:
        """Its name, and what multiplies transfers a second into it."""
        return ("k/s", 1e-3) if self.count == 1 else ("GiB/s", self.count * self.size / GIB)


TINY = Shape(1, 64)
SMALL = Shape(1024, 4 * KIB)
MEDIUM = Shape(256, 64 * KIB)
LARGE = Shape(32, MIB)
ROOM = 2 * LARGE.count * LARGE.size


def work(engine: str, device: str, core: int, control: Connection) -> None:
    # Only the ends need numpy.
    from . import engines

    engines.work(engine, device, core, ROOM, control)


class End:
    """The process of one end, seen from outside."""

    def __init__(self, engine: str, device: str, core: int) -> None:
        self.control, theirs = get_context("spawn").Pipe()
        self.process = get_context("spawn").Process(
            target=work, args=(engine, device, core, theirs)
        )
        self.process.start()
        SERVERS.callback(self.process.kill)
        theirs.close()

    def load(self) -> None:
        self.control.recv()
        self.before = self.resident()
        self.ask("load")

    def ask(self, *command: object) -> Any:
        self.control.send(command)
        return self.control.recv()

    def resident(self) -> int:
        rollup = Path(f"/proc/{self.process.pid}/smaps_rollup").read_text()
        return KIB * int(rollup.split("Rss:")[1].split()[0])


class Ends:
    """They last, since some engines take a second to start."""

    def __init__(self, engine: str, device: str) -> None:
        for module in ["numpy", MODULES.get(engine, "pinwise")]:
            if not find_spec(module):
                raise Missing(f"this Python has no {module}")
        self.initiator = End(engine, device, CLIENT_CORE)
        self.target = End(engine, device, SERVER_CORE)
        self.initiator.load()
        self.target.load()
        self.shape: Shape | None = None

    def rate(self, shape: Shape) -> float:
        """Transfers a second. A shape's first turn also compares the bytes."""
        is_new = shape != self.shape
        if is_new:
            self.shape = shape
            self.initiator.control.send(("shape", shape.count, shape.size, shape.writes))
            self.offer = self.target.ask("shape", shape.count, shape.size, not shape.writes)
            self.initiator.control.recv()
        self.target.control.send(("serve", shape.writes))
        seconds = float(self.initiator.ask("time", self.offer, shape.writes, TURN))
        self.target.ask("pause")
        if is_new:
            checksum, has_strays = self.target.ask("sum")
            if has_strays or self.initiator.ask("sum") != (checksum, False):
                raise ValueError("an engine moved wrong bytes")
        return 1 / seconds

    def resident(self) -> float:
        """MiB beyond Python, numpy and the pages, at the end that has more."""
        self.rate(MEDIUM)
        return max(end.resident() - end.before for end in [self.initiator, self.target]) / MIB


ends = cache(Ends)


def python(engine: str, device: str, shape: Shape) -> Measure:
    return lambda: ends(engine, device).rate(shape) * shape.unit[1]


def resident(engine: str) -> Measure:
    return lambda: ends(engine, "soft").resident()


@cache
def build_ring() -> None:
    run(["gcc", "-O2", "-pthread", "-o", "ring", Path(__file__).with_name("ring.c")])


def bare_ring(shape: Shape) -> tuple[str, Measure]:
    def turn() -> float:
        build_ring()
        return float(run(["./ring", shape.count, shape.size, TURN]))

    return "a bare ring", turn


def job(way: str, device: str, shape: Shape, ours: Measure, *peers: str) -> Job:
    theirs = [(peer, python(peer, device, shape)) for peer in peers]
    return Job(f"{way} {shape.name}", device, shape.unit[0], ours, theirs)


def jobs() -> Iterator[Job]:
    way = "transfer, Python:"
    for shape in [
        TINY,
        Shape(3000, 1000),
        Shape(3000, 1000, writes=False),
        SMALL,
        Shape(90, 200_000, writes=False),
        MEDIUM,
        LARGE,
    ]:
        yield job(way, "soft", shape, python("pinwise", "soft", shape), *MODULES)
    for shape in [TINY, SMALL, MEDIUM, LARGE]:
        on_shm = job(way, "shm", shape, python("pinwise", "shm", shape), "NIXL")
        yield on_shm if shape is TINY else replace(on_shm, peers=[*on_shm.peers, bare_ring(shape)])

    address = f"{HOST}:{{port}}"
    for shape in [TINY, MEDIUM]:
        yield job("transfer, asyncio:", "soft", shape, python("asyncio", "soft", shape), "NIXL")
        ours = python("pinwise.mooncake", "soft", shape)
        yield job("transfer, `pinwise.mooncake`:", "soft", shape, ours, "Mooncake")
        for style in ["blocking", "async"]:
            both = ["soft", address, shape.count, shape.size]
            client = [LOOPS, "transfer", "call", *both, style, TURN]
            ours = pair([LOOPS, "transfer", "serve", *both], client, scale=shape.unit[1])
            yield job(f"transfer, {style}:", "soft", shape, ours, "NIXL")
    for shape in [SMALL, MEDIUM]:
        server = [PINWISE, "transfer", "serve", "-d", "soft", "--listen", address]
        client = [PINWISE, "transfer", "bench", "-d", "soft", address, "--json", "-D", TURN]
        client += ["--pages", shape.count, "-s", shape.size]
        ours = pair(server, client, field("bytes_per_second"), 1 / GIB)
        yield job("`transfer bench`,", "soft", shape, ours, "NIXL")

    peers = [(engine, resident(engine)) for engine in ["Mooncake", "NIXL"]]
    yield Job(f"{way} resident memory", "soft", "MiB", resident("pinwise"), peers)
