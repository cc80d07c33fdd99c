//! The `acl` attribute (RFC 8881, section 6.2.1). Linux's server gives a POSIX ACL in this form too.

use pinwise::Result;
use pinwise_rpc::{Decoder, Encode, Request};

use super::{
    ANONYMOUS_STATEID, Compound, GETATTR, MAX_RESULT, PUTFH, SETATTR,
    attributes::{bitmap, put_bitmap},
    on, past,
};
use crate::{
    acl::Acl,
    operation::{GetAcl, SetAcl},
    status::server_sent,
};

const ACL: u64 = 1 << 12;
/// Room for more than 1,000 entries with numeric ids.
const MAX_ACL: usize = 32 << 10;

const ALLOW: u32 = 0;
const DENY: u32 = 1;
const INHERIT_ONLY: u32 = 0x8;
/// The bits of an entry's mask that a mode has, each with the mode's bit.
const MODE_BITS: [(u32, u32); 3] = [(0x1, 0o4), (0x2, 0o2), (0x20, 0o1)];

fn as_mode(entries: &[u8], count: u32) -> Result<Option<u32>> {
    let mut entries = Decoder::new(entries);
    // The first entry that names a right decides it.
    let mut allowed = 0;
    let mut decided = 0;
    for _ in 0..count {
        let kind = entries.u32()?;
        let flags = entries.u32()?;
        let mask = entries.u32()?;
        let who = entries.opaque(MAX_ACL)?;
        if flags & INHERIT_ONLY != 0 {
            continue;
        }
        let classes = match (kind, who) {
            (ALLOW | DENY, b"OWNER@") => 0,
            (ALLOW | DENY, b"GROUP@") => 0o10,
            (ALLOW | DENY, b"EVERYONE@") => 0o11,
            _ => return Ok(None),
        };
        let named = MODE_BITS.iter().filter(|(right, _)| mask & right != 0);
        let bits: u32 = named.map(|(_, bit)| bit * classes).sum();
        if kind == ALLOW {
            allowed |= bits & !decided;
        }
        decided |= bits;
    }
    Ok(Some(allowed))
}

impl Compound for GetAcl<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        put_bitmap(on(request, self.0, GETATTR), ACL);
        request.expect(MAX_RESULT + MAX_ACL);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Option<Acl>> {
        past(results, &[PUTFH, GETATTR])?;
        match bitmap(results)? {
            0 => return Ok(None),
            ACL => {}
            _ => return Err(server_sent("attributes that were not asked for")),
        }
        let mut value = Decoder::new(results.opaque(MAX_ACL)?);
        let count = value.u32()?;
        let entries = value.rest().to_vec();
        let as_mode = as_mode(&entries, count)?;
        Ok((count > 0).then_some(Acl { entries, count, as_mode }))
    }
}

impl Compound for SetAcl<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        let Self(file, acl) = self;
        let mut value = Vec::new();
        value.u32(acl.count).raw(&acl.entries);
        put_bitmap(on(request, file, SETATTR).fixed(&ANONYMOUS_STATEID), ACL).opaque(&value);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<()> {
        past(results, &[PUTFH, SETATTR])
    }
}
