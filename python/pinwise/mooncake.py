"""Mooncake's `TransferEngine` on pinwise: import it from here, at both ends.

It has no tickets. Every host on its allow-list can read and write all memory that is registered.
"""

import atexit
import weakref

from pinwise._native import TransferEngine

__all__ = ["TransferEngine"]

_engines: weakref.WeakSet[TransferEngine] = weakref.WeakSet()


@atexit.register
def _close_engines() -> None:
    """These hold bare addresses, so they must stop before Python frees the arrays behind them."""
    for engine in list(_engines):
        engine.close()
