//! RTRS 2.0 on the wire: bytes to checked values, and back. Everything is little-endian. It keeps no
//! state and does no I/O.

use pinwise::{Error, Remote, Result};
use pinwise_base::text::printable;
use zerocopy::{
    FromBytes, FromZeros, Immutable, IntoBytes,
    little_endian::{I16, U16, U32, U64},
};

const MAGIC: u16 = 0x1bbd;
const VERSION: u16 = 0x0200;
/// The flag by which a server says that every response brings a new rkey.
const NEW_KEYS: u32 = 2;
/// Immediate data is a type in the top 4 bits, and a payload.
const PAYLOAD_BITS: u32 = 28;
/// A response's payload is an errno, and below it the chunk.
const RESPONSE_CHUNK_BITS: u32 = 19;
/// Stands before a label, in bytes that Linux reserves.
const MARK: [u8; 4] = *b"pinw";
/// What a rejection can carry on InfiniBand.
const LONGEST_REJECTION: usize = 148;
/// Ends a reason that was longer.
const CUT: &str = "...";

// The types of messages.
const INFO_REQUEST: u16 = 0;
const INFO_RESPONSE: u16 = 1;
const WRITE: u16 = 2;
const READ: u16 = 3;
const NEW_KEY: u16 = 4;

pub(crate) const INFO_REQUEST_BYTES: usize = 272;
pub(crate) const LONGEST_NAME: usize = 254;
pub(crate) const NEW_KEY_BYTES: usize = size_of::<RawNewKey>();
/// A read's, with its one descriptor.
pub(crate) const LONGEST_HEADER: usize = size_of::<RawHeader>();

pub(crate) type Uuid = [u8; 16];

fn prefix<T: FromBytes>(bytes: &[u8], what: &str) -> Result<T> {
    T::read_from_prefix(bytes).map(|(value, _)| value).map_err(|_| {
        Error::protocol(format!(
            "the {what} has {} bytes, and needs {}",
            bytes.len(),
            size_of::<T>()
        ))
    })
}

fn check_version(magic: U16, version: U16) -> Result<()> {
    match (magic.get(), version.get() >> 8) {
        (MAGIC, 2) => Ok(()),
        (MAGIC, major) => {
            Err(Error::protocol(format!("the peer speaks RTRS version {major}, and not 2")))
        }
        _ => Err(Error::protocol("the peer does not speak RTRS")),
    }
}

/// pinwise's name for one attempt to connect one path, by which a [fence](Immediate::Fence) refers to it.
#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawLabel {
    mark: [u8; 4],
    label: U32,
}

impl RawLabel {
    fn new(label: Option<u32>) -> Self {
        label.map_or(Self::new_zeroed(), |label| Self { mark: MARK, label: label.into() })
    }

    fn get(self) -> Option<u32> {
        (self.mark == MARK).then_some(self.label.get())
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawConnectRequest {
    zero: U16,
    magic: U16,
    version: U16,
    connection: U16,
    connections: U16,
    dials: U16,
    path: Uuid,
    session: Uuid,
    first: u8,
    reserved: [u8; 3],
    label: RawLabel,
}

/// A request to connect: one connection of one path of one session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConnectRequest {
    pub(crate) session: Uuid,
    pub(crate) path: Uuid,
    /// How often the path has been dialled, this time included. It wraps.
    pub(crate) dials: u16,
    pub(crate) connection: u16,
    pub(crate) connections: u16,
    /// Whether the server may start a session for it.
    pub(crate) may_start: bool,
    pub(crate) label: Option<u32>,
}

impl ConnectRequest {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let raw: RawConnectRequest = prefix(bytes, "request to connect")?;
        check_version(raw.magic, raw.version)?;
        let connection = raw.connection.get();
        let connections = raw.connections.get();
        if connection >= connections {
            return Err(Error::protocol(format!(
                "a path of {connections} has no connection {connection}"
            )));
        }
        Ok(Self {
            session: raw.session,
            path: raw.path,
            dials: raw.dials.get(),
            connection,
            connections,
            may_start: raw.first & 1 != 0,
            label: raw.label.get(),
        })
    }

    pub(crate) fn emit(&self) -> Vec<u8> {
        let raw = RawConnectRequest {
            magic: MAGIC.into(),
            version: VERSION.into(),
            connection: self.connection.into(),
            connections: self.connections.into(),
            dials: self.dials.into(),
            path: self.path,
            session: self.session,
            first: self.may_start.into(),
            label: RawLabel::new(self.label),
            ..RawConnectRequest::new_zeroed()
        };
        raw.as_bytes().to_vec()
    }
}

