"""Gives the engines' records to `logging`, on a thread of Python's own."""

import atexit
import logging
import os
import select
import threading

from pinwise._native import LogQueue


class Delivery:
    """One process's queue of records, and the thread that empties it."""

    def __init__(self) -> None:
        self.queue = LogQueue()
        # It keeps records in order. A handler may call pinwise, and so come back here.
        self.lock = threading.RLock()
        threading.Thread(target=self.run, name="pinwise-logs", daemon=True).start()

    def run(self) -> None:
        readable = select.poll()
        readable.register(self.queue, select.POLLIN)
        while readable.poll():
            self.flush()

    def flush(self) -> None:
        with self.lock:
            for level, target, text in self.queue.take():
                crate = target.partition("::")[0]
                logging.getLogger(crate.replace("_", ".", 1)).log(level, "%s", text)


_current: Delivery | None = None
_starting = threading.Lock()


def delivery() -> Delivery:
    """This process's, which starts with its first engine."""
    global _current
    with _starting:
        if _current is None:
            _current = Delivery()
        return _current


@atexit.register
def _flush_at_exit() -> None:
    if _current is not None:
        _current.flush()


def _forget_parent() -> None:
    """A forked child has none of its parent's threads, and their locks may be held."""
    global _current, _starting
    _current = None
    _starting = threading.Lock()


os.register_at_fork(after_in_child=_forget_parent)
