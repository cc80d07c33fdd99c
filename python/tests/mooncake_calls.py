"""Makes the calls that Mooncake's users make, and prints what each gives.

    python mooncake_calls.py pinwise.mooncake

`mooncake_calls.txt` is its output for `mooncake.engine`, of mooncake-transfer-engine-non-cuda
0.3.13.post1 with `MC_FORCE_TCP=1`. Mooncake listens on every address, so run that only in a network
namespace that has just `lo`.
"""

import importlib
import sys
import time

import numpy as np

PAGE = 4096
TransferEngine = importlib.import_module(sys.argv[1]).TransferEngine


def show(what, value):
    print(f"{what}: {value!r}", flush=True)


def addresses(array, pages):
    return [array[page].ctypes.data for page in pages]


target = TransferEngine()
engine = TransferEngine()
show("initialize", target.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", ""))
show("initialize with a port", engine.initialize("127.0.0.1:1", "P2PHANDSHAKE", "tcp", "mlx5_0"))
show("the port is a free one", engine.get_rpc_port() > 1)
peer = f"127.0.0.1:{target.get_rpc_port()}"

ours = np.random.default_rng(1).integers(1, 256, (8, PAGE), np.uint8)
theirs = np.zeros_like(ours)
late = np.zeros(PAGE, np.uint8)
local, remote = ours.ctypes.data, theirs.ctypes.data
halves = addresses(theirs, [0, 4])
show("register", engine.register_memory(local, ours.nbytes))
show("register again", engine.register_memory(local, ours.nbytes))
show("register a part again", engine.register_memory(local + PAGE, PAGE))
show("register nothing", engine.register_memory(late.ctypes.data, 0))
show("register a batch", target.batch_register_memory(halves, [4 * PAGE] * 2))
show("register a batch again", target.batch_register_memory(halves, [4 * PAGE] * 2))
show("probe", engine.send_probe(peer))

show("write", engine.transfer_sync_write(peer, local, remote + PAGE, PAGE))
lists = addresses(ours, [2, 3]), addresses(theirs, [7, 2]), [PAGE, 100]
show("write a batch", engine.batch_transfer_sync_write(peer, *lists))
lists = addresses(ours, [4, 5]), addresses(theirs, [1, 7]), [PAGE, PAGE]
show("read a batch", engine.batch_transfer_sync_read(peer, *lists))
show("it read what was written", np.array_equal(ours[[4, 5]], ours[[0, 2]]))
show("bytes in each page", np.count_nonzero(theirs, axis=1).tolist())
show("write an empty batch", engine.batch_transfer_sync_write(peer, [], [], []))

batch = engine.batch_transfer_async_read(peer, addresses(ours, [6]), [remote + PAGE], [PAGE])
show("an id", batch != 0)
deadline = time.monotonic() + 30
while (status := engine.transfer_check_status(batch)) == 0 and time.monotonic() < deadline:
    time.sleep(0.001)
show("its status", status)
show("it read", np.array_equal(ours[6], ours[0]))

show("write unequal lists", engine.batch_transfer_sync_write(peer, [local], [], [PAGE]))
show("read unequal lists", engine.batch_transfer_async_read(peer, [local], [remote], []))
show("write beyond a region", engine.transfer_sync_write(peer, local, remote + 7 * PAGE, PAGE + 1))
show("write to unregistered memory", engine.transfer_sync_write(peer, local, late.ctypes.data, 8))
show("bytes in each page", np.count_nonzero(theirs, axis=1).tolist())
show("write to nobody", engine.transfer_sync_write("127.0.0.1:1", local, remote, 8))
show("probe nobody", engine.send_probe("127.0.0.1:1") != 0)

show("unregister a batch", target.batch_unregister_memory(halves))
show("unregister a batch again", target.batch_unregister_memory(halves))
show("unregister", engine.unregister_memory(local))
show("unregister again", engine.unregister_memory(local))
