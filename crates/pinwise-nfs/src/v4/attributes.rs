//! `fattr4`: a bitmap, and the values of its bits in order (RFC 8881, section 5).

use std::time::SystemTime;

use pinwise::Result;
use pinwise_files::Times;
use pinwise_rpc::{Decoder, Encode, Encoder};

use super::MAX_HANDLE;
use crate::{
    Attributes, Kind,
    attributes::time,
    operation::{Handle, Limits, Setting},
    status::{OK, server_sent},
};

const TYPE: u64 = 1 << 1;
const CHANGE: u64 = 1 << 3;
const SIZE: u64 = 1 << 4;
const RDATTR_ERROR: u64 = 1 << 11;
const FILEHANDLE: u64 = 1 << 19;
const FILEID: u64 = 1 << 20;
const MAXREAD: u64 = 1 << 30;
const MAXWRITE: u64 = 1 << 31;
const MODE: u64 = 1 << 33;
const NUMLINKS: u64 = 1 << 35;
const OWNER: u64 = 1 << 36;
const OWNER_GROUP: u64 = 1 << 37;
const SPACE_USED: u64 = 1 << 45;
const TIME_ACCESS: u64 = 1 << 47;
const TIME_ACCESS_SET: u64 = 1 << 48;
const TIME_METADATA: u64 = 1 << 52;
const TIME_MODIFY: u64 = 1 << 53;
const TIME_MODIFY_SET: u64 = 1 << 54;

const TIMES: u64 = TIME_ACCESS | TIME_METADATA | TIME_MODIFY;
pub(super) const OF_FILE: u64 =
    TYPE | CHANGE | SIZE | FILEID | MODE | NUMLINKS | OWNER | OWNER_GROUP | SPACE_USED | TIMES;
pub(super) const OF_ENTRY: u64 = OF_FILE | RDATTR_ERROR;
pub(super) const OF_ENTRY_AND_HANDLE: u64 = OF_ENTRY | FILEHANDLE;
/// Those that show a change. They have a fixed length, so they leave a reply's room to its data.
pub(super) const OF_STAMP: u64 = TYPE | CHANGE | SIZE | TIME_METADATA | TIME_MODIFY;
pub(super) const OF_LIMITS: u64 = MAXREAD | MAXWRITE;

const MAX_OWNER: usize = 1024;
/// The values of [`OF_ENTRY_AND_HANDLE`] at their longest.
pub(super) const MAX_VALUES: usize = 100 + MAX_HANDLE + 2 * MAX_OWNER;
const MAX_BITMAP_WORDS: u32 = 8;

pub(super) fn put_bitmap(arguments: &mut Encoder, bits: u64) -> &mut Encoder {
    arguments.u32(2).u32(bits as u32).u32((bits >> 32) as u32)
}

/// The first 64 bits. The values of later ones come last, so they need not be understood.
pub(super) fn bitmap(results: &mut Decoder<'_>) -> Result<u64> {
    match results.u32()? {
        words @ ..=MAX_BITMAP_WORDS => (0..words).try_fold(0, |bits, word| {
            Ok(bits | u64::from(results.u32()?).checked_shl(32 * word).unwrap_or(0))
        }),
        words => Err(server_sent(format_args!("a bitmap of {words} words"))),
    }
}

pub(super) fn put_setting<'a>(arguments: &'a mut Encoder, setting: Setting<'_>) -> &'a mut Encoder {
    let mut value = Vec::new();
    let (bit, value) = match setting {
        Setting::Mode(mode) => (MODE, value.u32(mode)),
        Setting::Owner(owner) => (OWNER, value.opaque(owner.as_bytes())),
        Setting::Group(group) => (OWNER_GROUP, value.opaque(group.as_bytes())),
        Setting::Times(times) => {
            let both = put_time(put_time(&mut value, times.accessed), times.modified);
            (TIME_ACCESS_SET | TIME_MODIFY_SET, both)
        }
    };
    put_bitmap(arguments, bit).opaque(value)
}

