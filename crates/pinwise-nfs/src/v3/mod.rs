//! NFSv3 on the wire (RFC 1813, section 3), with the chunks of RFC 8267, section 4.
//!
//! It encodes and decodes, and has no state.

mod acl;
#[cfg(fuzzing)]
pub(crate) mod fuzzing;
pub(crate) mod mount;
mod tcp;

use std::{ffi::OsString, os::unix::ffi::OsStringExt, time::SystemTime};

use pinwise::Result;
use pinwise_files::Times;
use pinwise_rpc::{Decoder, Encode, Encoder, Request};

use crate::{Attributes, Entry, Kind, attributes, operation::*, status};

pub(crate) const VERSION: u32 = 3;
const MAX_HANDLE: usize = 64;
/// Covers every result but for its data, names or link. CREATE's is the longest, at 280 bytes.
const MAX_RESULT: usize = 320;
const GUARDED: u32 = 1;
const DONT_CHANGE: u32 = 0;
const SET_TO_CLIENT_TIME: u32 = 2;

pub(crate) trait Procedure: Operation {
    const PROGRAM: u32 = crate::PROGRAM;

    fn number(&self) -> u32;

    fn arguments(&self, request: &mut Request);

    /// Reads what follows a status of success.
    fn results(&self, results: &mut Decoder<'_>) -> Result<Self::Output>;
}

pub(crate) fn request<P: Procedure>(rpc: &pinwise_rpc::Client, procedure: &P) -> Request {
    let mut request = rpc.request(P::PROGRAM, VERSION, procedure.number());
    request.expect(MAX_RESULT);
    procedure.arguments(&mut request);
    request
}

pub(crate) fn decode<P: Procedure>(procedure: &P, mut results: Decoder<'_>) -> Result<P::Output> {
    status::check(results.u32()?)?;
    procedure.results(&mut results)
}

/// The data in the results of a READ.
pub(crate) fn data<'a>(mut results: Decoder<'a>, max: usize) -> Result<&'a [u8]> {
    status::check(results.u32()?)?;
    read_data(&mut results, max).map(|(data, _)| data)
}

/// The data, and the flag `eof`.
fn read_data<'a>(results: &mut Decoder<'a>, max: usize) -> Result<(&'a [u8], bool)> {
    skip_attributes(results)?;
    let count = results.u32()?;
    let eof = results.bool()?;
    match results.bulk(max)? {
        data if data.len() == count as usize => Ok((data, eof)),
        data => Err(status::server_sent(format_args!("{} bytes as {count}", data.len()))),
    }
}

fn time(results: &mut Decoder<'_>) -> Result<SystemTime> {
    attributes::time(results.u32()?.into(), results.u32()?)
}

/// `fattr3`.
fn attributes(results: &mut Decoder<'_>) -> Result<Attributes> {
    let kind = results.u32()?;
    let mode = results.u32()?;
    let links = results.u32()?;
    let owner = results.u32()?;
    let group = results.u32()?;
    let size = results.u64()?;
    let used = results.u64()?;
    let _device = results.u64()?;
    let _file_system = results.u64()?;
    let file_id = results.u64()?;
    Ok(Attributes {
        kind: Kind::from_wire(kind),
        mode: mode & 0o7777,
        links,
        owner: owner.to_string(),
        group: group.to_string(),
        size,
        used,
        file_id,
        accessed: time(results)?,
        modified: time(results)?,
        changed: time(results)?,
        change: 0,
    })
}

