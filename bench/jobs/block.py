"""`pinwise block` and the RNBD library, beside nbdcopy and `qemu-img` against qemu-nbd."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import cache, lru_cache
from pathlib import Path

from .harness import (
    GIB,
    HOST,
    KIB,
    LOOPS,
    MIB,
    PINWISE,
    SERVERS,
    TURN,
    Command,
    Job,
    Measure,
    field,
    milliseconds,
    rate_unit,
    run,
    serving,
    size_text,
)

RNBD = f"rnbd://{HOST}/disk"
NBD = f"nbd://{HOST}"
RNBD_PORT = 1234
NBD_PORT = 10809


@dataclass(frozen=True)
class Image:
    """A run of random bytes at each multiple of `every`, and holes between."""

    name: str
    size: int
    run: int = MIB
    every: int = MIB


DISK = Image("dense, 16 MiB", 16 * MIB)
IMAGES = [
    Image("1 MiB in 4 GiB", 4 * GIB, every=4 * GIB),
    Image("dense, 1 MiB", MIB),
    Image("dense, 200 MiB", 200 * MIB),
    Image("4 KiB in each 8 of 8 MiB", 8 * MIB, 4 * KIB, 8 * KIB),
    Image("64 KiB in each 256 of 64 MiB", 64 * MIB, 64 * KIB, 256 * KIB),
    DISK,
]


@lru_cache(maxsize=1)
def make_source(image: Image) -> None:
    data = os.urandom(image.run)
    with open("source", "wb") as source:
        source.truncate(image.size)
        for offset in range(0, image.size, image.every):
            os.pwrite(source.fileno(), data, offset)


@cache
def acknowledge_at_once() -> None:
    """With delayed ACKs, the peers stall for 90 ms in each copy, which would hide all else."""
    route = f"ip route change table local local {HOST} dev lo proto kernel scope host src {HOST}"
    run([*route.split(), "quickack", 1])
    SERVERS.callback(run, [*route.split(), "quickack", 0])


def server(is_ours: bool, disk: str) -> AbstractContextManager[int]:
    acknowledge_at_once()
    options = ["--read-only"] if disk == "source" else []
    if is_ours:
        command = [PINWISE, "block", "serve", "-d", "soft", "--listen", HOST, *options]
        return serving([*command, f"disk={disk}"], RNBD_PORT)
    options += ["--persistent", "--shared", "8", "--discard", "unmap"]
    return serving(["qemu-nbd", "-f", "raw", "-b", HOST, *options, disk], NBD_PORT)


def copy(image: Image, verb: str, command: Command) -> Measure:
    """From the page cache to an empty target, which is then compared."""

    def turn() -> float:
        make_source(image)
        Path("target").unlink(missing_ok=True)
        if verb == "put":
            run(["truncate", "--reference", "source", "target"])
        run(["sync", "--file-system", "."])
        with server(command[0] == PINWISE, "target" if verb == "put" else "source"):
            elapsed = milliseconds(command)
        run(["qemu-img", "compare", "-f", "raw", "-F", "raw", "source", "target"])
        return elapsed

    return turn


def copies() -> Iterator[Job]:
    # Every copy ends durable. By default, qemu-img never syncs.
    convert = ["qemu-img", "convert", "-t", "writeback", "-f", "raw", "-O", "raw"]
    commands: dict[str, list[Command]] = {
        "get": [
            [PINWISE, "block", "get", "-d", "soft", RNBD, "target"],
            ["nbdcopy", "--flush", NBD, "target"],
            [*convert, NBD, "target"],
        ],
        "put": [
            [PINWISE, "block", "put", "-d", "soft", "source", RNBD],
            ["nbdcopy", "--flush", "source", NBD],
            [*convert, "-n", "source", NBD],
        ],
    }
    for image in IMAGES:
        for verb, (ours, *theirs) in commands.items():
            peers = [(str(command[0]), copy(image, verb, command)) for command in theirs]
            yield Job(f"`block {verb}`, {image.name}", "soft", "ms", copy(image, verb, ours), peers)


def read(command: Command, size: int, figure: Callable[[str], float] = float) -> Measure:
    def turn() -> float:
        make_source(DISK)
        with server(command[0] != "qemu-img", "source"):
            return figure(run(command)) * rate_unit(size)[1]

    return turn


def qemu_reads(size: int, depth: int, count: int) -> tuple[str, Measure]:
    def figure(output: str) -> float:
        return count / float(re.findall(r"completed in ([\d.]+) seconds", output)[0])

    command = ["qemu-img", "bench", "-f", "raw", "-s", size, "-d", depth, "-c", count, NBD]
    return "qemu-img bench", read(command, size, figure)


def reads() -> Iterator[Job]:
    for size, count in [(4 * KIB, 1500), (MIB, 100)]:
        for style in ["blocking", "async"]:
            ours = read([LOOPS, "disk", f"{HOST}:{RNBD_PORT}", size, style, TURN], size)
            name = f"rnbd, {style}: reads of {size_text(size)}"
            yield Job(name, "soft", rate_unit(size)[0], ours, [qemu_reads(size, 1, count)])
    for size, count in [(4 * KIB, 5000), (64 * KIB, 2000)]:
        command = [PINWISE, "block", "bench", "-d", "soft", RNBD, "--sequential", "--json"]
        ours = read([*command, "-s", size, "-D", 2 * TURN], size, field("requests_per_second"))
        name = f"`block bench`, reads of {size_text(size)}, 16 in flight"
        yield Job(name, "soft", rate_unit(size)[0], ours, [qemu_reads(size, 16, count)])


def jobs() -> Iterator[Job]:
    yield from copies()
    yield from reads()