/// The chunks of a session.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Geometry {
    pub(crate) depth: u16,
    pub(crate) max_io: u32,
    pub(crate) max_header: u32,
}

impl Geometry {
    pub(crate) fn chunk(self) -> usize {
        (self.max_io as usize).saturating_add(self.max_header as usize)
    }

    /// A request's payload is its chunk, in as few bits as the depth needs, and below it an offset.
    fn offset_bits(self) -> u32 {
        PAYLOAD_BITS - u32::from(self.depth).next_power_of_two().ilog2()
    }

    /// Whether a request's immediate data can name every byte of every chunk.
    pub(crate) fn is_addressable(self) -> bool {
        self.depth > 0 && self.chunk() <= 1 << self.offset_bits()
    }

    pub(crate) fn pack(self, chunk: u16, offset: usize) -> Immediate {
        Immediate::Request(u32::from(chunk) << self.offset_bits() | offset as u32)
    }

    /// The chunk that a request is in, and where its header starts.
    pub(crate) fn unpack(self, payload: u32) -> Result<(u16, usize)> {
        let bits = self.offset_bits();
        let chunk = payload >> bits;
        let offset = (payload & ((1 << bits) - 1)) as usize;
        if chunk >= self.depth.into() || offset >= self.chunk() {
            let depth = self.depth;
            let size = self.chunk();
            return Err(Error::protocol(format!(
                "a request names offset {offset} of chunk {chunk}, and there are {depth} of {size} bytes"
            )));
        }
        Ok((chunk as u16, offset))
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawConnectResponse {
    magic: U16,
    version: U16,
    errno: I16,
    depth: U16,
    max_io: U32,
    max_header: U32,
    flags: U32,
    label: RawLabel,
    reserved: [u8; 28],
}

impl RawConnectResponse {
    fn new() -> Self {
        Self { magic: MAGIC.into(), version: VERSION.into(), ..Self::new_zeroed() }
    }
}

/// The server's acceptance of a connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct ConnectResponse {
    pub(crate) geometry: Geometry,
    /// Every response brings its chunk's next key.
    pub(crate) new_keys: bool,
    /// The request's label, if the server knows fences.
    pub(crate) label: Option<u32>,
}

impl ConnectResponse {
    pub(crate) fn parse(bytes: &[u8]) -> Result<Self> {
        let raw: RawConnectResponse = prefix(bytes, "acceptance")?;
        check_version(raw.magic, raw.version)?;
        let depth = raw.depth.get();
        let max_io = raw.max_io.get();
        let max_header = raw.max_header.get();
        let geometry = Geometry { depth, max_io, max_header };
        if raw.errno != 0 {
            return Err(Error::protocol(format!(
                "the server accepts, with the error {}",
                raw.errno
            )));
        } else if !geometry.is_addressable()
            || max_io == 0
            || (max_header as usize) < LONGEST_HEADER
        {
            let message =
                format!("no request fits {depth} chunks of {max_io} + {max_header} bytes");
            return Err(Error::protocol(message));
        }
        Ok(Self { geometry, new_keys: raw.flags.get() & NEW_KEYS != 0, label: raw.label.get() })
    }

    pub(crate) fn emit(&self) -> Vec<u8> {
        let raw = RawConnectResponse {
            depth: self.geometry.depth.into(),
            max_io: self.geometry.max_io.into(),
            max_header: self.geometry.max_header.into(),
            flags: if self.new_keys { NEW_KEYS.into() } else { U32::ZERO },
            label: RawLabel::new(self.label),
            ..RawConnectResponse::new()
        };
        raw.as_bytes().to_vec()
    }
}

/// The server's rejection of a connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Rejection {
    pub(crate) errno: i32,
    /// pinwise puts this behind Linux's message, as far as it fits.
    pub(crate) reason: String,
}

impl Rejection {
    pub(crate) fn new(errno: i32, reason: impl ToString) -> Self {
        Self { errno, reason: reason.to_string() }
    }

    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let (raw, text) = RawConnectResponse::read_from_prefix(bytes).ok()?;
        (raw.magic == MAGIC && raw.errno != 0)
            .then(|| Self::new(i32::from(raw.errno.get()).abs(), text_before_nul(text)))
    }

    pub(crate) fn emit(&self) -> Vec<u8> {
        let raw =
            RawConnectResponse { errno: (-self.errno as i16).into(), ..RawConnectResponse::new() };
        let room = LONGEST_REJECTION - size_of::<RawConnectResponse>();
        if self.reason.len() <= room {
            return [raw.as_bytes(), self.reason.as_bytes()].concat();
        }
        // The cut falls between words, so that no number is shown in part.
        let fits = &self.reason[..self.reason.floor_char_boundary(room - CUT.len())];
        let words = fits.rsplit_once(' ').map_or(fits, |(words, _)| words);
        [raw.as_bytes(), words.as_bytes(), CUT.as_bytes()].concat()
    }
}

