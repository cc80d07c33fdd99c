"""What the jobs share: a private network, servers, and ways to take one figure."""

import itertools
import json
import os
import re
import shutil
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
RELEASE = ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release"
PINWISE = RELEASE / "pinwise"
LOOPS = RELEASE / "pinwise-compare"
HOST = "127.0.0.1"
KIB, MIB, GIB = 2**10, 2**20, 2**30
# The seconds of one contender's turn.
TURN = 0.06
PATIENCE = 60
SERVER_CORE, CLIENT_CORE = (2 * sorted(os.sched_getaffinity(0)))[-2:]
# Below those that the kernel picks, and clear of the protocols' own.
PORTS = itertools.count(21000)
# What is entered here lasts until the group's last job has run.
SERVERS = ExitStack()

Command = Sequence[object]
# Takes one turn, and returns its figure.
Measure = Callable[[], float]


class Missing(Exception):
    """A program or a right that this machine lacks."""


@dataclass(frozen=True)
class Job:
    name: str
    device: str
    # More is better if it ends in "/s".
    unit: str
    ours: Measure
    peers: Sequence[tuple[str, Measure]] = ()

    @property
    def title(self) -> str:
        return f"{self.name} ({self.device})"


def isolate() -> None:
    """Starts this program again, in an empty folder and a network that has only `lo`."""
    if os.getpid() != 1 or "PINWISE_COMPARE_INSIDE" not in os.environ:
        # Every server ends with the process namespace.
        unshare = ["unshare", "--net", "--pid", "--kill-child", "--mount-proc"]
        unshare += ["--map-root-user"] if os.geteuid() else []
        environment = os.environ | {"PINWISE_COMPARE_INSIDE": "1", "OPENBLAS_NUM_THREADS": "1"}
        program = [sys.executable, os.path.abspath(sys.argv[0]), *sys.argv[1:]]
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(subprocess.call(unshare + program, cwd=folder, env=environment))
    run(["ip", "link", "set", "lo", "up"])
    run(["mount", "-t", "tmpfs", "tmpfs", "/dev/shm"])
    # BBR would pace the peers, which choose no congestion control themselves.
    Path("/proc/sys/net/ipv4/tcp_congestion_control").write_text("reno")


def size_text(size: int) -> str:
    for unit, name in [(GIB, "GiB"), (MIB, "MiB"), (KIB, "KiB")]:
        if size >= unit and size % unit == 0:
            return f"{size // unit} {name}"
    return f"{size:,} B"


def rate_unit(size: int) -> tuple[str, float]:
    """The unit for messages of that size, and what multiplies their rate into it."""
    return ("k/s", 1e-3) if size < 16 * KIB else ("GiB/s", size / GIB)


def words(command: Command, core: int | None = None) -> list[str]:
    program = shutil.which(str(command[0]))
    if not program:
        raise Missing(f"cannot find {command[0]}")
    pin = [] if core is None else ["taskset", "-c", str(core)]
    return [*pin, program, *map(str, command[1:])]


def run(command: Command, core: int | None = None) -> str:
    done = subprocess.run(words(command, core), capture_output=True, text=True, timeout=PATIENCE)
    if done.returncode != 0:
        raise subprocess.SubprocessError(f"{' '.join(done.args)}: {done.stderr.strip()}")
    return done.stdout


def listens(port: int) -> bool:
    """Whether a TCP, UDP or Unix socket waits on that port."""
    tables = [Path("/proc/net", name).read_text() for name in ["tcp", "tcp6", "udp"]]
    sockets = (line.split() for table in tables for line in table.splitlines()[1:])
    if any(it[1].endswith(f":{port:04X}") and it[3] in ("0A", "07") for it in sockets):
        return True
    return bool(re.search(rf"@.*(:{port}@*\n|shm/{port}/)", Path("/proc/net/unix").read_text()))


@contextmanager
def serving(command: Command, port: int, core: int | None = None) -> Iterator[int]:
    """Gives the server's process id, once it listens."""
    with (
        tempfile.TemporaryFile("w+") as log,
        subprocess.Popen(words(command, core), stdout=log, stderr=log) as server,
    ):
        try:
            deadline = time.monotonic() + PATIENCE
            while not listens(port):
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise subprocess.SubprocessError(f"{command[0]} did not start: {log.read()}")
                time.sleep(0.002)
            yield server.pid
        finally:
            server.kill()


def pair(
    server: Command,
    client: Command,
    figure: Callable[[str], float] = float,
    scale: float = 1,
    *,
    port: int | None = None,
    is_pinned: bool = True,
) -> Measure:
    """A new server, and a client that prints the figure, each on a core of its own.

    `{port}` in a word of either is a port that has not been used yet.
    """

    def measure() -> float:
        chosen = port or next(PORTS)

        def filled(command: Command) -> Command:
            return [str(word).replace("{port}", str(chosen)) for word in command]

        with serving(filled(server), chosen, SERVER_CORE if is_pinned else None):
            return scale * figure(run(filled(client), CLIENT_CORE if is_pinned else None))

    return measure


def field(*path: str | int) -> Callable[[str], float]:
    """Finds a figure in the last JSON value that a command printed."""

    def figure(output: str) -> float:
        value = json.loads(output[output.rfind("\n{") + 1 :])
        for step in path:
            value = value[step]
        return float(value)

    return figure


def milliseconds(command: Command, worst_status: int = 0) -> float:
    """The time of a whole process. It leaves what it printed in the file `output`."""
    program = words(command)
    with open("output", "w") as output, open("errors", "w") as errors:
        started = time.perf_counter()
        # With a timeout, Python would sleep between looks at the process.
        status = subprocess.call(program, stdout=output, stderr=errors)
        elapsed = time.perf_counter() - started
    if not 0 <= status <= worst_status:
        raise subprocess.SubprocessError(f"{' '.join(program)}: {Path('errors').read_text()}")
    return elapsed * 1e3


def repeated(measure: Measure) -> Measure:
    """The median of as many runs as fit in a turn."""

    def turn() -> float:
        deadline = time.monotonic() + TURN
        figures = [measure()]
        while time.monotonic() < deadline:
            figures.append(measure())
        return statistics.median(figures)

    return turn
