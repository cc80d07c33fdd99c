//! Finds the data in an NFS reply that belongs in the client's Write chunks (RFC 8267).
//!
//! It only reads the reply.

use std::ops::Range;

use pinwise::Result;
use pinwise_rpc::{CallHeader, Decoder, accept_reply};

use crate::PROGRAM;

/// Where the data of each READ and READLINK lies in `reply`, for the first `wanted` of them.
///
/// The search ends at a failed operation, or at one whose result it cannot step over. What follows
/// then stays in the message.
pub(super) fn find(call: CallHeader, reply: &[u8], wanted: usize) -> Vec<Range<usize>> {
    let mut found = Vec::new();
    if wanted > 0 && call.program == PROGRAM {
        // A reply that cannot be read is for the client to judge.
        let _ = search(call, &mut Decoder::new(reply), wanted, &mut found);
    }
    found
}

fn data(reply: &mut Decoder<'_>) -> Result<Range<usize>> {
    let start = reply.position() + 4;
    Ok(start..start + reply.opaque(usize::MAX)?.len())
}

fn search(
    call: CallHeader,
    reply: &mut Decoder<'_>,
    wanted: usize,
    found: &mut Vec<Range<usize>>,
) -> Result<()> {
    const READLINK: u32 = 5;
    const READ: u32 = 6;
    const COMPOUND: u32 = 1;
    const ATTRIBUTES: usize = 84;

    accept_reply(call.xid, reply)?;
    let status = reply.u32()?;
    match (call.version, call.procedure) {
        (3, READLINK | READ) if status == 0 => {
            let attributes = if reply.bool()? { ATTRIBUTES } else { 0 };
            let count_and_eof = if call.procedure == READ { 8 } else { 0 };
            reply.fixed(attributes + count_and_eof)?;
            found.push(data(reply)?);
        }
        (4, COMPOUND) => {
            let _tag = reply.opaque(usize::MAX)?;
            for _ in 0..reply.u32()? {
                if found.len() == wanted || !step(reply, found)? {
                    break;
                }
            }
        }
        _ => {}
    }
    Ok(())
}

/// Steps over one operation's result (RFC 8881, section 18), if it can.
fn step(reply: &mut Decoder<'_>, found: &mut Vec<Range<usize>>) -> Result<bool> {
    let operation = reply.u32()?;
    let status = reply.u32()?;
    match operation {
        _ if status != 0 => return Ok(false),
        // ACCESS
        3 => {
            reply.fixed(8)?;
        }
        // CLOSE
        4 => {
            reply.fixed(16)?;
        }
        // DELEGRETURN, LOOKUP, LOOKUPP, NVERIFY, the three PUTFHs, RENEW, RESTOREFH, SAVEFH, VERIFY
        8 | 15..=17 | 22..=24 | 30..=32 | 37 => {}
        // GETATTR
        9 => {
            let words = reply.u32()? as usize;
            reply.fixed(words.saturating_mul(4))?;
            reply.opaque(usize::MAX)?;
        }
        // GETFH
        10 => {
            reply.opaque(usize::MAX)?;
        }
        // READ
        25 => {
            let _eof = reply.bool()?;
            found.push(data(reply)?);
        }
        // READLINK
        27 => found.push(data(reply)?),
        // SEQUENCE
        53 => {
            reply.fixed(36)?;
        }
        _ => return Ok(false),
    }
    Ok(true)
}

#[cfg(test)]
mod tests {
    use pinwise_rpc::Encode;

    use super::*;

    fn found(version: u32, procedure: u32, wanted: usize, results: &[u8]) -> Vec<Vec<u8>> {
        let mut reply = Vec::new();
        reply.u32(7).u32(1).raw(&[0; 16]).raw(results);
        let ranges = find(CallHeader::new(7, PROGRAM, version, procedure), &reply, wanted);
        ranges.into_iter().map(|range| reply[range].to_vec()).collect()
    }

    #[test]
    fn version_3_has_data_in_two_procedures() {
        let mut read = Vec::new();
        let mut link = Vec::new();
        read.u32(0).bool(true).raw(&[9; 84]).u32(5).bool(true).opaque(b"hello");
        link.u32(0).bool(false).opaque(b"../a");
        assert_eq!(
            (found(3, 6, 1, &read), found(3, 5, 1, &link)),
            (vec![b"hello".into()], vec![b"../a".into()])
        );
        assert!(found(3, 6, 0, &read).is_empty() && found(3, 7, 1, &read).is_empty());
        assert!((0..read.len()).all(|cut| found(3, 6, 1, &read[..cut]).is_empty()));
    }

    #[test]
    fn version_4_has_data_among_other_results() {
        let mut results = Vec::new();
        results.u32(70).opaque(b"tag").u32(7).u32(53).u32(0).raw(&[1; 36]).u32(22).u32(0);
        results.u32(25).u32(0).bool(false).opaque(b"one");
        results.u32(9).u32(0).u32(2).u64(5).opaque(&[3; 12]).u32(27).u32(0).opaque(b"two");
        results.u32(25).u32(70).u32(0).opaque(b"not data");
        assert_eq!(found(4, 1, 9, &results), [b"one", b"two"]);
        assert_eq!(found(4, 1, 1, &results), [b"one"]);
    }
}
