"""What can be registered, and how long it lives."""

import array
import ctypes
import gc
import mmap
import os
import weakref
from pathlib import Path

import numpy as np
import pytest
from conftest import PAGE, noise, run

import pinwise


class Tensor:
    """An array that offers only DLPack."""

    def __init__(self, array):
        self.array = array

    def __dlpack__(self, **options):
        return self.array.__dlpack__(**options)


class OldTensor(Tensor):
    def __dlpack__(self, stream=None):
        return self.array.__dlpack__()


def plain(array):
    return array


@pytest.mark.parametrize(
    "make",
    [
        lambda: bytearray(PAGE),
        lambda: memoryview(bytearray(PAGE + 3))[3:],
        lambda: mmap.mmap(-1, PAGE),
        lambda: array.array("d", [0] * (PAGE // 8)),
        lambda: (ctypes.c_uint16 * (PAGE // 2))(),
        lambda: np.zeros((4, 2, PAGE // 16), np.float16),
        lambda: np.zeros(PAGE // 8, [("Odd", "i4"), ("b", "f4")]),
        lambda: np.zeros(PAGE // 8, "datetime64[s]"),
    ],
)
def test_a_buffer_is_written_in_place(pair, make):
    target = make()
    with pair.owner.register(target) as region, region.lease(access="write") as lease:
        pair.engine.write_blocking(lease.ticket, pair.local, [3])
    landed = target.tobytes() if isinstance(target, np.ndarray) else bytes(target)
    assert landed == pair.source[3].tobytes()


@pytest.mark.parametrize("wrap", [plain, Tensor, OldTensor])
def test_an_array_lives_until_it_is_unregistered(pair, wrap):
    whole = noise(5)
    alive = weakref.ref(whole)
    region = pair.engine.register(wrap(whole.view(np.float32)[2:6, None]))
    assert (region.address, region.nbytes) == (whole[2].ctypes.data, 4 * PAGE)
    assert region.page_bytes == PAGE
    del whole
    gc.collect()
    lease = pair.remote.lease([0], access="write")
    pair.engine.write_blocking(lease.ticket, region, [1])
    assert np.array_equal(pair.target[0], noise(5)[3])
    assert alive() is not None
    region.unregister()
    assert alive() is None


@pytest.mark.parametrize("wrap", [plain, Tensor, OldTensor])
def test_a_region_that_is_garbage_frees_its_array(engine, wrap):
    memory = noise()
    alive = weakref.ref(memory)
    engine.register(wrap(memory))
    del memory
    assert alive() is None


def test_registered_memory_cannot_be_freed_or_moved(engine):
    growing = bytearray(PAGE)
    mapping = mmap.mmap(-1, PAGE)
    with engine.register(growing), engine.register(mapping):
        with pytest.raises(BufferError):
            growing.extend(bytes(1 << 20))
        with pytest.raises(BufferError):
            mapping.close()
    mapping.close()
    with pytest.raises(ValueError, match="closed"):
        engine.register(mapping)


@pytest.mark.parametrize("wrap", [plain, Tensor, np.ndarray.tobytes])
def test_read_only_memory_is_only_read(pair, wrap):
    fixed = noise(6)
    fixed.flags.writeable = False
    region = pair.engine.register(wrap(fixed))
    assert not region.writable
    with pytest.raises(pinwise.InvalidInput, match="the array is read-only"):
        region.lease(access="write")
    lease = pair.remote.lease(access="read-write")
    with pytest.raises(pinwise.InvalidInput, match="read-only|writ"):
        pair.engine.read_blocking(lease.ticket, region)
    pair.engine.write_blocking(lease.ticket, region)
    assert np.array_equal(pair.target, noise(6))


@pytest.mark.parametrize("wrap", [plain, Tensor, OldTensor])
@pytest.mark.parametrize(
    ("cut", "text"),
    [
        (lambda whole: whole[::2], "not C-contiguous\nhelp: register the array"),
        (lambda whole: whole[:, :8], "not C-contiguous"),
        (lambda whole: whole[::-1], "not C-contiguous"),
        (lambda whole: whole.T, "not C-contiguous"),
        (lambda whole: whole[:0], "empty"),
    ],
)
def test_a_refused_array_is_let_go(engine, wrap, cut, text):
    whole = noise()
    alive = weakref.ref(whole)
    with pytest.raises(pinwise.InvalidInput, match=text):
        engine.register(wrap(cut(whole)))
    del whole
    assert alive() is None


@pytest.mark.parametrize(
    "dtype", [object, [("a", "i4"), ("b", "O")], [("a", "M8[s]"), ("b", "O")], "T"]
)
def test_pointers_are_refused(engine, dtype):
    with pytest.raises(TypeError, match="pointers"):
        engine.register(np.zeros(4, dtype))


def test_a_list_is_refused(engine):
    with pytest.raises(TypeError, match="cannot register a list"):
        engine.register([1, 2])


def test_the_size_of_a_page(engine):
    flat = bytearray(4 * PAGE)
    with pytest.raises(pinwise.InvalidInput, match="help: give page_bytes"):
        engine.register(flat).lease([0], access="read")
    region = engine.register(flat, page_bytes="4KiB")
    assert repr(region.lease([3], access="read")) == "<pinwise.Lease of 4096 bytes>"
    assert repr(region.lease([3], access="read", page_bytes=8)) == "<pinwise.Lease of 8 bytes>"


def test_a_gpu_tensor():
    stand_in = os.environ.get("PINWISE_GPU_STAND_IN")
    if not stand_in:
        assert not os.environ.get("PINWISE_REQUIRE_TESTS")
        pytest.skip("PINWISE_GPU_STAND_IN names no folder; python/check sets it")
    script = Path(__file__).with_name("gpu_program.py").read_text()
    assert run(script, LD_LIBRARY_PATH=stand_in) == "ok\n"
