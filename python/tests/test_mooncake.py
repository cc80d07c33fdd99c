"""Mooncake's interface: where it is the same, and where it is stricter."""

import mmap
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import DEADLINE, PAGE, PAGES, noise, until

from pinwise.mooncake import TransferEngine


@pytest.fixture
def start():
    engines = []

    def start(array, host="127.0.0.1", protocol="tcp", **settings):
        engine = TransferEngine(**settings)
        engines.append((engine, array))
        assert engine.initialize(host, "P2PHANDSHAKE", protocol, "") == 0
        assert engine.register_memory(array.ctypes.data, array.nbytes) == 0
        return engine

    yield start
    for engine, _ in engines:
        engine.close()


def name(engine):
    return f"127.0.0.1:{engine.get_rpc_port()}"


def test_calls_give_what_mooncake_gives(tmp_path):
    script = Path(__file__).with_name("mooncake_calls.py")
    # In a namespace of its own, nothing listens on the port that it expects to be closed.
    isolated = ["unshare", "-rn", "sh", "-c", 'ip link set lo up && exec "$@"', "-"]
    if subprocess.run([*isolated, "true"]).returncode != 0:
        assert not os.environ.get("PINWISE_REQUIRE_TESTS")
        pytest.skip("cannot make a network namespace")
    program = [*isolated, sys.executable, script, "pinwise.mooncake"]
    output = subprocess.check_output(program, text=True, timeout=DEADLINE)
    assert output == script.with_suffix(".txt").read_text()


def test_the_protocol_shm_needs_no_tcp(start):
    source, target = noise(1), np.zeros((PAGES, PAGE), np.uint8)
    writer, owner = start(source, protocol="shm"), start(target, protocol="shm")
    addresses = source.ctypes.data, target.ctypes.data
    assert writer.transfer_sync_write(name(owner), *addresses, source.nbytes) == 0
    assert source.tobytes() == target.tobytes()
    assert f"@pinwise-shm/{owner.get_rpc_port()}/" in Path("/proc/net/unix").read_text()


def test_ten_threads_write_arrays(start, peer):
    source = noise(7)
    engine = start(source)

    def write(page):
        lists = [source[page].ctypes.data], [peer.address + page * PAGE], [PAGE]
        return engine.batch_transfer_sync_write_arrays(peer.name, *np.array(lists, np.uint64))

    with ThreadPoolExecutor(10) as pool:
        assert set(pool.map(write, range(PAGES))) == {0}
    assert np.array_equal(peer.memory, source)


def test_a_timeout_cancels_the_transfer(start, peer, caplog):
    array = np.zeros_like(peer.memory)
    engine = start(array, timeout=1)
    lists = [array.ctypes.data], [peer.address], [array.nbytes]
    until(lambda: engine.send_probe(peer.name) == 0)
    peer.stop()
    batch = engine.batch_transfer_async_read(peer.name, *lists)
    assert engine.batch_transfer_sync_read(peer.name, *lists) == -1
    assert until(lambda: engine.transfer_check_status(batch)) == -2
    assert engine.transfer_check_status(batch) == -1
    assert f"a transfer with {peer.name} failed" in caplog.text
    peer.resume()
    until(lambda: engine.transfer_sync_read(peer.name, array.ctypes.data, peer.address, 1) == 0)
    assert np.count_nonzero(array) == 1


def test_only_the_given_address_is_bound(start):
    engine = start(noise(), host="127.0.0.2")
    with socket.socket() as other:
        # A port that is bound on every address could not be bound on another.
        other.bind(("127.255.41.3", engine.get_rpc_port()))
    assert start(noise()).send_probe(f"127.0.0.2:{engine.get_rpc_port()}") == 0


def test_the_allow_list(start, monkeypatch, caplog):
    source = noise()
    target = np.zeros_like(source)
    engine = start(source)
    monkeypatch.setenv("PINWISE_ALLOW", "192.0.2.0/24, 198.51.100.7")
    closed = name(start(target))
    assert engine.transfer_sync_write(closed, source.ctypes.data, target.ctypes.data, 8) == -1
    assert "PINWISE_ALLOW" in caplog.text
    assert not target.any()
    assert engine.send_probe(name(start(target, allow=["127.0.0.0/8"]))) == 0


def test_memory_that_comes_and_goes(start):
    source = noise()
    later = np.zeros_like(source)
    engine = start(source)
    target = start(noise())
    arguments = name(target), source.ctypes.data, later.ctypes.data, PAGE
    assert engine.transfer_sync_write(*arguments) == -1
    assert target.register_memory(later.ctypes.data, later.nbytes) == 0
    assert engine.transfer_sync_write(*arguments) == 0
    assert target.unregister_memory(later.ctypes.data) == 0
    later[:] = 0
    assert engine.transfer_sync_write(*arguments) == -1
    assert not later.any()


def test_a_bad_batch_moves_nothing(start):
    source = noise()
    target = np.zeros_like(source)
    engine = start(source)
    peer = name(start(target))
    local, remote = source.ctypes.data, target.ctypes.data
    for lists in [
        ([local, local], [remote, remote + 4], [8, 8]),
        ([local, local], [remote, remote + target.nbytes - 4], [8, 8]),
        ([local, local + source.nbytes - 4], [remote, remote + 8], [8, 8]),
    ]:
        assert engine.batch_transfer_sync_write(peer, *lists) == -1
    assert engine.transfer_sync_write(peer, local, remote, 8, transport_hint="nvlink") == -1
    assert not target.any()


def test_freed_memory_is_not_registered(start):
    engine = start(noise())
    with mmap.mmap(-1, 1 << 30) as mapping:
        address = np.frombuffer(mapping, np.uint8).ctypes.data
    assert engine.register_memory(address, 1 << 30) == -1
    assert engine.register_memory(0, PAGE) == -1


def test_a_batch_is_registered_whole_or_not_at_all(start):
    known = noise()
    new = noise()
    engine = start(known)
    assert engine.batch_register_memory([new.ctypes.data, known.ctypes.data], [8, 8]) == -7
    assert engine.batch_register_memory([new.ctypes.data, new.ctypes.data + 4], [8, 8]) == -7
    assert engine.register_memory(new.ctypes.data, 8, "cuda:0") == -1
    assert engine.register_memory(new.ctypes.data, 8, "cpu:0") == 0
    assert engine.unregister_memory(new.ctypes.data) == 0


@pytest.mark.parametrize(
    ("metadata", "protocol", "devices", "text"),
    [
        ("P2PHANDSHAKE", "rdma", "soft", "not a card"),
        ("P2PHANDSHAKE", "rdma", "shm", "not a card"),
        ("P2PHANDSHAKE", "nvlink", "", "no protocol"),
        ("etcd://127.0.0.1:1", "tcp", "", "no metadata server"),
    ],
)
def test_what_is_not_offered_fails(metadata, protocol, devices, text, caplog):
    engine = TransferEngine()
    assert engine.initialize("127.0.0.1", metadata, protocol, devices) == -1
    assert text in caplog.text
    assert engine.get_rpc_port() == -1


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="this machine has a card")
def test_rdma_never_falls_back_to_tcp(caplog):
    assert TransferEngine().initialize("127.0.0.1", "P2PHANDSHAKE", "rdma", "") == -1
    assert "no RDMA card" in caplog.text
