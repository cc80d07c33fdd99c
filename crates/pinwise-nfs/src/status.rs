//! The statuses of NFS and MOUNT, as errors. The three protocols share one numbering.
//!
//! It has no state, and does no I/O.

use std::fmt::Display;

use pinwise::{Error, ErrorKind, Result};
use rustix::io::Errno;

pub(crate) const OK: u32 = 0;
pub(crate) const NOENT: u32 = 2;
/// Version 3 calls it JUKEBOX.
pub(crate) const DELAY: u32 = 10008;
pub(crate) const EXPIRED: u32 = 10011;
pub(crate) const GRACE: u32 = 10013;
pub(crate) const STALE_CLIENTID: u32 = 10022;
pub(crate) const BADSESSION: u32 = 10052;
pub(crate) const BADSLOT: u32 = 10053;
pub(crate) const COMPLETE_ALREADY: u32 = 10054;
pub(crate) const SEQ_MISORDERED: u32 = 10063;
pub(crate) const RETRY_UNCACHED_REP: u32 = 10068;
pub(crate) const CLIENTID_BUSY: u32 = 10074;
pub(crate) const SEQ_FALSE_RETRY: u32 = 10076;
pub(crate) const BAD_HIGH_SLOT: u32 = 10077;
pub(crate) const DEADSESSION: u32 = 10078;

/// A status's name in the specifications, and the `errno` that says the same.
fn meaning(status: u32) -> Option<(&'static str, Errno)> {
    Some(match status {
        1 => ("PERM", Errno::PERM),
        NOENT => ("NOENT", Errno::NOENT),
        5 => ("IO", Errno::IO),
        6 => ("NXIO", Errno::NXIO),
        13 => ("ACCES", Errno::ACCESS),
        17 => ("EXIST", Errno::EXIST),
        18 => ("XDEV", Errno::XDEV),
        19 => ("NODEV", Errno::NODEV),
        20 => ("NOTDIR", Errno::NOTDIR),
        21 => ("ISDIR", Errno::ISDIR),
        22 => ("INVAL", Errno::INVAL),
        27 => ("FBIG", Errno::FBIG),
        28 => ("NOSPC", Errno::NOSPC),
        30 => ("ROFS", Errno::ROFS),
        31 => ("MLINK", Errno::MLINK),
        63 => ("NAMETOOLONG", Errno::NAMETOOLONG),
        66 => ("NOTEMPTY", Errno::NOTEMPTY),
        69 => ("DQUOT", Errno::DQUOT),
        70 => ("STALE", Errno::STALE),
        10001 => ("BADHANDLE", Errno::STALE),
        10003 => ("BAD_COOKIE", Errno::STALE),
        10004 => ("NOTSUPP", Errno::OPNOTSUPP),
        10006 => ("SERVERFAULT", Errno::REMOTEIO),
        DELAY => ("DELAY", Errno::AGAIN),
        10010 => ("DENIED", Errno::BUSY),
        10012 => ("LOCKED", Errno::BUSY),
        GRACE => ("GRACE", Errno::AGAIN),
        10014 => ("FHEXPIRED", Errno::STALE),
        10016 => ("WRONGSEC", Errno::ACCESS),
        10019 => ("MOVED", Errno::REMOTE),
        10021 => ("MINOR_VERS_MISMATCH", Errno::PROTONOSUPPORT),
        10027 => ("NOT_SAME", Errno::STALE),
        10032 => ("ATTRNOTSUPP", Errno::OPNOTSUPP),
        10039 => ("BADOWNER", Errno::INVAL),
        10040 => ("BADCHAR", Errno::INVAL),
        10041 => ("BADNAME", Errno::INVAL),
        10046 => ("FILE_OPEN", Errno::BUSY),
        BADSESSION => ("BADSESSION", Errno::STALE),
        _ => return None,
    })
}

fn help(status: u32) -> Option<&'static str> {
    Some(match status {
        70 => "the file was removed or replaced meanwhile, or the export has changed",
        GRACE => "the server has just started: allow a longer timeout",
        10016 => "the export wants Kerberos, and this client has only AUTH_SYS (`sec=sys`)",
        10019 => "the path is a referral: ask the server that holds it",
        10021 => "the server lacks NFSv4.1: try version 3",
        _ => return None,
    })
}

pub(crate) fn refusal(status: u32) -> Error {
    let error = match meaning(status) {
        Some((name, errno)) => Error::os(format_args!("the server answered {name}"), errno),
        None => Error::new(ErrorKind::System, format!("the server answered status {status}")),
    };
    match help(status) {
        Some(help) => error.with_help(help),
        None => error,
    }
}

pub(crate) fn check(status: u32) -> Result<()> {
    if status == OK { Ok(()) } else { Err(refusal(status)) }
}

/// The server has sent `what`, which the protocol or this client's limits do not allow.
pub(crate) fn server_sent(what: impl Display) -> Error {
    Error::protocol(format!("the server sent {what}"))
}

pub(crate) fn is(error: &Error, errno: Errno) -> bool {
    error.raw_os_error() == Some(errno.raw_os_error())
}

/// The server has answered, and the answer is no.
pub(crate) fn is_refusal(error: &Error) -> bool {
    error.raw_os_error().is_some() && error.kind() != ErrorKind::TimedOut
}

/// `None` for a name that does not exist.
pub(crate) fn unless_missing<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if is(&error, Errno::NOENT) => Ok(None),
        other => other.map(Some),
    }
}