/// A peer's text, made safe for a terminal.
fn text_before_nul(bytes: &[u8]) -> String {
    printable(&String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next().unwrap_or_default()))
}

/// Asks for a path's keys. The name is at most [`LONGEST_NAME`] bytes.
pub(crate) fn emit_info_request(name: &str) -> Vec<u8> {
    let mut bytes = [&INFO_REQUEST.to_le_bytes(), name.as_bytes()].concat();
    bytes.resize(INFO_REQUEST_BYTES, 0);
    bytes
}

/// The session's name.
pub(crate) fn parse_info_request(bytes: &[u8]) -> Result<String> {
    let raw: [u8; INFO_REQUEST_BYTES] = prefix(bytes, "request for keys")?;
    match u16::from_le_bytes([raw[0], raw[1]]) {
        INFO_REQUEST => Ok(text_before_nul(&raw[2..2 + LONGEST_NAME])),
        kind => Err(Error::protocol(format!("a path's first message is of type {kind}"))),
    }
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawDescriptor {
    address: U64,
    key: U32,
    len: U32,
}

impl RawDescriptor {
    fn new(remote: Remote) -> Self {
        let len = (remote.len() as u32).into();
        Self { address: remote.address().into(), key: remote.key().into(), len }
    }

    fn get(self) -> Remote {
        Remote::new(self.address.get(), self.key.get(), self.len.get() as usize)
    }
}

pub(crate) fn info_response_bytes(descriptors: u16) -> usize {
    8 + usize::from(descriptors) * size_of::<RawDescriptor>()
}

/// Gives a path its keys: ranges that are whole chunks, in the order of their numbers.
pub(crate) fn emit_info_response(ranges: &[Remote]) -> Vec<u8> {
    let mut bytes = [INFO_RESPONSE, ranges.len() as u16, 0, 0].map(U16::new).as_bytes().to_vec();
    for &range in ranges {
        bytes.extend(RawDescriptor::new(range).as_bytes());
    }
    bytes
}

/// Every chunk's address and key.
pub(crate) fn parse_info_response(bytes: &[u8], geometry: Geometry) -> Result<Vec<Remote>> {
    let [kind, count, ..]: [U16; 4] = prefix(bytes, "list of keys")?;
    let list = bytes.get(8..info_response_bytes(count.get())).filter(|_| kind == INFO_RESPONSE);
    let list =
        list.ok_or_else(|| Error::protocol("the list of keys is cut short, or is something else"))?;
    let depth = usize::from(geometry.depth);
    let size = geometry.chunk();
    let mut chunks = Vec::new();
    let misfit = || {
        Error::protocol(format!("the server's keys do not cover {depth} chunks of {size} bytes"))
    };
    for raw in list.chunks_exact(size_of::<RawDescriptor>()) {
        // One descriptor may cover several chunks.
        let range = prefix::<RawDescriptor>(raw, "descriptor")?.get();
        if !range.len().is_multiple_of(size) || range.len() / size > depth - chunks.len() {
            return Err(misfit());
        }
        for start in (0..range.len()).step_by(size) {
            chunks.push(range.slice(start..start + size)?);
        }
    }
    if chunks.len() == depth { Ok(chunks) } else { Err(misfit()) }
}

/// A write's header is its first two fields.
#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawHeader {
    kind: U16,
    message: U16,
    flags: U16,
    descriptors: U16,
    target: RawDescriptor,
}

/// What follows the data and the user's message in a chunk.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Header {
    pub(crate) is_write: bool,
    pub(crate) message: u16,
    /// Where a read's data goes, if it has any.
    pub(crate) target: Option<Remote>,
}

