//! The one error type of the providers, the library and the transports. An error is a kind for
//! programs, a message for people, and where known a remedy. It does no I/O.

use std::{fmt, io, mem::ManuallyDrop, ptr::NonNull, sync::Arc};

/// The result of a pinwise call.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// What kind of thing went wrong, for a program to act on.
///
/// A server's refusal of a file or a disk also has its [`errno`](Error::raw_os_error), which tells
/// more cases apart.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ErrorKind {
    /// The named device, port, address, file or disk does not exist.
    NotFound,
    /// A device exists, but the software that drives it is missing or does not load.
    DriverMissing,
    /// An argument makes no sense, or the object is in the wrong state for the call.
    InvalidInput,
    /// The device or the peer lacks the feature.
    Unsupported,
    /// A limit of the device was hit.
    DeviceLimit,
    /// A limit of this process or machine was hit: locked memory, descriptors, huge pages, or a
    /// budget that is smaller than the one request.
    SystemLimit,
    /// The memory budget, an owner's cap or the locked-memory limit has no room at present. The
    /// same call can succeed once other memory is freed.
    OverBudget,
    /// A queue has no free slot. The same call can succeed once earlier work has completed.
    QueueFull,
    /// Another program listens on the address.
    AddressInUse,
    /// No route leads to the peer, or nothing listens there.
    Unreachable,
    /// The peer's program turned the connection down.
    Rejected,
    /// One end closed the connection, or the peer died.
    Disconnected,
    /// A wait reached its deadline, or the peer fell silent.
    TimedOut,
    /// The peer broke the protocol.
    Protocol,
    /// A posted request completed with an error status.
    Request,
    /// A ticket no longer works: its lease was revoked or has expired, or its owner has restarted.
    Stale,
    /// This program ended the work before it was done.
    Cancelled,
    /// Any other failure of the system or the device. A later version may give some of these a kind
    /// of their own.
    System,
}

/// A failure: what was tried, what refused it, and where known what to change.
///
/// Clones are cheap and share one description. `{}` prints the message; `{:#}` adds the
/// [help](Self::help) on a second line.
#[derive(Clone)]
pub struct Error(ManuallyDrop<Arc<Details>>);

impl Drop for Error {
    // An `Arc` is dropped by its address. Passing it by value lets a result or an event that may
    // hold an error stay in registers.
    #[inline(always)]
    #[allow(unsafe_code)]
    fn drop(&mut self) {
        #[cold]
        #[inline(never)]
        fn release(_: Arc<Details>) {}

        // SAFETY: the field is not used again.
        release(unsafe { ManuallyDrop::take(&mut self.0) });
    }
}

#[derive(Clone)]
struct Details {
    kind: ErrorKind,
    message: String,
    help: Option<String>,
    limit: Option<&'static str>,
    errno: Option<i32>,
}

impl Error {
    /// An error whose `message` starts in lower case and has no final full stop.
    #[cold]
    pub fn new(kind: ErrorKind, message: impl Into<String>) -> Self {
        let message = message.into();
        let details = Details { kind, message, help: None, limit: None, errno: None };
        Self(ManuallyDrop::new(Arc::new(details)))
    }

