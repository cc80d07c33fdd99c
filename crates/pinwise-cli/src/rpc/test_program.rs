//! The RPC program that `rpc serve` has, and `rpc bench` calls.

use std::net::SocketAddr;

use pinwise::{Error, ErrorKind, Frozen, Pool, Result};
use pinwise_rpc::{Call, Context, Encode, Peer, Refusal, Service};

/// In the range that RFC 5531 leaves to local use.
pub(super) const NUMBER: u32 = 0x2070_7769;
const VERSION: u32 = 1;

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Procedure {
    /// No arguments and no results
    Null = 0,
    /// The server sends data
    Read = 1,
    /// The client sends data
    Write = 2,
    /// The server sends the client's data back
    Echo = 3,
}

/// Data that both ends know: each byte is its offset modulo a prime.
pub(super) fn data(pool: &Pool, len: usize) -> Result<Frozen> {
    let mut buffer = pool.take_zeroed(len)?;
    for (byte, value) in buffer.iter_mut().zip((0..251).cycle()) {
        *byte = value;
    }
    Ok(buffer.freeze())
}

pub(super) struct TestProgram {
    longest: usize,
    /// The data of the longest read so far. Shorter reads are slices of it.
    data: Option<Frozen>,
    /// Is told of a client whose connection failed.
    report: fn(SocketAddr, &Error),
}

impl TestProgram {
    pub(super) fn new(longest: usize, report: fn(SocketAddr, &Error)) -> Self {
        Self { longest, data: None, report }
    }

    fn run(&mut self, call: &Call) -> Result<pinwise_rpc::Encoder, Refusal> {
        const PROCEDURES: [Procedure; 4] =
            [Procedure::Null, Procedure::Read, Procedure::Write, Procedure::Echo];
        let header = call.header();
        let pool = call.peer().pool();
        let mut args = call.args();
        let procedure = match (header.program, header.version) {
            (NUMBER, VERSION) => {
                PROCEDURES.get(header.procedure as usize).ok_or(Refusal::Procedure)?
            }
            (NUMBER, _) => return Err(Refusal::Version { low: VERSION, high: VERSION }),
            _ => return Err(Refusal::Program),
        };
        let mut results = call.results();
        match procedure {
            Procedure::Null => {}
            Procedure::Read => {
                let len =
                    args.u32().map(|len| len as usize).ok().filter(|&len| len <= self.longest);
                results.bulk(
                    self.read(pool, len.ok_or(Refusal::Arguments)?).or(Err(Refusal::System))?,
                );
            }
            Procedure::Write => {
                let sent = args.opaque(self.longest).or(Err(Refusal::Arguments))?;
                results.u32(sent.len() as u32);
            }
            Procedure::Echo => {
                let sent = args.opaque(self.longest).or(Err(Refusal::Arguments))?;
                let copy =
                    pool.take(sent.len()).and_then(|mut copy| copy.copy_from(sent).map(|()| copy));
                results.bulk(copy.or(Err(Refusal::System))?.freeze());
            }
        }
        Ok(results)
    }

    fn read(&mut self, pool: &Pool, len: usize) -> Result<Frozen> {
        match &self.data {
            Some(data) if len <= data.len() => data.slice(..len),
            _ => Ok(self.data.insert(data(pool, len)?).clone()),
        }
    }
}

impl Service for TestProgram {
    fn call(&mut self, _: &mut Context<'_>, call: Call) {
        match self.run(&call) {
            Ok(results) => {
                // The client is told if that fails.
                let _ = call.reply(results);
            }
            Err(refusal) => call.refuse(refusal),
        }
    }

    fn closed(&mut self, _: &mut Context<'_>, peer: &Peer, cause: &Error) {
        if cause.kind() != ErrorKind::Disconnected {
            (self.report)(peer.address(), cause);
        }
    }
}
