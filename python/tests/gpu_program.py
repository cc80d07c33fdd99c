"""Moves a tensor of the stand-in GPU, whose addresses fault if the processor touches them."""

import ctypes as c

import numpy as np
import pytest

import pinwise
from pinwise.mooncake import TransferEngine

PAGES = 8
PAGE = 4096
CUDA = 2
VULKAN = 7
Deleter = c.CFUNCTYPE(None, c.c_void_p)


class Managed(c.Structure):
    """`DLManagedTensorVersioned`, with its tensor's fields laid out in it."""

    _fields_ = [
        ("version", c.c_uint32 * 2),
        ("context", c.c_void_p),
        ("deleter", Deleter),
        ("flags", c.c_uint64),
        ("data", c.c_void_p),
        ("device", c.c_int32 * 2),
        ("ndim", c.c_int32),
        ("code", c.c_uint8),
        ("bits", c.c_uint8),
        ("lanes", c.c_uint16),
        ("shape", c.POINTER(c.c_int64)),
        ("strides", c.c_void_p),
        ("byte_offset", c.c_uint64),
    ]


class Tensor:
    """Pages of bfloat16, which start one page into their allocation."""

    def __init__(self, address, device=CUDA):
        self.deletions = []
        self.managed = Managed(version=(1, 0), data=address, device=(device, 0), byte_offset=PAGE)
        self.managed.deleter = Deleter(self.deletions.append)
        self.managed.ndim = 2
        self.managed.shape = (c.c_int64 * 2)(PAGES, PAGE // 2)
        self.managed.code = 4
        self.managed.bits = 16
        self.managed.lanes = 1

    def __dlpack__(self, **_):
        new = c.PYFUNCTYPE(c.py_object, c.c_void_p, c.c_char_p, c.c_void_p)
        capsule = new(("PyCapsule_New", c.pythonapi))
        return capsule(c.addressof(self.managed), b"dltensor_versioned", None)


cuda = c.CDLL("libcuda.so.1")
context = c.c_void_p()
pointer = c.c_void_p()
stream = c.c_void_p()
assert cuda.cuInit(0) == 0
assert cuda.cuDevicePrimaryCtxRetain(c.byref(context), 0) == 0
assert cuda.cuCtxPushCurrent_v2(context) == 0
assert cuda.cuMemAlloc_v2(c.byref(pointer), c.c_size_t((PAGES + 1) * PAGE)) == 0
assert cuda.cuStreamCreate(c.byref(stream), 1) == 0


def download():
    host = np.zeros((PAGES + 1, PAGE), np.uint8)
    size = c.c_size_t(host.nbytes)
    assert cuda.cuMemcpyDtoHAsync_v2(c.c_void_p(host.ctypes.data), pointer, size, stream) == 0
    assert cuda.cuStreamSynchronize(stream) == 0
    return host


owner = pinwise.Engine("soft", listen="127.0.0.1")
engine = pinwise.Engine("soft", listen="127.0.0.1")
source = np.random.default_rng(1).integers(0, 256, (PAGES, PAGE), np.uint8)
order = [3, 1, 7, 0, 2, 6, 5, 4]
tensor = Tensor(pointer.value)
with owner.register(tensor) as region:
    lease = region.lease(order, access="read-write")
    engine.write_blocking(lease.ticket, engine.register(source))
    lease.completed_blocking()
    assert np.array_equal(download()[1:][order], source)
    back = np.zeros_like(source)
    engine.read_blocking(lease.ticket, engine.register(back))
    assert np.array_equal(back, source)
    assert not tensor.deletions
assert tensor.deletions == [c.addressof(tensor.managed)]

for refused, text in [(Tensor(source.ctypes.data), "GPU"), (Tensor(pointer.value, VULKAN), "7")]:
    with pytest.raises(pinwise.InvalidInput, match=text):
        owner.register(refused)
    assert len(refused.deletions) == 1

# Mooncake's callers do not say that a pointer is a GPU's.
target = TransferEngine()
initiator = TransferEngine()
for end, address in [(target, pointer.value), (initiator, source.ctypes.data)]:
    assert end.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "") == 0
    assert end.register_memory(address, source.nbytes) == 0
name = f"127.0.0.1:{target.get_rpc_port()}"
assert initiator.transfer_sync_write(name, source.ctypes.data, pointer.value, source.nbytes) == 0
assert np.array_equal(download()[:PAGES], source)
print("ok")
