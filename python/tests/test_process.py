"""Signals, forks, exits and logs."""

import logging
import socket
import threading

import pytest
from conftest import DEADLINE, new_engine, run, until

import pinwise

INTERRUPTED = """
    engine = new_engine()
    array = np.zeros((64, 4096), np.uint8)
    region = engine.register(array)
    lease = region.lease(access="write", timeout=None)
    signal.signal(signal.SIGINT, signal.default_int_handler)

    # From here on, another thread runs only while this one blocks.
    sys.setswitchinterval(1000)
    is_calling = False

    def interrupt():
        while not is_calling or sys.argv[2] == "transfer" and not engine.stats()["transfers"]:
            time.sleep(0.01)
        os.kill(os.getpid(), signal.SIGINT)

    try:
        threading.Thread(target=interrupt).start()
        {before}
        is_calling = True
        {call}
    except KeyboardInterrupt:
        print("transfers:", engine.stats()["transfers"])
"""


@pytest.mark.parametrize(
    ("kind", "before", "call"),
    [
        ("transfer", "", "engine.read_blocking(sys.argv[1], region)"),
        ("transfer", "kept = engine.start_read(sys.argv[1], region)", "kept.wait()"),
        ("transfer", "", "asyncio.run(engine.read(sys.argv[1], region))"),
        ("notice", "", "lease.completed_blocking()"),
    ],
)
def test_ctrl_c_ends_a_wait_and_its_transfer(peer, kind, before, call):
    peer.stop()
    script = INTERRUPTED.format(before=before, call=call)
    assert run(script, peer.ticket, kind) == "transfers: 0\n"


def test_exit_with_everything_alive():
    script = """
        from pinwise.mooncake import TransferEngine
        owner, engine = new_engine(), new_engine()
        lease = owner.register(np.zeros(1 << 20, np.uint8)).lease(access="write", timeout=None)
        idle = lease.region.lease(access="read", timeout=None)
        region = engine.register(np.ones(1 << 20, np.uint8))
        raw = TransferEngine()
        raw.initialize("127.0.0.1", "P2PHANDSHAKE", "tcp", "")
        raw.register_memory(region.address, region.nbytes)

        def write():
            for _ in range(100_000):
                engine.write_blocking(lease.ticket, region)

        for work in [write, write, idle.completed_blocking]:
            threading.Thread(target=work, daemon=True).start()
        print(lease.completed_blocking())
    """
    for _ in range(3):
        assert run(script) == "b''\n"


def test_a_forked_child_leaves_its_parent_alone():
    script = """
        import warnings
        warnings.simplefilter("ignore", DeprecationWarning)

        def connect():
            target = bytearray(8)
            lease = new_engine().register(target).lease(access="write", timeout=None)
            engine = new_engine()
            return engine, lease, target

        def move(engine, lease, target, text):
            asyncio.run(engine.write(lease.ticket, engine.register(text)))
            lease.completed_blocking()
            print(target.decode(), flush=True)

        engine, lease, target = connect()
        move(engine, lease, target, b"before..")
        with engine, lease:
            if (child := os.fork()) == 0:
                try:
                    engine.register(bytearray(8))
                except pinwise.InvalidInput as error:
                    print(error.help)
                move(*connect(), b"child...")
                sys.exit()
            assert os.waitpid(child, 0)[1] == 0
            move(engine, lease, target, b"after...")
    """
    lines = ["before..", "make a new engine in the child", "child...", "after..."]
    assert run(script).splitlines() == lines


def test_importing_starts_nothing():
    script = """
        import os, sys, pinwise
        print(len(os.listdir("/proc/self/task")), {"asyncio", "numpy"} & set(sys.modules))
    """
    assert run(script, prelude="") == "1 set()\n"


def test_a_refusal_reaches_logging(engine, caplog):
    with new_engine(allow="192.0.2.0/24") as owner:
        lease = owner.register(bytearray(8)).lease(access="write")
        with pytest.raises(pinwise.Rejected):
            engine.write_blocking(lease.ticket, engine.register(bytes(8)))
        found = until(lambda: [it for it in caplog.records if "limit=" in it.getMessage()])
    assert (found[0].name, found[0].levelname) == ("pinwise.runtime", "WARNING")
    assert found[0].getMessage().startswith("refused a connection peer=127.0.0.1:")


def test_a_stuck_handler_holds_up_no_engine(pair):
    entered = threading.Event()
    released = threading.Event()

    def stick(record):
        entered.set()
        return not released.wait(DEADLINE)

    handler = logging.NullHandler()
    handler.handle = stick
    logger = logging.getLogger("pinwise")
    logger.addHandler(handler)
    logger.setLevel(logging.DEBUG)
    try:
        lease = pair.remote.lease(access="write")
        pair.engine.write_blocking(lease.ticket, pair.local)
        assert entered.wait(DEADLINE)
        host, port = pair.owner.addresses[0].split(":")
        socket.create_connection((host, int(port))).close()
        pair.engine.write_blocking(lease.ticket, pair.local)
        assert pair.target.all()
    finally:
        released.set()
        logger.setLevel(logging.NOTSET)
        logger.removeHandler(handler)


def test_a_target_serves_while_python_holds_the_gil():
    script = """
        import ctypes, logging, subprocess
        logging.basicConfig(level=logging.DEBUG, filename=os.devnull)
        target = bytearray(4)
        lease = new_engine().register(target).lease(access="write", timeout=None)
        writer = subprocess.Popen([sys.executable, "-c", sys.argv[1], lease.ticket_text])
        # A call through PyDLL keeps the GIL.
        ctypes.PyDLL(None).waitpid(writer.pid, None, 0)
        writer.wait()
        print(target.decode())
    """
    writer = (
        "import sys, pinwise; engine = pinwise.Engine('soft', listen='127.0.0.1');"
        "engine.write_blocking(sys.argv[1], engine.register(b'sent'))"
    )
    assert run(script, writer) == "sent\n"
