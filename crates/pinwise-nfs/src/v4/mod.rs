//! NFSv4.1 on the wire (RFC 8881, section 18), with the chunks of RFC 8267, section 6.
//!
//! The client holds no file open. It reads and writes under the anonymous stateid, and closes a new
//! file in the compound that creates it. So it has no lease to renew, and nothing to reclaim.

mod acl;
mod attributes;
pub(crate) mod session;
pub(crate) mod store;
pub(crate) mod walk;

use std::{ffi::OsString, os::unix::ffi::OsStringExt};

use pinwise::Result;
use pinwise_rpc::{Decoder, Encode, Encoder, Request};

use self::attributes::{
    OF_ENTRY, OF_ENTRY_AND_HANDLE, OF_FILE, OF_LIMITS, OF_STAMP, put_bitmap, put_setting,
};
use crate::{
    Attributes, Entry,
    operation::*,
    status::{self, server_sent},
};

const VERSION: u32 = 4;
const MINOR_VERSION: u32 = 1;
const COMPOUND: u32 = 1;

const ACCESS: u32 = 3;
const CLOSE: u32 = 4;
const COMMIT: u32 = 5;
const CREATE: u32 = 6;
const GETATTR: u32 = 9;
const GETFH: u32 = 10;
const LOCKT: u32 = 13;
const LOOKUP: u32 = 15;
const OPEN: u32 = 18;
const PUTFH: u32 = 22;
const PUTROOTFH: u32 = 24;
const READ: u32 = 25;
const READDIR: u32 = 26;
const READLINK: u32 = 27;
const REMOVE: u32 = 28;
const RENAME: u32 = 29;
const RESTOREFH: u32 = 31;
const SAVEFH: u32 = 32;
const SETATTR: u32 = 34;
const VERIFY: u32 = 37;
const WRITE: u32 = 38;

const MAX_HANDLE: usize = 128;
const MAX_TAG: usize = 1024;
/// Covers every result but for its attributes, data, names or link.
const MAX_RESULT: usize = 512;

/// Section 8.2.3.
const ANONYMOUS_STATEID: [u8; 16] = [0; 16];
const CURRENT_STATEID: [u8; 16] = [0, 0, 0, 1, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];
/// `change_info4`.
const CHANGE_INFO: usize = 20;

/// The operations that follow SEQUENCE.
pub(crate) trait Compound: Operation {
    const COUNT: u32;

    fn arguments(&self, request: &mut Request);

    fn results(&self, results: &mut Decoder<'_>) -> Result<Self::Output>;
}

/// Starts a compound of `count` operations.
fn request(rpc: &pinwise_rpc::Client, count: u32) -> Request {
    let mut request = rpc.request(crate::PROGRAM, VERSION, COMPOUND);
    request.args().opaque(b"").u32(MINOR_VERSION).u32(count);
    request.expect(MAX_RESULT);
    request
}

/// Reads up to the first result. It gives the status of the last, and how many there are.
fn header(results: &mut Decoder<'_>) -> Result<(u32, u32)> {
    let status = results.u32()?;
    let _tag = results.opaque(MAX_TAG)?;
    Ok((status, results.u32()?))
}

fn status_of(results: &mut Decoder<'_>, operation: u32) -> Result<u32> {
    match results.u32()? {
        found if found == operation => results.u32(),
        found => Err(server_sent(format_args!("the result of operation {found} for {operation}"))),
    }
}

/// Reads up to the body of the last of `operations`, of which the others have none.
fn past(results: &mut Decoder<'_>, operations: &[u32]) -> Result<()> {
    operations.iter().try_for_each(|&operation| status::check(status_of(results, operation)?))
}

/// Reads past the SEQUENCE of a compound that has succeeded.
fn past_sequence(results: &mut Decoder<'_>) -> Result<()> {
    status::check(header(results)?.0)?;
    past(results, &[session::SEQUENCE])?;
    results.fixed(session::SEQUENCE_RESULT).map(drop)
}

pub(crate) fn decode<C: Compound>(compound: &C, mut results: Decoder<'_>) -> Result<C::Output> {
    past_sequence(&mut results)?;
    compound.results(&mut results)
}

/// The data in the results of a READ.
pub(crate) fn data<'a>(mut results: Decoder<'a>, max: usize) -> Result<&'a [u8]> {
    past_sequence(&mut results)?;
    read_data(&mut results, max).map(|(data, _)| data)
}

/// The data, and the flag `eof`.
fn read_data<'a>(results: &mut Decoder<'a>, max: usize) -> Result<(&'a [u8], bool)> {
    past(results, &[PUTFH, READ])?;
    let eof = results.bool()?;
    Ok((results.bulk(max)?, eof))
}

