//! NFSACL, the program beside NFSv3 by which Linux and Solaris carry POSIX ACLs. It has no RFC.

use pinwise::Result;
use pinwise_rpc::{Decoder, Encode, Request};

use super::{MAX_RESULT, Procedure, skip_attributes};
use crate::{
    acl::Acl,
    operation::{GetAcl, SetAcl},
    status::server_sent,
};

const NFSACL: u32 = 100_227;
/// The bits of a call's mask for the access ACL's entries, and for their count.
const ENTRIES: u32 = 1;
const COUNT: u32 = 2;
/// The protocol's limit.
const MAX_ENTRIES: u32 = 1024;
/// A tag, an id and permissions.
const ENTRY_BYTES: usize = 12;

const OWNER: u32 = 0x01;
const GROUP: u32 = 0x04;
const MASK: u32 = 0x10;
const OTHERS: u32 = 0x20;

fn as_mode(entries: &[u8]) -> Result<Option<u32>> {
    let mut entries = Decoder::new(entries);
    let mut group = 0;
    let mut mask = None;
    let mut others = 0;
    while !entries.rest().is_empty() {
        let tag = entries.u32()?;
        let _id = entries.u32()?;
        let bits = entries.u32()? & 0o7;
        match tag {
            OWNER => {}
            GROUP => group = bits,
            MASK => mask = Some(bits),
            OTHERS => others = bits,
            _ => return Ok(None),
        }
    }
    Ok(mask.is_none_or(|mask| mask == group).then_some(group << 3 | others))
}

impl Procedure for GetAcl<'_> {
    const PROGRAM: u32 = NFSACL;

    fn number(&self) -> u32 {
        1
    }

    fn arguments(&self, request: &mut Request) {
        request.args().opaque(self.0).u32(ENTRIES | COUNT);
        request.expect(MAX_RESULT + MAX_ENTRIES as usize * ENTRY_BYTES);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Option<Acl>> {
        skip_attributes(results)?;
        let _mask = results.u32()?;
        // The count comes twice: by itself, and as the array's length.
        let stated = results.u32()?;
        let count = results.u32()?;
        if count != stated || count > MAX_ENTRIES {
            return Err(server_sent(format_args!("{count} entries of an ACL of {stated}")));
        }
        let entries = results.fixed(count as usize * ENTRY_BYTES)?.to_vec();
        let as_mode = as_mode(&entries)?;
        Ok((count > 0).then_some(Acl { entries, count, as_mode }))
    }
}

impl Procedure for SetAcl<'_> {
    const PROGRAM: u32 = NFSACL;

    fn number(&self) -> u32 {
        2
    }

    fn arguments(&self, request: &mut Request) {
        let Self(file, acl) = self;
        let arguments = request.args().opaque(file).u32(ENTRIES);
        arguments.u32(acl.count).u32(acl.count).fixed(&acl.entries);
        // A regular file has no default ACL.
        arguments.u32(0).u32(0);
    }

    fn results(&self, _: &mut Decoder<'_>) -> Result<()> {
        Ok(())
    }
}
