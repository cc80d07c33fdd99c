from collections.abc import Coroutine, Generator, Iterable, Sequence
from typing import (
    Any,
    Literal,
    Protocol,
    Self,
    SupportsIndex,
    TypeAlias,
    TypedDict,
    final,
    type_check_only,
)

from typing_extensions import Buffer

__all__ = [
    "Engine",
    "Lease",
    "LogQueue",
    "Pending",
    "Ranges",
    "Region",
    "Transfer",
    "TransferEngine",
    "Wakeups",
    "__version__",
]

__version__: str

@type_check_only
class _Tensor(Protocol):
    def __dlpack__(self) -> object: ...

@type_check_only
class _Array(Protocol):
    def tolist(self) -> Any: ...

@type_check_only
class _PathStats(TypedDict):
    peer: str
    device: str
    bytes: int

@type_check_only
class _Stats(TypedDict):
    paths: list[_PathStats]
    accepted: int
    leases: int
    transfers: int
    fences: int
    lost_paths: int

_Integers: TypeAlias = Sequence[SupportsIndex] | _Array
_Pages: TypeAlias = _Integers | Ranges
_Size: TypeAlias = SupportsIndex | str
_Ticket: TypeAlias = Buffer | str
_Words: TypeAlias = str | Iterable[str]

