"""The commands that inspect, as whole processes."""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

from .harness import HOST, PINWISE, PORTS, Command, Job, Measure, milliseconds, repeated, serving


def process(*command: object) -> Measure:
    return repeated(partial(milliseconds, command))


def beside_server(*command: object) -> Measure:
    """`{pid}` and `{address}` in a word are those of an RPC server."""

    def turn() -> float:
        port = next(PORTS)
        address = f"{HOST}:{port}"
        with serving([PINWISE, "rpc", "serve", "-d", "soft", "--listen", address], port) as pid:
            return process(*(str(word).format(pid=pid, address=address) for word in command))()

    return turn


def fabric_test(hosts: int) -> float:
    ports = [next(PORTS) for _ in range(hosts)]
    with ExitStack() as servers:
        for port in ports:
            server: Command = [
                PINWISE,
                "bench",
                "serve",
                "-d",
                "soft",
                "--listen",
                f"{HOST}:{port}",
            ]
            servers.enter_context(serving(server, port))
        names = ",".join(f"{HOST}:{port}" for port in ports)
        return milliseconds([PINWISE, "fabric", "test", "--hosts", names])


def jobs() -> Iterator[Job]:
    # The stock tools find no device here. They meet these commands on rxe.
    yield Job("`devices`", "soft", "ms", process(PINWISE, "devices"))
    # With no card, its verdict is a fault.
    ours = repeated(partial(milliseconds, [PINWISE, "doctor"], worst_status=1))
    yield Job("`doctor`", "soft", "ms", ours)
    ours = process(PINWISE, "plan", "-d", "soft", "-c", 1000)
    yield Job("`plan`, 1,000 connections", "soft", "ms", ours)
    peer = "pmap -x", beside_server("pmap", "-x", "{pid}")
    yield Job("`stat`", "soft", "ms", beside_server(PINWISE, "stat", "{pid}"), [peer])
    ours = beside_server(PINWISE, "rpc", "ping", "-d", "soft", "-c", 1, "{address}")
    yield Job("`rpc ping`, one call", "soft", "ms", ours)
    yield Job("`fabric test`, 2 hosts", "soft", "ms", partial(fabric_test, 2))
