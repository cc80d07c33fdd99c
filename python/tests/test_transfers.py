"""Blocking transfers, leases, and what is refused."""

import array
import gc
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from conftest import PAGE, PAGES, new_engine, noise, until

import pinwise


def test_pages_land_in_the_order_of_the_lease(pair):
    lease = pair.remote.lease([9, 2, 30], access="write")
    assert lease.try_completed() is None
    pair.engine.write_blocking(lease.ticket, pair.local, [1, 5, 4], notice=b"done")
    assert lease.completed_blocking() == b"done"
    expected = np.zeros_like(pair.target)
    expected[[9, 2, 30]] = pair.source[[1, 5, 4]]
    assert np.array_equal(pair.target, expected)
    assert sum(path["bytes"] for path in pair.engine.stats()["paths"]) == 3 * PAGE


def test_a_read_chooses_pages_within_a_lease(pair):
    lease = pair.local.lease(access="read")
    pair.owner.read_blocking(lease.ticket_text + "\n", pair.remote, [0, 1], at=[7, 3], notice=None)
    assert np.array_equal(pair.target[:2], pair.source[[7, 3]])
    assert not pair.target[2:].any()
    assert lease.try_completed() is None


def test_a_tickets_text_may_come_as_bytes(pair):
    lease = pair.remote.lease(access="write")
    pair.engine.write_blocking(lease.ticket_text.encode() + b"\r\n", pair.local)
    assert np.array_equal(pair.target, pair.source)


def test_ranges_of_any_length(pair):
    lease = pair.remote.lease(pinwise.Ranges([5, 100], [3, 7]), access="write")
    pair.engine.write_blocking(bytearray(lease.ticket), pair.local, pinwise.Ranges([1], [10]))
    assert list(pair.target[0, 5:8]) + list(pair.target[0, 100:107]) == list(pair.source[0, 1:11])
    assert np.count_nonzero(pair.target) == 10


def test_200_000_pages(pair):
    source = noise(shape=(200_000, 16))
    target = np.zeros_like(source)
    pages = np.random.default_rng(2).permutation(len(source))
    lease = pair.owner.register(target).lease(pages, access="write", timeout=None)
    pair.engine.write_blocking(lease.ticket, pair.engine.register(source), timeout=None)
    assert np.array_equal(target[pages], source)


class Tensor:
    def tolist(self):
        return [6, 4, 2]


INTEGER_TYPES = ["i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", ">i2", ">u4", ">i8"]


@pytest.mark.parametrize(
    "pages",
    [
        *(np.array([6, 4, 2], dtype) for dtype in INTEGER_TYPES),
        np.arange(7)[:0:-2],
        np.frombuffer(b"\0" + np.array([6, 4, 2]).tobytes(), np.int64, offset=1),
        (6, 4, 2),
        range(6, 0, -2),
        [np.int16(6), np.uint64(4), 2],
        array.array("H", [6, 4, 2]),
        Tensor(),
    ],
)
def test_every_spelling_of_a_list(pair, pages):
    lease = pair.remote.lease([0, 1, 2], access="write")
    pair.engine.write_blocking(lease.ticket, pair.local, pages)
    assert np.array_equal(pair.target[:3], pair.source[[6, 4, 2]])


@pytest.mark.parametrize(
    ("pages", "error", "text"),
    [
        ([0, -1], ValueError, r"pages\[1\] is -1, which is negative"),
        (np.array([0, -2], np.int8), ValueError, r"pages\[1\] is -2"),
        (np.array([0, -3], ">i4"), ValueError, r"pages\[1\] is -3"),
        ([0, 2**64], ValueError, "too large"),
        ([0, 1.0], TypeError, r"pages\[1\] must be an integer, not float"),
        (np.array([0.0, 1.0]), TypeError, "must hold integers"),
        ([False, True], TypeError, "not bool"),
        (np.array([False, True]), TypeError, "must hold integers"),
        (np.array([[0, 1]]), ValueError, "2 dimensions"),
        ({0, 1}, TypeError, "not set"),
        (b"\0\1", TypeError, "not bytes"),
        (2, TypeError, "not int"),
        ([0, PAGES], pinwise.InvalidInput, "."),
        ([0, 2**63], pinwise.InvalidInput, "."),
        (pinwise.Ranges([PAGES * PAGE - 1], [2 * PAGE]), pinwise.InvalidInput, "."),
    ],
)
def test_a_bad_list_moves_nothing(pair, pages, error, text):
    lease = pair.remote.lease([0, 1], access="write")
    with pytest.raises(error, match=text):
        pair.engine.write_blocking(lease.ticket, pair.local, pages)
    with pytest.raises(error, match=text):
        pair.remote.lease(pages, access="write")
    pair.assert_nothing_moved()


