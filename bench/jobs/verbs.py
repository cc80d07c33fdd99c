"""`pinwise bench`, beside UCX's perftest and bare sockets."""

import os
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import patch

from .harness import (
    HOST,
    KIB,
    LOOPS,
    MIB,
    PINWISE,
    SERVERS,
    Job,
    Measure,
    field,
    pair,
    rate_unit,
    size_text,
)

UCX_TRANSPORTS = {"soft": "tcp", "shm": "posix,cma"}
SEND_BUFFER = Path("/proc/sys/net/ipv4/tcp_wmem")


def tuned(measure: Measure) -> Measure:
    """Peers are at their fastest when the socket's buffer fits in the processor's cache."""

    def turn() -> float:
        SERVERS.callback(SEND_BUFFER.write_text, SEND_BUFFER.read_text())
        SEND_BUFFER.write_text("4096 16384 524288")
        return measure()

    return turn


def pinwise(device: str, test: str, size: int, count: int, *flags: str) -> Measure:
    server = [PINWISE, "bench", test, "-d", device, "-p", "{port}", "--json"]
    server += ["-s", size, "-n", count, *flags]
    if test.endswith("-lat"):
        return tuned(pair(server, [*server, HOST], field("results", 0, "median_us")))
    figure = field("results", 0, "messages_per_second")
    return tuned(pair(server, [*server, HOST], figure, rate_unit(size)[1]))


def ucx(device: str, test: str, size: int, count: int) -> tuple[str, Measure]:
    def figure(output: str) -> float:
        # Iterations; median, last and overall latency; two bandwidths; last and overall rate.
        fields = output.strip().splitlines()[-1].split(",")
        return float(fields[1]) if test.endswith("_lat") else float(fields[-1]) * rate_unit(size)[1]

    server = ["ucx_perftest", "-p", "{port}"]
    client = [*server, HOST, "-t", test, "-s", size, "-n", count, "-w", count // 20, "-f", "-v"]
    measure = tuned(pair(server, client, figure))

    def turn() -> float:
        with patch.dict(os.environ, UCX_TLS=UCX_TRANSPORTS[device], UCX_NET_DEVICES="lo"):
            return measure()

    return "UCX", turn


def bare(test: str, size: int, count: int, *rest: object) -> tuple[str, Measure]:
    server, client = (
        [LOOPS, "sockets", test, role, "{port}", size, count, *rest]
        for role in ["server", "client"]
    )
    scale = rate_unit(size)[1] if test == "stream" else 1
    return "bare sockets", tuned(pair(server, client, scale=scale))


def job(
    device: str, test: str, size: int, count: int, *peers: tuple[str, Measure], flag: str = ""
) -> Job:
    name = f"`{f'bench {test} {flag}'.strip()}`, {size_text(size)}"
    unit = "µs" if test.endswith("-lat") else rate_unit(size)[0]
    return Job(name, device, unit, pinwise(device, test, size, count, *flag.split()), peers)


def jobs() -> Iterator[Job]:
    # Each count takes about a turn.
    sockets = bare("stream", 8, 6_000_000, 1024, "spin")
    yield job("soft", "write-bw", 8, 2_000_000, ucx("soft", "tag_bw", 8, 15_000), sockets)
    sockets = bare("pingpong", 8, 10_000)
    yield job("soft", "send-lat", 8, 10_000, ucx("soft", "tag_lat", 8, 10_000), sockets)
    for size, count, batches in [(64 * KIB, 8000, [4, 16]), (MIB, 500, [1, 4])]:
        peers = [ucx("soft", "ucp_put_bw", size, count)]
        peers += [bare("stream", size, count, n, way) for n in batches for way in ["spin", "block"]]
        yield job("soft", "write-bw", size, count, *peers)
    for test, theirs in [("read-bw", "ucp_get"), ("send-bw", "tag_bw")]:
        yield job("soft", test, 300_000, 1500, ucx("soft", theirs, 300_000, 600))
    plain = "itself without", pinwise("soft", "write-bw", 64 * KIB, 8000)
    yield job("soft", "write-bw", 64 * KIB, 8000, plain, flag="--crc")

    for size, count in [(8, 1_000_000), (64 * KIB, 15_000), (MIB, 1000)]:
        yield job("shm", "send-bw", size, count, ucx("shm", "tag_bw", size, count))
    yield job("shm", "send-lat", 8, 100_000, ucx("shm", "tag_lat", 8, 100_000))