impl Header {
    /// `bytes` are those at `offset` in the chunk.
    pub(crate) fn parse(bytes: &[u8], offset: usize) -> Result<Self> {
        let [kind, message] = prefix::<[U16; 2]>(bytes, "request's header")?.map(U16::get);
        let Some(data) = offset.checked_sub(message.into()) else {
            return Err(Error::protocol(format!(
                "a message of {message} bytes ends at offset {offset}"
            )));
        };
        let target = match kind {
            WRITE => None,
            READ => match prefix::<[U16; 4]>(bytes, "read's header")?[3].get() {
                0 => None,
                1 => Some(prefix::<RawHeader>(bytes, "read's header")?.target.get()),
                count => return Err(Error::protocol(format!("a read has {count} descriptors"))),
            },
            _ => return Err(Error::protocol(format!("a request is of the unknown type {kind}"))),
        };
        match target.map(|target| target.len()) {
            Some(len) if len != data => Err(Error::protocol(format!(
                "a read of {len} bytes leaves room for {data} in its chunk"
            ))),
            _ => Ok(Self { is_write: kind == WRITE, message, target }),
        }
    }

    /// A read does not ask the server to invalidate its key: the client sees to that.
    pub(crate) fn emit<'a>(&self, out: &'a mut [u8; LONGEST_HEADER]) -> &'a [u8] {
        let raw = RawHeader {
            kind: if self.is_write { WRITE } else { READ }.into(),
            message: self.message.into(),
            flags: U16::ZERO,
            descriptors: u16::from(self.target.is_some()).into(),
            target: RawDescriptor::new(self.target.unwrap_or_default()),
        };
        out.copy_from_slice(raw.as_bytes());
        match (self.is_write, self.target) {
            (true, _) => &out[..4],
            (false, None) => &out[..8],
            (false, Some(_)) => out,
        }
    }
}

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawNewKey {
    kind: U16,
    chunk: U16,
    key: U32,
}

pub(crate) fn emit_new_key(chunk: u16, key: u32) -> [u8; NEW_KEY_BYTES] {
    zerocopy::transmute!(RawNewKey { kind: NEW_KEY.into(), chunk: chunk.into(), key: key.into() })
}

/// The next key, from the response for `chunk`.
pub(crate) fn parse_new_key(bytes: &[u8], chunk: u32) -> Result<u32> {
    let raw: RawNewKey = prefix(bytes, "response with a new key")?;
    if raw.kind == NEW_KEY && u32::from(raw.chunk.get()) == chunk {
        Ok(raw.key.get())
    } else {
        Err(Error::protocol(format!("the response for chunk {chunk} does not bring its next key")))
    }
}

/// What immediate data says.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Immediate {
    /// See [`Geometry::unpack`].
    Request(u32),
    /// `errno` is 0, or from 1 to 511.
    Response {
        chunk: u32,
        errno: u16,
    },
    Heartbeat,
    HeartbeatAck,
    /// pinwise's own: close the path of this label, and say when nothing is left of its requests.
    Fence(u32),
    FenceAck(u32),
}

impl Immediate {
    pub(crate) const MOST_ERRNO: i32 = (1 << (PAYLOAD_BITS - RESPONSE_CHUNK_BITS)) - 1;
    pub(crate) const LABELS: u32 = 1 << PAYLOAD_BITS;

    pub(crate) fn parse(immediate: Option<u32>) -> Result<Self> {
        let value = immediate.ok_or_else(|| Error::protocol("a message has no immediate data"))?;
        let payload = value & ((1 << PAYLOAD_BITS) - 1);
        match value >> PAYLOAD_BITS {
            0 => Ok(Self::Request(payload)),
            // Type 2 is a response that also invalidates the client's rkey.
            1 | 2 => Ok(Self::Response {
                chunk: payload & ((1 << RESPONSE_CHUNK_BITS) - 1),
                errno: (payload >> RESPONSE_CHUNK_BITS) as u16,
            }),
            8 => Ok(Self::Heartbeat),
            9 => Ok(Self::HeartbeatAck),
            14 => Ok(Self::Fence(payload)),
            15 => Ok(Self::FenceAck(payload)),
            kind => Err(Error::protocol(format!("immediate data is of the unknown type {kind}"))),
        }
    }

    pub(crate) fn emit(self) -> u32 {
        let (kind, payload) = match self {
            Self::Request(payload) => (0, payload),
            Self::Response { chunk, errno } => (1, u32::from(errno) << RESPONSE_CHUNK_BITS | chunk),
            Self::Heartbeat => (8, 0),
            Self::HeartbeatAck => (9, 0),
            Self::Fence(label) => (14, label),
            Self::FenceAck(label) => (15, label),
        };
        kind << PAYLOAD_BITS | payload
    }
}

#[cfg(test)]
mod tests;