/// Appends PUTFH, and the number of the operation that works on that file.
fn on<'a>(request: &'a mut Request, handle: &[u8], operation: u32) -> &'a mut Encoder {
    request.args().u32(PUTFH).opaque(handle).u32(operation)
}

/// Appends GETFH and GETATTR.
fn ask_for_node(request: &mut Request) {
    put_bitmap(request.args().u32(GETFH).u32(GETATTR), OF_FILE);
    request.expect(MAX_RESULT + attributes::MAX_VALUES);
}

fn handle(results: &mut Decoder<'_>) -> Result<Handle> {
    past(results, &[GETFH])?;
    results.opaque(MAX_HANDLE).map(<[u8]>::to_vec)
}

fn file_attributes(results: &mut Decoder<'_>) -> Result<Attributes> {
    past(results, &[GETATTR])?;
    attributes::of_file(results)
}

/// Asks whether the whole file could be locked for writing, and takes no lock (section 18.11). The server
/// answers DENIED if anyone holds a lock on any part.
pub(crate) struct TestLock<'a>(pub &'a [u8]);

impl Operation for TestLock<'_> {
    type Output = ();
}

impl Compound for TestLock<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        const WRITE_LT: u32 = 2;
        const MAX_LOCK_OWNER: usize = 1024;
        // A length of all ones reaches past any end. Version 4.1 ignores the owner's client id.
        on(request, self.0, LOCKT).u32(WRITE_LT).u64(0).u64(u64::MAX).u64(0).opaque(b"pinwise");
        // A denial names the lock's owner.
        request.expect(MAX_RESULT + MAX_LOCK_OWNER);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<()> {
        past(results, &[PUTFH, LOCKT])
    }
}

impl Compound for GetAttributes<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        put_bitmap(on(request, self.0, GETATTR), OF_FILE);
        request.expect(MAX_RESULT + attributes::MAX_VALUES);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Attributes> {
        past(results, &[PUTFH])?;
        file_attributes(results)
    }
}

impl Compound for GetLimits<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        put_bitmap(on(request, self.0, GETATTR), OF_LIMITS);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Limits> {
        past(results, &[PUTFH, GETATTR])?;
        attributes::limits(results)
    }
}

impl Compound for SetAttribute<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        put_setting(on(request, self.0, SETATTR).fixed(&ANONYMOUS_STATEID), self.1);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<()> {
        past(results, &[PUTFH, SETATTR])
    }
}

impl Compound for MayWrite<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        on(request, self.0, ACCESS).u32(Self::MODIFY);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<bool> {
        past(results, &[PUTFH, ACCESS])?;
        let _supported = results.u32()?;
        Ok(results.u32()? & Self::MODIFY != 0)
    }
}

impl Compound for Lookup<'_> {
    const COUNT: u32 = 4;

    fn arguments(&self, request: &mut Request) {
        on(request, self.0.directory, LOOKUP).opaque(self.0.name);
        ask_for_node(request);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Self::Output> {
        past(results, &[PUTFH, LOOKUP])?;
        Ok((handle(results)?, Some(file_attributes(results)?)))
    }
}

impl Compound for ReadLink<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        on(request, self.0, READLINK);
        request.expect(MAX_RESULT + MAX_PATH);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Vec<u8>> {
        past(results, &[PUTFH, READLINK])?;
        results.opaque(MAX_PATH).map(<[u8]>::to_vec)
    }
}

impl Compound for Read<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        on(request, self.file, READ).fixed(&ANONYMOUS_STATEID).u64(self.offset).u32(self.count);
        request.expect_bulk(self.count as usize);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Fetched> {
        let (data, eof) = read_data(results, self.count as usize)?;
        Ok(Fetched { count: data.len(), eof })
    }
}

/// Linux copies the data if another operation follows, so it is that of the time before the attributes.
impl Compound for ReadAndCheck<'_> {
    const COUNT: u32 = 3;

    fn arguments(&self, request: &mut Request) {
        self.0.arguments(request);
        put_bitmap(request.args().u32(GETATTR), OF_STAMP);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Self::Output> {
        Ok((self.0.results(results)?, Some(file_attributes(results)?)))
    }
}

impl Compound for Write<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        let arguments = on(request, self.file, WRITE).fixed(&ANONYMOUS_STATEID).u64(self.offset);
        arguments.u32(self.stable_how()).bulk(self.data.clone());
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Written> {
        past(results, &[PUTFH])?;
        written(results)
    }
}

fn written(results: &mut Decoder<'_>) -> Result<Written> {
    past(results, &[WRITE])?;
    let count = results.u32()?;
    let stable = results.u32()? != 0;
    Ok(Written { count, stable, verifier: verifier(results)? })
}

