import mmap
import os
import signal
import subprocess
import sys
import textwrap
import time
from pathlib import Path

import numpy as np
import pytest

import pinwise

ROOT = Path(__file__).resolve().parents[2]
PAGE = 4096
PAGES = 64
DEADLINE = 60


def new_engine(**settings):
    return pinwise.Engine("soft", listen="127.0.0.1", **settings)


def noise(seed=1, shape=(PAGES, PAGE)):
    """Bytes that are never 0."""
    return np.random.default_rng(seed).integers(1, 256, shape, np.uint8)


def until(condition):
    deadline = time.monotonic() + DEADLINE
    while not (value := condition()):
        assert time.monotonic() < deadline, "the condition never held"
        time.sleep(0.002)
    return value


PRELUDE = """
import asyncio, os, signal, sys, threading, time
import numpy as np
import pinwise
def new_engine():
    return pinwise.Engine("soft", listen="127.0.0.1")
"""


def run(script, *arguments, prelude=PRELUDE, **environment):
    """Runs a program that must end well and write no error, and gives its output."""
    program = [sys.executable, "-c", prelude + textwrap.dedent(script), *arguments]
    done = subprocess.run(
        program, capture_output=True, text=True, timeout=DEADLINE, env=os.environ | environment
    )
    assert (done.returncode, done.stderr) == (0, "")
    return done.stdout


@pytest.fixture
def engine():
    with new_engine() as engine:
        yield engine


class Pair:
    """Two engines: `source` is full of noise, and `target` of zeros."""

    def __init__(self, engine, owner):
        self.engine = engine
        self.owner = owner
        self.source = noise()
        self.target = np.zeros_like(self.source)
        self.local = engine.register(self.source)
        self.remote = owner.register(self.target)

    def assert_nothing_moved(self):
        # This follows on the same connection whatever the refused call may have sent.
        with self.owner.register(bytearray(PAGE)).lease(access="write") as lease:
            self.engine.write_blocking(lease.ticket, self.local, [0])
        assert not self.target.any()
        assert np.array_equal(self.source, noise())


@pytest.fixture
def pair(engine):
    with new_engine() as owner:
        yield Pair(engine, owner)


PEER = """
import mmap, sys, pinwise
from pinwise.mooncake import TransferEngine
memory = mmap.mmap(int(sys.argv[1]), 0)
region = pinwise.Engine("soft", listen="127.0.0.1").register(memory)
lease = region.lease(access="read-write", timeout=None)
raw = TransferEngine()
raw.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
raw.register_memory(region.address, region.nbytes)
print(lease.ticket_text, f"127.0.0.1:{raw.get_rpc_port()}", region.address, flush=True)
sys.stdin.read()
"""


class Peer:
    """A process that offers memory full of noise, by a ticket and by Mooncake's interface."""

    def __init__(self):
        descriptor = os.memfd_create("peer")
        os.ftruncate(descriptor, PAGES * PAGE)
        self.memory = np.frombuffer(mmap.mmap(descriptor, 0), np.uint8).reshape(PAGES, PAGE)
        self.memory[:] = noise()
        self.process = subprocess.Popen(
            [sys.executable, "-c", PEER, str(descriptor)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            pass_fds=[descriptor],
        )
        os.close(descriptor)
        self.ticket, self.name, address = self.process.stdout.readline().split()
        self.address = int(address)

    def stop(self):
        self.process.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, self.process.pid, os.WSTOPPED)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


@pytest.fixture
def peer():
    peer = Peer()
    with peer.process:
        yield peer
        peer.process.kill()


class Stalled:
    """An engine whose peer has stopped after a first read, so that the next read hangs."""

    def __init__(self, engine, peer):
        self.engine = engine
        self.peer = peer
        self.array = np.zeros_like(peer.memory)
        self.region = engine.register(self.array)
        engine.read_blocking(peer.ticket, self.region)
        self.array[:] = 0
        peer.stop()

    def assert_nothing_lands(self):
        self.peer.resume()
        other = np.zeros_like(self.array)
        self.engine.read_blocking(self.peer.ticket, self.engine.register(other))
        assert np.array_equal(other, self.peer.memory)
        assert not self.array.any()


@pytest.fixture
def stalled(engine, peer):
    return Stalled(engine, peer)
