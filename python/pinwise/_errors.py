"""The exceptions. `src/error.rs` picks one by the kind of the error."""


class Error(Exception):
    """A failure. Its text says what was tried, what refused it, and where known what to change."""

    help: str | None = None
    """The remedy alone."""
    limit: str | None = None
    """The limit that refused, such as `memory` or `locked_memory`."""


class InvalidInput(Error, ValueError):
    """An argument makes no sense, or the object is in the wrong state for the call."""


class Stale(Error):
    """The lease was revoked or has expired, or its owner has restarted."""


class Cancelled(Error):
    """The transfer was cancelled, its region unregistered, or its engine closed."""


class TimedOut(Error, TimeoutError):
    """A transfer reached its deadline and was cancelled, or a wait for a notice reached its own."""


class Unreachable(Error, ConnectionError):
    """No route leads to the peer, nothing listens there, or it has gone."""


class Rejected(Error, ConnectionError):
    """The peer turned the connection down."""


class OverBudget(Error):
    """The memory budget has no room at present."""


for _class in (Error, *Error.__subclasses__()):
    _class.__module__ = "pinwise"
