"""`pinwise nfs` and its library through the gateway, beside libnfs straight to the same Ganesha."""

import os
import time
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path

from .harness import (
    HOST,
    KIB,
    LOOPS,
    MIB,
    PATIENCE,
    PINWISE,
    SERVERS,
    Command,
    Job,
    Measure,
    Missing,
    milliseconds,
    repeated,
    run,
    serving,
    size_text,
)

PORT = 20049
ENTRIES = 20_000
SIZES = [4 * KIB, 50 * MIB]
PACKAGES = Path(os.environ.get("RDMA_VM_CACHE", Path.home() / ".cache/rdma-vm"))


@cache
def start_servers() -> None:
    unpacked = next(PACKAGES.glob("*/nfs"), None)
    if not unpacked or not os.access("/etc/passwd", os.W_OK):
        raise Missing("Ganesha needs root, and lab/setup")
    Path("export/many").mkdir(parents=True)
    for number in range(ENTRIES):
        Path(f"export/many/entry-{number}").touch()
    for size in SIZES:
        Path(f"export/{size}").write_bytes(os.urandom(size))
    script = Path(__file__).with_name("ganesha")
    SERVERS.enter_context(serving(["unshare", "--mount", script, unpacked, export()], 2049))
    gateway = [PINWISE, "nfs", "gateway", "-d", "soft", "--listen", HOST, "--server", HOST]
    SERVERS.enter_context(serving(gateway, PORT))
    deadline = time.monotonic() + PATIENCE
    while "SERVER INITIALIZED" not in Path("ganesha.log").read_text():
        if time.monotonic() > deadline:
            raise ValueError("Ganesha did not start")
        time.sleep(0.02)


def export() -> Path:
    return Path("export").absolute()


def process(command: Command, is_right: Callable[[], bool]) -> Measure:
    def once() -> float:
        elapsed = milliseconds(command)
        if not is_right():
            raise ValueError(f"{command[0]} gave a wrong result")
        return elapsed

    def turn() -> float:
        start_servers()
        return repeated(once)()

    return turn


def is_same(copy: str, size: int) -> bool:
    return Path(copy).read_bytes() == Path(f"export/{size}").read_bytes()


def is_copy(copy: str, size: int) -> bool:
    is_right = is_same(copy, size)
    os.unlink(copy)
    return is_right


def is_stored(size: int) -> bool:
    is_right = is_same("export/new", size)
    # Through the server, which would otherwise remember the file.
    url = f"nfs://{HOST}{export()}/new"
    run([PINWISE, "nfs", "rm", "-d", "soft", "--nfs-version", 3, url])
    return is_right


def is_listing() -> bool:
    return Path("output").read_text().count(" entry-") == ENTRIES


def job(name: str, ours: Command, theirs: Command, is_right: Callable[[], bool]) -> Job:
    peer = str(theirs[0]), process(theirs, is_right)
    return Job(name, "soft", "ms", process(ours, is_right), [peer])


def jobs() -> Iterator[Job]:
    # libnfs has version 4.0, which needs no session.
    for version, path, query in [("3", export(), "?version=3"), ("4.1", "/export", "?version=4")]:
        url = f"nfs://{HOST}{path}"
        start = [PINWISE, "nfs", "-d", "soft"]
        options = ["--nfs-version", version]
        ours = [*start, "ls", "-l", *options, f"{url}/many"]
        theirs = ["nfs-ls", f"{url}/many{query}"]
        yield job(f"`nfs ls -l`, v{version}, {ENTRIES:,} entries", ours, theirs, is_listing)
        for size in SIZES:
            # The copy is in memory, since pinwise syncs it and nfs-cp does not.
            copy = "/dev/shm/copy"
            ours = [*start, "get", *options, f"{url}/{size}", copy]
            theirs = ["nfs-cp", f"{url}/{size}{query}", copy]
            name = f"`nfs get`, v{version}, {size_text(size)}"
            yield job(name, ours, theirs, partial(is_copy, copy, size))
    for size in SIZES:
        url = f"nfs://{HOST}{export()}"
        ours = [
            PINWISE,
            "nfs",
            "put",
            "-d",
            "soft",
            "--nfs-version",
            3,
            f"export/{size}",
            f"{url}/new",
        ]
        theirs = ["nfs-cp", f"export/{size}", f"{url}/new"]
        name = f"`nfs put`, v3, {size_text(size)}"
        yield job(name, ours, theirs, partial(is_stored, size))
        for style in ["blocking", "async"]:
            ours = [LOOPS, "nfs", f"{HOST}:{PORT}", export() / str(size), style]
            name = f"nfs, {style}: connect and read {size_text(size)}"
            yield job(name, ours, ["nfs-cat", f"{url}/{size}"], partial(is_copy, "output", size))