def test_a_place_beyond_the_lease_moves_nothing(pair):
    lease = pair.remote.lease([0, 1], access="write")
    with pytest.raises(pinwise.InvalidInput, match="lease"):
        pair.engine.write_blocking(lease.ticket, pair.local, [0, 1], at=[0, 2])
    pair.assert_nothing_moved()


@pytest.mark.parametrize("pages", [[0, 1], None])
def test_a_place_in_pages_of_another_size_moves_nothing(pair, pages):
    lease = pair.remote.lease(pages, access="write")
    with pytest.raises(pinwise.InvalidInput, match="pages of 8192 bytes"):
        pair.engine.write_blocking(lease.ticket, pair.local, [1], at=[0], page_bytes=2 * PAGE)
    pair.assert_nothing_moved()


def test_overlapping_targets_move_nothing(pair):
    with pytest.raises(pinwise.InvalidInput, match="overlap|twice"):
        pair.remote.lease([3, 4, 3], access="write")
    writable = pair.remote.lease(access="write")
    with pytest.raises(pinwise.InvalidInput, match="overlap|twice"):
        pair.engine.write_blocking(writable.ticket, pair.local, [0, 1], at=[5, 5])
    readable = pair.local.lease([0, 1], access="read")
    with pytest.raises(pinwise.InvalidInput, match="overlap|twice"):
        pair.owner.read_blocking(readable.ticket, pair.remote, [5, 5])
    pair.assert_nothing_moved()


def test_lists_of_unequal_length_move_nothing(pair):
    with pytest.raises(pinwise.InvalidInput, match="2.*1"):
        pinwise.Ranges([0, 8], [4])
    lease = pair.remote.lease([0, 1], access="write")
    for pages, at in [([0], None), ([0, 1, 2], None), ([], None), ([0, 1], [0])]:
        with pytest.raises(pinwise.InvalidInput):
            pair.engine.write_blocking(lease.ticket, pair.local, pages, at=at)
    pair.assert_nothing_moved()


def test_a_damaged_ticket_moves_nothing(pair):
    lease = pair.remote.lease(access="write")
    good = lease.ticket
    flipped = [good[:i] + bytes([good[i] ^ 4]) + good[i + 1 :] for i in range(len(good))]
    for ticket in [b"", good[:-1], good + b"\0", "", lease.ticket_text[:-2], *flipped]:
        with pytest.raises(pinwise.InvalidInput, match="ticket"):
            pair.engine.write_blocking(ticket, pair.local)
    with pytest.raises(TypeError, match="a ticket is bytes or a str, not Lease"):
        pair.engine.write_blocking(lease, pair.local)
    pair.assert_nothing_moved()


@pytest.mark.parametrize("end", ["revoke", "expire", "drop", "unregister"])
def test_a_stale_ticket_moves_nothing(pair, end):
    lease = pair.remote.lease(access="write", timeout=0.01 if end == "expire" else None)
    ticket = lease.ticket
    if end == "revoke":
        lease.revoke()
    elif end == "unregister":
        pair.remote.unregister()
    if end == "drop":
        del lease
    else:
        until(lambda: lease.ended)
        with pytest.raises(pinwise.Stale):
            lease.completed_blocking()
    with pytest.raises(pinwise.Stale, match="lease"):
        pair.engine.write_blocking(ticket, pair.local)
    pair.assert_nothing_moved()


def test_an_unregistered_region_moves_nothing(pair):
    lease = pair.remote.lease(access="write")
    with pair.engine.register(noise()) as region:
        assert region.registered
    assert not region.registered
    with pytest.raises(pinwise.InvalidInput, match="registered"):
        pair.engine.write_blocking(lease.ticket, region)
    with pytest.raises(pinwise.InvalidInput, match="registered"):
        region.lease(access="read")
    pair.assert_nothing_moved()


def test_a_lease_grants_only_its_access(pair):
    lease = pair.remote.lease(access="read")
    with pytest.raises(pinwise.InvalidInput, match="writ"):
        pair.engine.write_blocking(lease.ticket, pair.local)
    pair.assert_nothing_moved()


def test_another_engines_region_is_refused(pair):
    lease = pair.remote.lease(access="write")
    with pytest.raises(pinwise.InvalidInput, match="engine"):
        pair.owner.write_blocking(lease.ticket, pair.local)
    pair.assert_nothing_moved()


