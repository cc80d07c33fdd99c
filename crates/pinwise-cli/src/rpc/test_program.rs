//! The RPC program that `rpc serve` has, and `rpc bench` calls.

use std::{
    net::SocketAddr,
    sync::{Arc, Mutex},
};

use pinwise::{Error, Frozen, Pool, Result};
use pinwise_base::sync::lock;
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

/// Its clones share their data, so that more workers keep no more of it.
#[derive(Clone, Default)]
pub(super) struct TestProgram {
    /// The data of the longest read so far, of which shorter reads are slices. It goes with the client
    /// that it was made for, so that it does not hold on to a card that is removed.
    data: Arc<Mutex<Option<(SocketAddr, Frozen)>>>,
}

impl TestProgram {
    fn run(&self, call: &Call) -> Result<pinwise_rpc::Encoder, Refusal> {
        const PROCEDURES: [Procedure; 4] =
            [Procedure::Null, Procedure::Read, Procedure::Write, Procedure::Echo];
        let header = call.header();
        let pool = call.peer().pool();
        let longest = call.peer().max_message();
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
                let len = args.u32().map(|len| len as usize).ok().filter(|&len| len <= longest);
                results.bulk(
                    self.read(call.peer(), len.ok_or(Refusal::Arguments)?)
                        .or(Err(Refusal::System))?,
                );
            }
            Procedure::Write => {
                let sent = args.opaque(longest).or(Err(Refusal::Arguments))?;
                results.u32(sent.len() as u32);
            }
            Procedure::Echo => {
                let sent = args.opaque(longest).or(Err(Refusal::Arguments))?;
                let copy =
                    pool.take(sent.len()).and_then(|mut copy| copy.copy_from(sent).map(|()| copy));
                results.bulk(copy.or(Err(Refusal::System))?.freeze());
            }
        }
        Ok(results)
    }

    fn read(&self, peer: &Peer, len: usize) -> Result<Frozen> {
        let mut longest = lock(&self.data);
        match &*longest {
            Some((_, data)) if len <= data.len() => data.slice(..len),
            _ => Ok(longest.insert((peer.address(), data(peer.pool(), len)?)).1.clone()),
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

    fn closed(&mut self, _: &mut Context<'_>, peer: &Peer, _: &Error) {
        lock(&self.data).take_if(|(client, _)| *client == peer.address());
    }

    fn may_retire(&self) -> bool {
        true
    }
}
