//! A small file in one compound: made as a draft, written, given its times and renamed.
//!
//! A server stops at the first operation that fails, so the rename follows only a whole and durable draft.

use pinwise::{Frozen, Result};
use pinwise_files::Times;
use pinwise_rpc::{Decoder, Encode, Request};

use super::{
    ANONYMOUS_STATEID, CLOSE, Compound, PUTFH, RENAME, RESTOREFH, SAVEFH, SETATTR, VERIFY, WRITE,
    attributes::{bitmap, put_setting, put_size},
    on, past, past_open, put_close, put_open, written,
};
use crate::{
    operation::{Name, Operation, Setting},
    status::server_sent,
};

pub(crate) struct Store<'a> {
    pub draft: Name<'a>,
    /// In the draft's directory. Whatever has this name is replaced.
    pub name: &'a [u8],
    pub mode: u32,
    pub times: Times,
    pub data: Frozen,
}

impl Operation for Store<'_> {
    type Output = ();
    const ONCE: bool = true;
}

impl Compound for Store<'_> {
    const COUNT: u32 = 9;

    fn arguments(&self, request: &mut Request) {
        const FILE_SYNC: u32 = 2;
        let arguments = on(request, self.draft.directory, SAVEFH);
        // It is closed at once, so that a write that fails leaves no file open.
        put_close(put_open(arguments, self.draft.name, self.mode));
        arguments.u32(WRITE).fixed(&ANONYMOUS_STATEID).u64(0).u32(FILE_SYNC);
        arguments.bulk(self.data.clone());
        // A write may succeed and take only a part.
        put_size(arguments.u32(VERIFY), self.data.len() as u64);
        put_setting(arguments.u32(SETATTR).fixed(&ANONYMOUS_STATEID), Setting::Times(self.times));
        arguments.u32(RESTOREFH).u32(RENAME).opaque(self.draft.name).opaque(self.name);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<()> {
        past(results, &[PUTFH, SAVEFH])?;
        past_open(results)?;
        past(results, &[CLOSE])?;
        results.fixed(ANONYMOUS_STATEID.len())?;
        if !written(results)?.stable {
            return Err(server_sent("an unstable answer to a stable write"));
        }
        past(results, &[VERIFY, SETATTR])?;
        bitmap(results)?;
        past(results, &[RESTOREFH, RENAME])
    }
}