fn optional<T>(
    results: &mut Decoder<'_>,
    read: impl FnOnce(&mut Decoder<'_>) -> Result<T>,
) -> Result<Option<T>> {
    results.bool()?.then(|| read(results)).transpose()
}

fn handle(results: &mut Decoder<'_>) -> Result<Handle> {
    results.opaque(MAX_HANDLE).map(<[u8]>::to_vec)
}

/// `post_op_attr`.
fn skip_attributes(results: &mut Decoder<'_>) -> Result<()> {
    optional(results, |results| results.fixed(84).map(drop)).map(drop)
}

/// `wcc_data`.
fn skip_change(results: &mut Decoder<'_>) -> Result<()> {
    optional(results, |results| results.fixed(24).map(drop))?;
    skip_attributes(results)
}

/// `diropargs3`.
fn put_name<'a>(arguments: &'a mut Encoder, at: Name<'_>) -> &'a mut Encoder {
    arguments.opaque(at.directory).opaque(at.name)
}

/// `sattr3`.
fn put_setting<'a>(arguments: &'a mut Encoder, setting: Setting<'_>) -> &'a mut Encoder {
    let values = match setting {
        Setting::Mode(mode) => [Some(mode), None, None],
        Setting::Owner(owner) => [None, owner.parse().ok(), None],
        Setting::Group(group) => [None, None, group.parse().ok()],
        Setting::Times(_) => [None; 3],
    };
    for value in values {
        match value {
            Some(value) => arguments.bool(true).u32(value),
            None => arguments.bool(false),
        };
    }
    // The size stays.
    arguments.bool(false);
    match setting {
        Setting::Times(times) => put_time(put_time(arguments, times.accessed), times.modified),
        _ => arguments.u32(DONT_CHANGE).u32(DONT_CHANGE),
    }
}

/// `set_atime` or `set_mtime`. This version has only the years 1970 to 2106.
fn put_time(arguments: &mut Encoder, time: SystemTime) -> &mut Encoder {
    let (seconds, nanoseconds) = Times::split(time);
    arguments.u32(SET_TO_CLIENT_TIME).u32(seconds.clamp(0, u32::MAX.into()) as u32).u32(nanoseconds)
}

impl Procedure for GetAttributes<'_> {
    fn number(&self) -> u32 {
        1
    }

    fn arguments(&self, request: &mut Request) {
        request.args().opaque(self.0);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Attributes> {
        attributes(results)
    }
}

impl Procedure for SetAttribute<'_> {
    fn number(&self) -> u32 {
        2
    }

    fn arguments(&self, request: &mut Request) {
        put_setting(request.args().opaque(self.0), self.1).bool(false);
    }

    fn results(&self, _: &mut Decoder<'_>) -> Result<()> {
        Ok(())
    }
}

impl Procedure for Lookup<'_> {
    fn number(&self) -> u32 {
        3
    }

    fn arguments(&self, request: &mut Request) {
        put_name(request.args(), self.0);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Self::Output> {
        Ok((handle(results)?, optional(results, attributes)?))
    }
}

/// ACCESS.
impl Procedure for MayWrite<'_> {
    fn number(&self) -> u32 {
        4
    }

    fn arguments(&self, request: &mut Request) {
        request.args().opaque(self.0).u32(Self::MODIFY);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<bool> {
        skip_attributes(results)?;
        Ok(results.u32()? & Self::MODIFY != 0)
    }
}

impl Procedure for ReadLink<'_> {
    fn number(&self) -> u32 {
        5
    }

    fn arguments(&self, request: &mut Request) {
        request.args().opaque(self.0);
        request.expect(MAX_RESULT + MAX_PATH);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Vec<u8>> {
        skip_attributes(results)?;
        results.opaque(MAX_PATH).map(<[u8]>::to_vec)
    }
}

impl Procedure for Read<'_> {
    fn number(&self) -> u32 {
        6
    }

    fn arguments(&self, request: &mut Request) {
        request.args().opaque(self.file).u64(self.offset).u32(self.count);
        request.expect_bulk(self.count as usize);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Fetched> {
        let (data, eof) = read_data(results, self.count as usize)?;
        Ok(Fetched { count: data.len(), eof })
    }
}

/// READ's own attributes will not do: Linux takes them before it sends the file's pages, which a write
/// may change in between.
impl Procedure for ReadAndCheck<'_> {
    fn number(&self) -> u32 {
        self.0.number()
    }

    fn arguments(&self, request: &mut Request) {
        self.0.arguments(request);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Self::Output> {
        Ok((self.0.results(results)?, None))
    }
}