@final
class Engine:
    """Registers memory, serves its leases, and reads and writes those of peers."""
    def __new__(
        cls,
        devices: _Words | None = None,
        *,
        memory: _Size | None = None,
        listen: _Words | None = None,
        advertise: _Words | None = None,
        allow: _Words | None = None,
        peer_timeout: float | None = None,
        idle_timeout: float | None = None,
        shared_memory: bool | None = None,
    ) -> Self: ...
    def register(self, array: Buffer | _Tensor, *, page_bytes: _Size | None = None) -> Region:
        """Registers an array, a buffer or a tensor with every card, without a copy."""
    def write(
        self,
        ticket: _Ticket,
        region: Region,
        pages: _Pages | None = None,
        *,
        page_bytes: _Size | None = None,
        at: _Pages | None = None,
        notice: bytes | None = b"",
        timeout: float | None = 30.0,
    ) -> Coroutine[Any, Any, None]:
        """Writes pages to a peer's lease. Cancelling the coroutine cancels the transfer."""
    def read(
        self,
        ticket: _Ticket,
        region: Region,
        pages: _Pages | None = None,
        *,
        page_bytes: _Size | None = None,
        at: _Pages | None = None,
        notice: bytes | None = b"",
        timeout: float | None = 30.0,
    ) -> Coroutine[Any, Any, None]:
        """Reads a peer's lease into pages. Cancelling the coroutine cancels the transfer."""
    def write_blocking(
        self,
        ticket: _Ticket,
        region: Region,
        pages: _Pages | None = None,
        *,
        page_bytes: _Size | None = None,
        at: _Pages | None = None,
        notice: bytes | None = b"",
        timeout: float | None = 30.0,
    ) -> None:
        """As `write`, but blocks without the GIL. Ctrl-C cancels the transfer."""
    def read_blocking(
        self,
        ticket: _Ticket,
        region: Region,
        pages: _Pages | None = None,
        *,
        page_bytes: _Size | None = None,
        at: _Pages | None = None,
        notice: bytes | None = b"",
        timeout: float | None = 30.0,
    ) -> None:
        """As `read`, but blocks without the GIL. Ctrl-C cancels the transfer."""
    def start_write(
        self,
        ticket: _Ticket,
        region: Region,
        pages: _Pages | None = None,
        *,
        page_bytes: _Size | None = None,
        at: _Pages | None = None,
        notice: bytes | None = b"",
        timeout: float | None = 30.0,
    ) -> Transfer:
        """As `write`, but returns at once with a transfer to wait for, poll or cancel."""
    def start_read(
        self,
        ticket: _Ticket,
        region: Region,
        pages: _Pages | None = None,
        *,
        page_bytes: _Size | None = None,
        at: _Pages | None = None,
        notice: bytes | None = b"",
        timeout: float | None = 30.0,
    ) -> Transfer:
        """As `read`, but returns at once with a transfer to wait for, poll or cancel."""
    @property
    def addresses(self) -> list[str]: ...
    @property
    def devices(self) -> list[str]: ...
    def stats(self) -> _Stats: ...
    def close(self) -> None:
        """Ends all its leases and transfers, and stops its thread."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Region:
    """Registered memory. It keeps its array alive until it is unregistered."""
    def lease(
        self,
        pages: _Pages | None = None,
        *,
        access: Literal["read", "write", "read-write"],
        page_bytes: _Size | None = None,
        timeout: float | None = 30.0,
    ) -> Lease:
        """Lets whoever has the lease's ticket reach these pages, for `timeout` seconds."""
    def unregister(self) -> None:
        """Ends its leases and transfers, and lets go of the array."""
    @property
    def address(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def page_bytes(self) -> int | None: ...
    @property
    def writable(self) -> bool: ...
    @property
    def registered(self) -> bool: ...
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...

@final
class Ranges:
    """Ranges of bytes, for where pages of one size will not do."""
    def __new__(cls, offsets: _Integers, lengths: _Integers) -> Self: ...
    @property
    def nbytes(self) -> int: ...

@final
class Lease:
    """A peer's right to some pages. It ends when it is revoked, expires or is garbage."""
    @property
    def ticket(self) -> bytes: ...
    @property
    def ticket_text(self) -> str: ...
    @property
    def region(self) -> Region: ...
    @property
    def ended(self) -> bool: ...
    def completed(self) -> Coroutine[Any, Any, bytes]:
        """Awaits the next transfer's notice, which comes after its last byte."""
    def completed_blocking(self, timeout: float | None = None) -> bytes:
        """Blocks for the next notice. A timeout leaves the lease as it is."""
    def try_completed(self) -> bytes | None:
        """The next notice's message if there is one, and otherwise `None`."""
    def revoke(self) -> None:
        """Takes the pages back. Once this returns, no byte of them is written or read."""
    def revoke_async(self) -> Coroutine[Any, Any, None]:
        """As `revoke`, while the event loop goes on."""
    def __enter__(self) -> Self: ...
    def __exit__(self, *_exception: object) -> None: ...
    def __aenter__(self) -> Coroutine[Any, Any, Self]: ...
    def __aexit__(self, *_exception: object) -> Coroutine[Any, Any, None]: ...
    def _next_notice(self) -> Pending: ...
    def _revoking(self) -> Pending: ...

@final
class Transfer:
    """A transfer that has started. It is cancelled if it becomes garbage."""
    def wait(self) -> None:
        """Blocks until it ends, and raises if it failed. Ctrl-C cancels it."""
    def poll(self) -> bool:
        """Whether it has succeeded by now. It raises if it has failed."""
    def cancel(self) -> bool:
        """Ends it, and blocks until it touches no memory. Gives whether that cut it short."""
    def __await__(self) -> Generator[Any]: ...
    def _ending(self) -> Pending: ...
    def _cancelling(self) -> Pending: ...

@final
class TransferEngine:
    """Mooncake's `TransferEngine`, on pinwise."""
    def __new__(
        cls,
        *,
        allow: _Words | None = None,
        memory: _Size | None = None,
        timeout: float | None = None,
    ) -> Self: ...
    def initialize(
        self, local_hostname: str, metadata_server: str, protocol: str, device_name: str | None
    ) -> int: ...
    def get_rpc_port(self) -> int: ...
    def register_memory(self, buffer_addr: int, capacity: int, location: str = "*") -> int: ...
    def batch_register_memory(
        self, buffer_addresses: _Integers, capacities: _Integers, location: str = "*"
    ) -> int: ...
    def unregister_memory(self, buffer_addr: int) -> int: ...
    def batch_unregister_memory(self, buffer_addresses: _Integers) -> int: ...
    def batch_transfer_sync_write(
        self,
        target_hostname: str,
        buffers: _Integers,
        peer_buffer_addresses: _Integers,
        lengths: _Integers,
        transport_hint: str = "",
    ) -> int: ...
    def batch_transfer_sync_write_arrays(
        self,
        target_hostname: str,
        buffers: _Integers,
        peer_buffer_addresses: _Integers,
        lengths: _Integers,
        transport_hint: str = "",
    ) -> int: ...
    def batch_transfer_sync_read(
        self,
        target_hostname: str,
        buffers: _Integers,
        peer_buffer_addresses: _Integers,
        lengths: _Integers,
        transport_hint: str = "",
    ) -> int: ...
    def batch_transfer_async_write(
        self,
        target_hostname: str,
        buffers: _Integers,
        peer_buffer_addresses: _Integers,
        lengths: _Integers,
        transport_hint: str = "",
    ) -> int: ...
    def batch_transfer_async_read(
        self,
        target_hostname: str,
        buffers: _Integers,
        peer_buffer_addresses: _Integers,
        lengths: _Integers,
        transport_hint: str = "",
    ) -> int: ...
    def transfer_sync_write(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int: ...
    def transfer_sync_read(
        self,
        target_hostname: str,
        buffer: int,
        peer_buffer_address: int,
        length: int,
        transport_hint: str = "",
    ) -> int: ...
    def transfer_check_status(self, batch_id: int) -> int: ...
    def send_probe(self, peer_server_name: str) -> int: ...
    def close(self) -> None: ...

@final
class Pending:
    def poll(self, wakeups: Wakeups, token: int) -> bytes | None: ...
    def close(self) -> None: ...

@final
class Wakeups:
    def __new__(cls) -> Self: ...
    def fileno(self) -> int: ...
    def take(self) -> list[int]: ...

@final
class LogQueue:
    def __new__(cls) -> Self: ...
    def fileno(self) -> int: ...
    def take(self) -> list[tuple[int, str, str]]: ...