    /// An error of the caller's: [`ErrorKind::InvalidInput`].
    #[cold]
    pub fn invalid_input(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::InvalidInput, message)
    }

    /// An error of the peer's: [`ErrorKind::Protocol`].
    #[cold]
    pub fn protocol(message: impl Into<String>) -> Self {
        Self::new(ErrorKind::Protocol, message)
    }

    /// A failed system call, worded `"{attempt}: {cause}"`, with the kind that `cause` implies.
    #[cold]
    pub fn os(attempt: impl fmt::Display, cause: impl Into<io::Error>) -> Self {
        use io::ErrorKind as Io;
        let cause = cause.into();
        let kind = match cause.kind() {
            Io::NotFound | Io::AddrNotAvailable => ErrorKind::NotFound,
            Io::InvalidInput => ErrorKind::InvalidInput,
            Io::Unsupported => ErrorKind::Unsupported,
            Io::OutOfMemory => ErrorKind::SystemLimit,
            Io::AddrInUse => ErrorKind::AddressInUse,
            Io::ConnectionRefused | Io::HostUnreachable | Io::NetworkUnreachable => {
                ErrorKind::Unreachable
            }
            Io::ConnectionReset | Io::ConnectionAborted | Io::BrokenPipe | Io::UnexpectedEof => {
                ErrorKind::Disconnected
            }
            Io::TimedOut => ErrorKind::TimedOut,
            _ => ErrorKind::System,
        };
        Self::new(kind, format!("{attempt}: {cause}")).edit(|e| e.errno = cause.raw_os_error())
    }

    /// Adds what the user can change.
    #[must_use]
    pub fn with_help(self, help: impl Into<String>) -> Self {
        self.edit(|e| e.help = Some(help.into()))
    }

    /// Names the [limit](Self::limit) that refused.
    #[must_use]
    pub fn with_limit(self, limit: &'static str) -> Self {
        self.edit(|e| e.limit = Some(limit))
    }

    /// Sets the [`errno`](Self::raw_os_error) that stands for the failure.
    #[must_use]
    pub fn with_errno(self, errno: i32) -> Self {
        self.edit(|e| e.errno = Some(errno))
    }

    /// Changes the kind.
    #[must_use]
    pub fn with_kind(self, kind: ErrorKind) -> Self {
        self.edit(|e| e.kind = kind)
    }

    /// Puts `"{attempt}: "` before the message.
    #[must_use]
    pub fn context(self, attempt: impl fmt::Display) -> Self {
        self.edit(|e| e.message = format!("{attempt}: {}", e.message))
    }

    /// What kind of thing went wrong.
    pub fn kind(&self) -> ErrorKind {
        self.0.kind
    }

    /// What the user can change, where that is known.
    pub fn help(&self) -> Option<&str> {
        self.0.help.as_deref()
    }

    /// The limit that refused, by the name of its setting, such as `max_sessions` or `allow`. The budget
    /// is `memory`, an owner's cap is `cap`, and `ulimit -l` is `locked_memory`.
    pub fn limit(&self) -> Option<&'static str> {
        self.0.limit
    }

    /// The `errno` behind the failure, if a system call caused it or a server gave one.
    pub fn raw_os_error(&self) -> Option<i32> {
        self.0.errno
    }

    /// A pointer that owns it, and is aligned to a word.
    #[doc(hidden)]
    pub fn into_raw(self) -> NonNull<()> {
        let details = Arc::into_raw(Arc::clone(&self.0));
        NonNull::new(details.cast_mut().cast()).expect("it points into an allocation")
    }

    /// # Safety
    ///
    /// `pointer` came from [`into_raw`](Self::into_raw), and only one error that is made from it is
    /// dropped.
    #[doc(hidden)]
    #[allow(unsafe_code)]
    pub unsafe fn from_raw(pointer: NonNull<()>) -> Self {
        // SAFETY: the caller's promise.
        Self(ManuallyDrop::new(unsafe { Arc::from_raw(pointer.as_ptr().cast_const().cast()) }))
    }

    fn edit(mut self, change: impl FnOnce(&mut Details)) -> Self {
        // This copies a shared description first, as one cause may be handed to many connections.
        change(Arc::make_mut(&mut self.0));
        self
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0.message)?;
        match self.help() {
            Some(help) if f.alternate() => write!(f, "\nhelp: {help}"),
            _ => Ok(()),
        }
    }
}

/// Readable, because this is what `main` prints when it returns the error.
impl fmt::Debug for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{:?}: {self:#}", self.kind())
    }
}

impl std::error::Error for Error {}

/// With the nearest [`io::ErrorKind`]. [`io::Error::downcast`] gives the whole error back.
impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        use io::ErrorKind as Io;
        let kind = match error.kind() {
            ErrorKind::NotFound => Io::NotFound,
            ErrorKind::InvalidInput => Io::InvalidInput,
            ErrorKind::Unsupported => Io::Unsupported,
            ErrorKind::OverBudget => Io::OutOfMemory,
            ErrorKind::AddressInUse => Io::AddrInUse,
            ErrorKind::Unreachable | ErrorKind::Rejected => Io::ConnectionRefused,
            ErrorKind::Disconnected => Io::ConnectionReset,
            ErrorKind::TimedOut => Io::TimedOut,
            ErrorKind::Protocol => Io::InvalidData,
            _ => error.raw_os_error().map_or(Io::Other, |n| io::Error::from_raw_os_error(n).kind()),
        };
        Self::new(kind, error)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn context_and_help_leave_other_clones_alone() {
        let cause = Error::os("cannot bind", io::Error::from_raw_os_error(98));
        let error = cause.clone().context("cannot listen").with_help("choose another port");
        assert_eq!(error.kind(), ErrorKind::AddressInUse);
        assert_eq!(error.raw_os_error(), Some(98));
        assert!(error.to_string().starts_with("cannot listen: cannot bind: Address"));
        assert!(format!("{error:#}").ends_with("\nhelp: choose another port"));
        assert!(cause.to_string().starts_with("cannot bind"));
        assert_eq!(cause.help(), None);
    }

    #[test]
    fn passes_through_an_io_error_whole() {
        let error = io::Error::from(Error::new(ErrorKind::TimedOut, "late").with_help("wait"));
        assert_eq!((error.kind(), error.to_string()), (io::ErrorKind::TimedOut, "late".into()));
        assert_eq!(error.downcast::<Error>().unwrap().help(), Some("wait"));
        let denied = Error::os("cannot open", io::Error::from_raw_os_error(13));
        assert_eq!(io::Error::from(denied).kind(), io::ErrorKind::PermissionDenied);
    }
}