impl Procedure for Write<'_> {
    fn number(&self) -> u32 {
        7
    }

    fn arguments(&self, request: &mut Request) {
        let arguments = request.args().opaque(self.file).u64(self.offset);
        arguments.u32(self.data.len() as u32).u32(self.stable_how()).bulk(self.data.clone());
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Written> {
        skip_change(results)?;
        let count = results.u32()?;
        let stable = results.u32()? != 0;
        Ok(Written { count, stable, verifier: verifier(results)? })
    }
}

impl Procedure for Create<'_> {
    fn number(&self) -> u32 {
        8
    }

    fn arguments(&self, request: &mut Request) {
        put_setting(put_name(request.args(), self.at).u32(GUARDED), Setting::Mode(self.mode));
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Option<Handle>> {
        optional(results, handle)
    }
}

impl Procedure for MakeDirectory<'_> {
    fn number(&self) -> u32 {
        9
    }

    fn arguments(&self, request: &mut Request) {
        put_setting(put_name(request.args(), self.at), Setting::Mode(self.mode));
    }

    fn results(&self, _: &mut Decoder<'_>) -> Result<()> {
        Ok(())
    }
}

/// SYMLINK.
impl Procedure for MakeLink<'_> {
    fn number(&self) -> u32 {
        10
    }

    fn arguments(&self, request: &mut Request) {
        put_setting(put_name(request.args(), self.at), Setting::Mode(0o777)).opaque(self.target);
    }

    fn results(&self, _: &mut Decoder<'_>) -> Result<()> {
        Ok(())
    }
}

impl Procedure for Remove<'_> {
    fn number(&self) -> u32 {
        if self.is_directory { 13 } else { 12 }
    }

    fn arguments(&self, request: &mut Request) {
        put_name(request.args(), self.at);
    }

    fn results(&self, _: &mut Decoder<'_>) -> Result<()> {
        Ok(())
    }
}

impl Procedure for Rename<'_> {
    fn number(&self) -> u32 {
        14
    }

    fn arguments(&self, request: &mut Request) {
        put_name(put_name(request.args(), self.from), self.to);
    }

    fn results(&self, _: &mut Decoder<'_>) -> Result<()> {
        Ok(())
    }
}

/// READDIRPLUS, or READDIR.
impl Procedure for ReadDirectory<'_> {
    fn number(&self) -> u32 {
        if self.detail > Detail::Name { 17 } else { 16 }
    }

    fn arguments(&self, request: &mut Request) {
        let arguments = request.args().opaque(self.directory).u64(self.cookie);
        arguments.fixed(&self.verifier).u32(self.bytes);
        if self.detail > Detail::Name {
            arguments.u32(self.bytes);
        }
        request.expect(MAX_RESULT + self.bytes as usize);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Page> {
        skip_attributes(results)?;
        let verifier = verifier(results)?;
        let mut cookie = self.cookie;
        let mut entries = Vec::new();
        while results.bool()? {
            let _file_id = results.u64()?;
            let name = OsString::from_vec(results.opaque(MAX_NAME)?.to_vec());
            cookie = results.u64()?;
            let mut entry = Entry { name, attributes: None, handle: None };
            if self.detail > Detail::Name {
                entry.attributes = optional(results, attributes)?;
                entry.handle = optional(results, handle)?.filter(|_| self.detail == Detail::Handle);
            }
            entries.push(entry);
        }
        Ok(Page { entries, cookie, verifier, is_last: results.bool()? })
    }
}

/// FSINFO.
impl Procedure for GetLimits<'_> {
    fn number(&self) -> u32 {
        19
    }

    fn arguments(&self, request: &mut Request) {
        request.args().opaque(self.0);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Limits> {
        skip_attributes(results)?;
        let read = results.u32()?;
        let _preferred = results.u32()?;
        let _multiple = results.u32()?;
        Ok(Limits { read: read.into(), write: results.u32()?.into() })
    }
}

impl Procedure for Commit<'_> {
    fn number(&self) -> u32 {
        21
    }

    fn arguments(&self, request: &mut Request) {
        request.args().opaque(self.0).u64(0).u32(0);
    }

    fn results(&self, results: &mut Decoder<'_>) -> Result<Verifier> {
        skip_change(results)?;
        verifier(results)
    }
}
