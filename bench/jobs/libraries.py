"""The core library, RPC, the byte stream and RDS, beside sockets and libtirpc."""

import subprocess
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from .harness import (
    CLIENT_CORE,
    HOST,
    KIB,
    LOOPS,
    MIB,
    PINWISE,
    SERVER_CORE,
    TURN,
    Job,
    Measure,
    Missing,
    field,
    pair,
    rate_unit,
    run,
    serving,
    size_text,
)

ADDRESS = f"{HOST}:{{port}}"
RDS_PORT = 18634


def loops(library: str, kind: str, size: int, *both: object) -> Measure:
    """Both ends are given the same."""
    server = [LOOPS, library, "serve", kind, ADDRESS, size, *both]
    client = [LOOPS, library, "call", kind, ADDRESS, size, *both, TURN]
    return pair(server, client, scale=rate_unit(size)[1])


def core() -> Iterator[Job]:
    for size in [200, 150_000]:
        peers = {
            "blocking": ("TCP", loops("messages", "tcp", size, "blocking")),
            "async": ("tokio's TCP", loops("stream", "tcp", size, "echo")),
        }
        for style, peer in peers.items():
            name = f"core, {style}: echoes of {size_text(size)}"
            ours = loops("messages", "soft", size, style)
            yield Job(name, "soft", rate_unit(size)[0], ours, [peer])


def stream() -> Iterator[Job]:
    sockets = {"soft": ("tokio's TCP", "tcp"), "shm": ("a Unix socket", "unix")}
    for device, (peer, kind) in sockets.items():
        for size in [64, 5000, 100_000, 4 * MIB] if device == "soft" else [64, 100_000]:
            for shape in ["echo", "one-way"]:
                name = f"stream, async: {shape}, {size_text(size)}"
                ours = loops("stream", device, size, shape)
                theirs = loops("stream", kind, size, shape)
                yield Job(name, device, rate_unit(size)[0], ours, [(peer, theirs)])


@cache
def build_tirpc() -> None:
    source = Path(__file__).with_name("tirpc.c")
    try:
        run(["gcc", "-O2", "-I/usr/include/tirpc", "-o", "tirpc", source, "-ltirpc"])
    except subprocess.SubprocessError as error:
        raise Missing("cannot build with libtirpc-dev") from error


def tirpc(device: str, depth: int) -> tuple[str, Measure]:
    place = "{port}" if device == "soft" else "@tirpc:{port}"
    measure = pair(["./tirpc", "serve", place], ["./tirpc", "call", place, depth, TURN], scale=1e-3)

    def turn() -> float:
        build_tirpc()
        return measure()

    return "libtirpc", turn


def calls(kind: str, style: str, tasks: int, size: int) -> Measure:
    """Tokio has a thread for each core, so neither end is pinned."""
    server = [LOOPS, "rpc", "serve", kind, ADDRESS]
    client = [LOOPS, "rpc", "call", kind, ADDRESS, style, tasks, size, TURN]
    return pair(server, client, scale=rate_unit(size)[1], is_pinned=False)


def rpc() -> Iterator[Job]:
    for device in ["soft", "shm"]:
        for depth in [1, 64]:
            server = [PINWISE, "rpc", "serve", "-d", device, "--listen", ADDRESS]
            client = [PINWISE, "rpc", "bench", "-d", device, ADDRESS, "--json"]
            client += ["--depth", depth, "-D", 2 * TURN]
            ours = pair(server, client, field("calls_per_second"), 1e-3)
            name = f"`rpc bench`, null calls, {depth} in flight"
            yield Job(name, device, "k/s", ours, [tirpc(device, depth)])
    for style, tasks, size in [
        ("blocking", 1, 0),
        ("blocking", 1, 300_000),
        ("async", 1, 0),
        ("async", 64, 0),
        ("async", 64, 4 * KIB),
        ("async", 8, 300_000),
        ("on-tokio", 1, 0),
        ("on-tokio", 64, 0),
        ("on-tokio", 64, 4 * KIB),
    ]:
        what = f"replies of {size_text(size)}" if size else "null calls"
        name = f"rpc, {style}: {what}, {tasks} at once"
        peer = "tokio's TCP", calls("tcp", "async", tasks, size)
        yield Job(name, "soft", rate_unit(size)[0], calls("soft", style, tasks, size), [peer])
    name = "rpc, async: replies of 4 KiB under a bound of 4 MiB, 64 at once"
    exact = "an exact bound", calls("soft", "async", 64, 4 * KIB)
    yield Job(name, "soft", "k/s", calls("soft", "generous", 64, 4 * KIB), [exact])


def bounce(kind: str, style: str, size: int) -> Measure:
    start = [LOOPS, "rds", kind, *(["async"] if style == "async" else [])]
    server = [*start, "127.0.8.2:4000", "echo"]
    client = [*start, "127.0.8.1:0", "bounce", "127.0.8.2:4000", size, 1500]
    return pair(server, client, port=4000 if kind == "udp" else RDS_PORT)


def flood(kind: str, size: int) -> Measure:
    """Counts datagrams where they are read. The sender listens too, and outlasts the reader."""

    def turn() -> float:
        sender = [LOOPS, "rds", kind, "127.0.8.1:4001", "flood", "127.0.8.2:4000", size, 60]
        with serving(sender, 4001 if kind == "udp" else RDS_PORT, CLIENT_CORE):
            reader = [LOOPS, "rds", kind, "127.0.8.2:4000", "sink", TURN]
            return float(run(reader, SERVER_CORE)) * rate_unit(size)[1]

    return turn


def rds() -> Iterator[Job]:
    for style in ["blocking", "async"]:
        for size in [200, 60_000]:
            name = f"rds, {style}: a round trip of {size_text(size)}"
            peer = "UDP", bounce("udp", style, size)
            yield Job(name, "soft", "µs", bounce("soft", style, size), [peer])
    for size in [64, 60_000]:
        name = f"rds, blocking: one-way, {size_text(size)}"
        yield Job(
            name, "soft", rate_unit(size)[0], flood("soft", size), [("UDP", flood("udp", size))]
        )
    server = [PINWISE, "rds", "stress", "--device", "soft", "-r", "127.0.8.2", "-p", "{port}"]
    client = [PINWISE, "rds", "stress", "--device", "soft", "-r", "127.0.8.1", "-p", "{port}"]
    client += ["-s", "127.0.8.2", "-o", "-q", 1000, "-a", 1000, "-T", 2 * TURN, "-z", "--json"]
    ours = pair(server, client, field("average", "round_trip_us"))
    name = "`rds stress`, a round trip of 1,000 B"
    yield Job(name, "soft", "µs", ours, [("UDP", bounce("udp", "blocking", 1000))])


def jobs() -> Iterator[Job]:
    for library in [core, stream, rpc, rds]:
        yield from library()