def test_a_wait_that_times_out_leaves_the_lease(pair):
    lease = pair.remote.lease(access="write")
    with pytest.raises(TimeoutError, match="help: the lease still stands") as caught:
        lease.completed_blocking(0)
    copy = pickle.loads(pickle.dumps(caught.value))
    assert (type(copy), copy.help) == (pinwise.TimedOut, caught.value.help)
    pair.engine.write_blocking(lease.ticket, pair.local)
    assert lease.completed_blocking() == b""


def test_a_timeout_cancels(stalled):
    with pytest.raises(pinwise.TimedOut):
        stalled.engine.read_blocking(stalled.peer.ticket, stalled.region, timeout=0.2)
    stalled.assert_nothing_lands()


def test_a_started_transfer_is_polled_and_cancelled(stalled):
    transfer = stalled.engine.start_read(stalled.peer.ticket, stalled.region)
    assert not transfer.poll()
    assert transfer.cancel()
    with pytest.raises(pinwise.Cancelled):
        transfer.wait()
    stalled.assert_nothing_lands()
    transfer = stalled.engine.start_read(stalled.peer.ticket, stalled.region)
    until(transfer.poll)
    assert not transfer.cancel()


def test_a_forgotten_transfer_warns_and_is_cancelled(stalled):
    with pytest.warns(RuntimeWarning, match="never waited for"):
        stalled.engine.start_read(stalled.peer.ticket, stalled.region)
    stalled.assert_nothing_lands()


def test_a_lease_keeps_its_region_and_engine(pair):
    target = np.zeros_like(pair.source)
    lease = new_engine().register(target).lease(access="write")
    gc.collect()
    pair.engine.write_blocking(lease.ticket, pair.local)
    assert np.array_equal(target, pair.source)


def test_ten_threads_share_an_engine(pair):
    def move(page):
        with pair.remote.lease([page], access="write") as lease:
            pair.engine.write_blocking(lease.ticket, pair.local, [page], notice=bytes([page]))
            return lease.completed_blocking()[0]

    with ThreadPoolExecutor(10) as pool:
        assert list(pool.map(move, range(PAGES))) == list(range(PAGES))
    assert np.array_equal(pair.target, pair.source)


def test_a_wait_releases_the_gil_and_ends_with_the_engine(stalled):
    with ThreadPoolExecutor(1) as pool:
        reading = pool.submit(stalled.engine.read_blocking, stalled.peer.ticket, stalled.region)
        until(lambda: stalled.engine.stats()["transfers"])
        stalled.engine.close()
        assert isinstance(reading.exception(), pinwise.Cancelled)


@pytest.mark.parametrize(
    ("settings", "text"),
    [
        ({"devices": "no-such-card"}, "no device named.*\nhelp: this machine has"),
        ({"memory": "lots"}, "memory is 'lots'"),
        ({"memory": -1}, "more than 0"),
        ({"allow": "everyone"}, "cannot allow"),
        ({"allow": []}, "empty"),
        ({"listen": ""}, "no address"),
        ({"peer_timeout": float("nan")}, "no number of seconds"),
    ],
)
def test_bad_settings(settings, text):
    with pytest.raises(pinwise.Error, match=text):
        pinwise.Engine(**{"devices": "soft", "listen": "127.0.0.1"} | settings)


def test_a_budget_that_is_too_small_is_named():
    with pytest.raises(pinwise.Error) as caught:
        new_engine(memory="1KiB")
    assert caught.value.limit == "memory"
    assert "Engine(memory=" in caught.value.help
    assert caught.value.help in str(caught.value)


@pytest.mark.skipif(any(Path("/sys/class/infiniband").glob("*")), reason="this machine has a card")
@pytest.mark.parametrize(
    ("settings", "is_used"),
    [
        ({}, True),
        ({"shared_memory": False}, False),
        ({"devices": "soft"}, False),
        ({"devices": "soft", "shared_memory": True}, True),
        ({"devices": "shm"}, True),
    ],
)
def test_a_peer_on_this_host_is_reached_by_shm(settings, is_used):
    source, target = noise(1), np.zeros((PAGES, PAGE), np.uint8)
    with (
        pinwise.Engine(listen="127.0.0.1", **settings) as owner,
        pinwise.Engine(listen="127.0.0.1", **settings) as writer,
    ):
        cache = owner.register(target)
        lease = cache.lease(access="write")
        writer.write_blocking(lease.ticket, writer.register(source))
        assert source.tobytes() == target.tobytes()
        assert (f">{owner.addresses[0]}\n" in Path("/proc/net/unix").read_text()) == is_used
