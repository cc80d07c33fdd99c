//! Several names of a path in one compound.
//!
//! A server follows no link: it refuses a LOOKUP in anything but a directory (RFC 8881, section 18.13.3).

use pinwise::Result;
use pinwise_rpc::{Decoder, Encode, Request};

use super::{
    GETFH, LOOKUP, PUTFH, PUTROOTFH, ask_for_node, file_attributes, handle, past, status_of,
};
use crate::{
    operation::{Handle, Node},
    status::{NOENT, OK, refusal},
};

#[derive(Clone, Copy)]
pub(crate) struct Walk<'a> {
    /// `None` for the root of the server's namespace.
    pub from: Option<&'a [u8]>,
    pub names: &'a [Vec<u8>],
}

/// How far a walk has come.
pub(crate) struct Reached {
    /// How many of the names led to `directory`.
    pub passed: usize,
    pub directory: Handle,
    /// What has the next name there, if there is one.
    pub node: Option<Node>,
}

pub(super) enum Outcome {
    Reached(Reached),
    /// The server went no further than this many names. A walk of those shows what is in the way.
    Stopped(usize),
}

impl Walk<'_> {
    /// The most operations that it has besides a LOOKUP for each name.
    pub(super) const OVERHEAD: u32 = 4;

    pub(super) fn count(&self) -> u32 {
        if self.names.is_empty() { 2 } else { Self::OVERHEAD + self.names.len() as u32 }
    }

    pub(super) fn arguments(&self, request: &mut Request) {
        let arguments = request.args();
        match self.from {
            Some(directory) => arguments.u32(PUTFH).opaque(directory),
            None => arguments.u32(PUTROOTFH),
        };
        let Some((last, above)) = self.names.split_last() else {
            arguments.u32(GETFH);
            return;
        };
        for name in above {
            arguments.u32(LOOKUP).opaque(name);
        }
        arguments.u32(GETFH).u32(LOOKUP).opaque(last);
        ask_for_node(request);
    }

    pub(super) fn results(&self, results: &mut Decoder<'_>) -> Result<Outcome> {
        past(results, &[if self.from.is_some() { PUTFH } else { PUTROOTFH }])?;
        let passed = self.names.len().saturating_sub(1);
        for at in 0..passed {
            match status_of(results, LOOKUP)? {
                OK => {}
                NOENT => return Ok(Outcome::Stopped(at + 1)),
                status => return refused(at, status),
            }
        }
        let directory = handle(results)?;
        let status = if self.names.is_empty() { NOENT } else { status_of(results, LOOKUP)? };
        let node = match status {
            OK => Some(Node { handle: handle(results)?, attributes: file_attributes(results)? }),
            NOENT => None,
            status => return refused(passed, status),
        };
        Ok(Outcome::Reached(Reached { passed, directory, node }))
    }
}

/// The refusal of any name but the first may mean that the one before it is a link or a file.
fn refused(at: usize, status: u32) -> Result<Outcome> {
    if at == 0 { Err(refusal(status)) } else { Ok(Outcome::Stopped(at)) }
}