/// `settime4`.
fn put_time(value: &mut Vec<u8>, time: SystemTime) -> &mut Vec<u8> {
    const SET_TO_CLIENT_TIME: u32 = 1;
    let (seconds, nanoseconds) = Times::split(time);
    value.u32(SET_TO_CLIENT_TIME).u64(seconds.cast_unsigned()).u32(nanoseconds)
}

pub(super) fn put_size(arguments: &mut Encoder, size: u64) -> &mut Encoder {
    put_bitmap(arguments, SIZE).opaque(&size.to_be_bytes())
}

struct Values<'a> {
    bits: u64,
    values: Decoder<'a>,
}

impl<'a> Values<'a> {
    fn new(results: &mut Decoder<'a>, asked: u64) -> Result<Self> {
        match bitmap(results)? {
            bits if bits & !asked != 0 => Err(server_sent("attributes that were not asked for")),
            bits => Ok(Self { bits, values: Decoder::new(results.opaque(MAX_VALUES)?) }),
        }
    }

    /// They must be taken in the order of their bits.
    fn take<T>(
        &mut self,
        bit: u64,
        read: impl FnOnce(&mut Decoder<'a>) -> Result<T>,
    ) -> Result<Option<T>> {
        (self.bits & bit != 0).then(|| read(&mut self.values)).transpose()
    }

    fn text(&mut self, bit: u64) -> Result<String> {
        let bytes = self.take(bit, |values| values.opaque(MAX_OWNER))?;
        Ok(String::from_utf8_lossy(bytes.unwrap_or_default()).into_owned())
    }

    fn time(&mut self, bit: u64) -> Result<SystemTime> {
        let time = self.take(bit, |values| time(values.u64()? as i64, values.u32()?))?;
        Ok(time.unwrap_or(SystemTime::UNIX_EPOCH))
    }
}

/// `None` if the server could not get at them.
pub(super) fn of_entry(results: &mut Decoder<'_>) -> Result<Option<(Attributes, Option<Handle>)>> {
    let mut values = Values::new(results, OF_ENTRY_AND_HANDLE)?;
    let kind = values.take(TYPE, Decoder::u32)?;
    let change = values.take(CHANGE, Decoder::u64)?.unwrap_or(0);
    let size = values.take(SIZE, Decoder::u64)?;
    let status = values.take(RDATTR_ERROR, Decoder::u32)?.unwrap_or(OK);
    let (Some(kind), Some(size), OK) = (kind, size, status) else { return Ok(None) };
    let handle = values.take(FILEHANDLE, |values| values.opaque(MAX_HANDLE))?;
    let attributes = Attributes {
        kind: Kind::from_wire(kind),
        size,
        change,
        file_id: values.take(FILEID, Decoder::u64)?.unwrap_or(0),
        mode: values.take(MODE, Decoder::u32)?.unwrap_or(0) & 0o7777,
        links: values.take(NUMLINKS, Decoder::u32)?.unwrap_or(0),
        owner: values.text(OWNER)?,
        group: values.text(OWNER_GROUP)?,
        used: values.take(SPACE_USED, Decoder::u64)?.unwrap_or(0),
        accessed: values.time(TIME_ACCESS)?,
        changed: values.time(TIME_METADATA)?,
        modified: values.time(TIME_MODIFY)?,
    };
    Ok(Some((attributes, handle.map(<[u8]>::to_vec))))
}

pub(super) fn of_file(results: &mut Decoder<'_>) -> Result<Attributes> {
    let found = of_entry(results)?.map(|(attributes, _)| attributes);
    found.ok_or_else(|| server_sent("attributes without a type or a size"))
}

pub(super) fn limits(results: &mut Decoder<'_>) -> Result<Limits> {
    let mut values = Values::new(results, OF_LIMITS)?;
    Ok(Limits {
        read: values.take(MAXREAD, Decoder::u64)?.unwrap_or(u64::MAX),
        write: values.take(MAXWRITE, Decoder::u64)?.unwrap_or(u64::MAX),
    })
}