impl Compound for Commit<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        on(request, self.0, COMMIT).u64(0).u32(0);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Verifier> {
        past(results, &[PUTFH, COMMIT])?;
        verifier(results)
    }
}

/// Appends an OPEN that makes a file in the current directory.
fn put_open<'a>(arguments: &'a mut Encoder, name: &[u8], mode: u32) -> &'a mut Encoder {
    const WRITE_WITH_NO_DELEGATION: u32 = 0x402;
    const OPEN4_CREATE: u32 = 1;
    const GUARDED: u32 = 1;
    const CLAIM_NULL: u32 = 0;
    // Version 4.1 ignores the sequence numbers of OPEN and CLOSE, and the owner's client id.
    let open = arguments.u32(OPEN).u32(0).u32(WRITE_WITH_NO_DELEGATION).u32(0);
    open.u64(0).opaque(b"pinwise").u32(OPEN4_CREATE).u32(GUARDED);
    put_setting(open, Setting::Mode(mode)).u32(CLAIM_NULL).opaque(name)
}

fn put_close(arguments: &mut Encoder) -> &mut Encoder {
    arguments.u32(CLOSE).u32(0).fixed(&CURRENT_STATEID)
}

fn past_open(results: &mut Decoder<'_>) -> Result<()> {
    const DELEGATE_NONE: u32 = 0;
    const DELEGATE_NONE_EXT: u32 = 3;
    past(results, &[OPEN])?;
    results.fixed(CURRENT_STATEID.len() + CHANGE_INFO + 4)?;
    attributes::bitmap(results)?;
    match results.u32()? {
        DELEGATE_NONE => {}
        // Of the reasons, contention and lack of resources come with a flag.
        DELEGATE_NONE_EXT => {
            if matches!(results.u32()?, 1 | 2) {
                results.bool()?;
            }
        }
        _ => return Err(server_sent("a delegation that was not wanted")),
    }
    Ok(())
}

impl Compound for Create<'_> {
    const COUNT: u32 = 4;

    fn arguments(&self, request: &mut Request) {
        let arguments = request.args().u32(PUTFH).opaque(self.at.directory);
        put_close(put_open(arguments, self.at.name, self.mode).u32(GETFH));
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Option<Handle>> {
        past(results, &[PUTFH])?;
        past_open(results)?;
        handle(results).map(Some)
    }
}

impl Compound for MakeDirectory<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        const DIRECTORY: u32 = 2;
        let create = on(request, self.at.directory, CREATE).u32(DIRECTORY).opaque(self.at.name);
        put_setting(create, Setting::Mode(self.mode));
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<()> {
        past(results, &[PUTFH, CREATE])
    }
}

impl Compound for MakeLink<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        const LINK: u32 = 5;
        let create = on(request, self.at.directory, CREATE).u32(LINK).opaque(self.target);
        put_setting(create.opaque(self.at.name), Setting::Mode(0o777));
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<()> {
        past(results, &[PUTFH, CREATE])
    }
}

impl Compound for Remove<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        on(request, self.at.directory, REMOVE).opaque(self.at.name);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<()> {
        past(results, &[PUTFH, REMOVE])
    }
}

impl Compound for Rename<'_> {
    const COUNT: u32 = 4;

    fn arguments(&self, request: &mut Request) {
        on(request, self.from.directory, SAVEFH);
        on(request, self.to.directory, RENAME).opaque(self.from.name).opaque(self.to.name);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<()> {
        past(results, &[PUTFH, SAVEFH, PUTFH, RENAME])
    }
}

impl Compound for ReadDirectory<'_> {
    const COUNT: u32 = 2;

    fn arguments(&self, request: &mut Request) {
        let arguments = on(request, self.directory, READDIR).u64(self.cookie).fixed(&self.verifier);
        let bits = match self.detail {
            Detail::Name => 0,
            Detail::Attributes => OF_ENTRY,
            Detail::Handle => OF_ENTRY_AND_HANDLE,
        };
        put_bitmap(arguments.u32(self.bytes).u32(self.bytes), bits);
        request.expect(MAX_RESULT + self.bytes as usize);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Page> {
        past(results, &[PUTFH, READDIR])?;
        let verifier = verifier(results)?;
        let mut cookie = self.cookie;
        let mut entries = Vec::new();
        while results.bool()? {
            cookie = results.u64()?;
            let name = OsString::from_vec(results.opaque(MAX_NAME)?.to_vec());
            let (attributes, handle) = attributes::of_entry(results)?.unzip();
            entries.push(Entry { name, attributes, handle: handle.flatten() });
        }
        Ok(Page { entries, cookie, verifier, is_last: results.bool()? })
    }
}
