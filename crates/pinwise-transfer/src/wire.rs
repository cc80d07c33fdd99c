//! The messages between two engines, and the private data of their connections.
//!
//! Integers are big-endian. Decoding checks every length, and allocates in proportion to its input.
//! `docs/contributing/wire.md` has the layouts.

use pinwise::{Access, Error, ErrorKind, Result};

const MAGIC: [u8; 4] = *b"pwtx";
const VERSION: u8 = 1;

/// Requests that an initiator may have unanswered on a path. Each end posts one receive more, for a
/// recall or its release.
pub(crate) const WINDOW: usize = 4;

/// The size of a target's receives.
pub(crate) const REQUEST_BYTES: usize = 256;

/// The size of an initiator's receives.
pub(crate) const REPLY_BYTES: usize = 4096;

/// The longest message of a notice.
pub(crate) const MAX_NOTICE: usize = 128;

/// The most leases in one recall.
pub(crate) const MAX_RECALL: usize = (REPLY_BYTES - 16) / 16;

/// The room for a table's words in one reply.
pub(crate) const WORDS_BYTES: usize = REPLY_BYTES - 64;

/// Names a lease. That of a ticket is random, has its top bit set, and is the ticket's secret. A region
/// that is served without tickets has a small number.
pub(crate) type LeaseId = u128;

/// Names one connection at both of its ends. The initiator draws it at random.
pub(crate) type PathId = u64;

/// A lease of one run of one engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, PartialOrd, Ord)]
pub(crate) struct Claim {
    pub(crate) engine: u64,
    pub(crate) lease: LeaseId,
}

impl Claim {
    /// Asks whichever engine listens for its table of regions.
    pub(crate) const DIRECTORY: Self = Self { engine: 0, lease: 0 };

    /// Whether it rests on a ticket.
    pub(crate) fn is_secret(self) -> bool {
        self.lease >> 127 == 1
    }
}

/// Bit 0 is for reading, and bit 1 for writing.
pub(crate) fn access_to_bits(access: Access) -> u8 {
    u8::from(access.contains(Access::READ)) | u8::from(access.contains(Access::WRITE)) << 1
}

pub(crate) fn access_from_bits(bits: u8) -> Access {
    let mut access = Access::empty();
    access.set(Access::READ, bits & 1 != 0);
    access.set(Access::WRITE, bits & 2 != 0);
    access
}

/// A region in a ticketless engine's directory, whose table has four words for each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Listing {
    pub(crate) address: u64,
    pub(crate) len: u64,
    pub(crate) lease: u64,
    pub(crate) access: Access,
}

impl Listing {
    pub(crate) fn to_words(self) -> [u64; 4] {
        [self.address, self.len, self.lease, access_to_bits(self.access).into()]
    }

    pub(crate) fn from_words([address, len, lease, access]: [u64; 4]) -> Self {
        Self { address, len, lease, access: access_from_bits(access as u8) }
    }
}

/// What opens a lease on one path.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct Key {
    /// The remote address of the region's first byte, which may lie before what the rkey covers.
    pub(crate) address: u64,
    pub(crate) rkey: u32,
    /// Only a read of the memory itself shows that earlier writes have reached it.
    pub(crate) needs_flush: bool,
    /// How far the target's card is from the memory.
    pub(crate) distance: u8,
}

/// Tells a notice from its own repetition.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(crate) struct NoticeId {
    pub(crate) sender: u64,
    pub(crate) sequence: u64,
}

/// Why a target turns a connection or a request down.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Refusal {
    /// It has no such lease, or no longer.
    Gone = 1,
    /// It is another engine than the claim names.
    Restarted = 2,
    /// It has no room at present.
    Busy = 3,
    /// It serves only tickets.
    NeedsTicket = 4,
    /// It speaks another version.
    Version = 5,
    /// Its device failed to make a key.
    Failed = 6,
    /// The lease's owner has yet to take earlier notices.
    Unread = 7,
    /// Its budget cannot hold even one connection.
    TooSmall = 8,
}

impl Refusal {
    const ALL: [Self; 8] = [
        Self::Gone,
        Self::Restarted,
        Self::Busy,
        Self::NeedsTicket,
        Self::Version,
        Self::Failed,
        Self::Unread,
        Self::TooSmall,
    ];

    fn from_code(code: u8) -> Option<Self> {
        Self::ALL.into_iter().find(|&refusal| refusal as u8 == code)
    }

    /// The private data of a rejection.
    pub(crate) fn to_rejection(self) -> [u8; 5] {
        let [a, b, c, d] = MAGIC;
        [a, b, c, d, self as u8]
    }

    pub(crate) fn from_rejection(data: &[u8]) -> Option<Self> {
        Self::from_code(*data.strip_prefix(&MAGIC)?.first()?)
    }

    /// Whether the same request may succeed later.
    pub(crate) fn is_passing(self) -> bool {
        matches!(self, Self::Busy | Self::Unread)
    }

    /// What it means to the initiator.
    pub(crate) fn error(self) -> Error {
        let (kind, message, help) = match self {
            Self::Gone => (
                ErrorKind::Stale,
                "the lease was revoked or has expired",
                "ask its owner for a new ticket",
            ),
            Self::Restarted => (
                ErrorKind::Stale,
                "the peer has restarted, and its earlier leases are gone",
                "ask it for a new ticket",
            ),
            Self::Busy => (
                ErrorKind::OverBudget,
                "the peer has no room at present",
                "see its log, and raise its memory budget",
            ),
            Self::TooSmall => (
                ErrorKind::SystemLimit,
                "the peer's memory budget is too small for one connection",
                "raise it there: the peer's log says what a connection needs",
            ),
            Self::NeedsTicket => (
                ErrorKind::Rejected,
                "the peer serves only tickets",
                "use a ticket, or start the peer's engine as `ticketless`",
            ),
            Self::Version => (
                ErrorKind::Unsupported,
                "the peer speaks another version of the transfer protocol",
                "run one release of pinwise at both ends",
            ),
            Self::Failed => (ErrorKind::Rejected, "the peer cannot open the lease", "see its log"),
            Self::Unread => (
                ErrorKind::QueueFull,
                "the lease's owner has yet to take earlier notices",
                "call `completed` there, or send no message with the notice",
            ),
        };
        Error::new(kind, message).with_help(help)
    }
}

/// The private data of a request to connect.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Hello {
    pub(crate) path: PathId,
    pub(crate) claim: Claim,
}

impl Hello {
    pub(crate) fn encode(&self) -> Vec<u8> {
        let mut out = MAGIC.to_vec();
        out.push(VERSION);
        out.extend(self.path.to_be_bytes());
        put_claim(&mut out, self.claim);
        out
    }

    /// Bytes may follow, as InfiniBand and RoCE pad private data.
    pub(crate) fn decode(data: &[u8]) -> Result<Self> {
        let mut reader = Reader(data);
        if reader.array().ok() != Some(MAGIC) {
            return Err(Error::protocol("the peer is not a transfer engine"));
        }
        if reader.u8()? != VERSION {
            return Err(Refusal::Version.error());
        }
        Ok(Self { path: reader.u64()?, claim: reader.claim()? })
    }
}

/// From an initiator to a target. `tag` comes back in the reply.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Request {
    /// Asks for a lease's key on this path, and for its table from the word `from`.
    Open { tag: u8, claim: Claim, from: u32 },
    /// Every byte of a transfer has moved. No notice below `floor` will be sent or queried again.
    Notice { tag: u8, claim: Claim, id: NoticeId, floor: u64, message: Vec<u8> },
    /// Asks whether a notice on a path that was lost has arrived.
    Query { tag: u8, claim: Claim, id: NoticeId },
    /// Asks the target to destroy its end of a lost path.
    Fence { tag: u8, path: PathId },
    /// Answers a recall: nothing of those leases is under way on this path, or ever will be.
    Released,
}

/// A lease's key, with a part of its table.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Opened {
    /// What was asked for, or what [`Claim::DIRECTORY`] stands for.
    pub(crate) claim: Claim,
    pub(crate) key: Key,
    /// The size of a page whose index is a word, or 0 if words are offsets and lengths in turn.
    pub(crate) page_bytes: u64,
    /// The words of the whole table.
    pub(crate) count: u32,
    pub(crate) words: Vec<u64>,
}

/// From a target to an initiator.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Reply {
    Opened {
        tag: u8,
        opened: Opened,
    },
    /// The notice has been delivered, or the path is fenced.
    Done {
        tag: u8,
    },
    /// The notice of a query has not arrived.
    Unseen {
        tag: u8,
    },
    Refused {
        tag: u8,
        refusal: Refusal,
    },
    /// Asks for the keys of these leases back. Only one is unanswered at a time.
    Recall {
        engine: u64,
        leases: Vec<LeaseId>,
    },
}

impl Request {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Open { tag, claim, from } => {
                out.extend([1, *tag]);
                put_claim(out, *claim);
                out.extend(from.to_be_bytes());
            }
            Self::Notice { tag, claim, id, floor, message } => {
                out.extend([2, *tag]);
                put_claim(out, *claim);
                put_notice_id(out, *id);
                out.extend(floor.to_be_bytes());
                out.extend(message);
            }
            Self::Query { tag, claim, id } => {
                out.extend([3, *tag]);
                put_claim(out, *claim);
                put_notice_id(out, *id);
            }
            Self::Fence { tag, path } => {
                out.extend([4, *tag]);
                out.extend(path.to_be_bytes());
            }
            Self::Released => out.extend([5, 0]),
        }
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader(bytes);
        let [kind, tag] = reader.array()?;
        let request = match kind {
            1 => Self::Open { tag, claim: reader.claim()?, from: reader.u32()? },
            2 => Self::Notice {
                tag,
                claim: reader.claim()?,
                id: reader.notice_id()?,
                floor: reader.u64()?,
                message: reader.bytes(reader.0.len().min(MAX_NOTICE))?.to_vec(),
            },
            3 => Self::Query { tag, claim: reader.claim()?, id: reader.notice_id()? },
            4 => Self::Fence { tag, path: reader.u64()? },
            5 => Self::Released,
            _ => return Err(Error::protocol(format!("the peer sent a request of kind {kind}"))),
        };
        reader.end(request)
    }
}

impl Reply {
    pub(crate) fn encode(&self, out: &mut Vec<u8>) {
        match self {
            Self::Opened { tag, opened } => {
                out.extend([129, *tag]);
                put_claim(out, opened.claim);
                out.extend(opened.key.address.to_be_bytes());
                out.extend(opened.key.rkey.to_be_bytes());
                out.extend([opened.key.needs_flush.into(), opened.key.distance]);
                out.extend(opened.page_bytes.to_be_bytes());
                out.extend(opened.count.to_be_bytes());
                for &word in &opened.words {
                    put_word(out, word);
                }
            }
            Self::Done { tag } => out.extend([130, *tag]),
            Self::Unseen { tag } => out.extend([131, *tag]),
            Self::Refused { tag, refusal } => out.extend([132, *tag, *refusal as u8]),
            Self::Recall { engine, leases } => {
                out.extend([133, 0]);
                out.extend(engine.to_be_bytes());
                out.extend(leases.iter().flat_map(|lease| lease.to_be_bytes()));
            }
        }
    }

    pub(crate) fn decode(bytes: &[u8]) -> Result<Self> {
        let mut reader = Reader(bytes);
        let [kind, tag] = reader.array()?;
        let reply = match kind {
            129 => {
                let claim = reader.claim()?;
                let key = Key {
                    address: reader.u64()?,
                    rkey: reader.u32()?,
                    needs_flush: reader.u8()? != 0,
                    distance: reader.u8()?,
                };
                let page_bytes = reader.u64()?;
                let count = reader.u32()?;
                let words = reader.rest(Reader::word)?;
                Self::Opened { tag, opened: Opened { claim, key, page_bytes, count, words } }
            }
            130 => Self::Done { tag },
            131 => Self::Unseen { tag },
            132 => {
                let unknown = || Error::protocol("the peer refused for an unknown reason");
                Self::Refused {
                    tag,
                    refusal: Refusal::from_code(reader.u8()?).ok_or_else(unknown)?,
                }
            }
            133 => Self::Recall { engine: reader.u64()?, leases: reader.rest(Reader::u128)? },
            _ => return Err(Error::protocol(format!("the peer sent a reply of kind {kind}"))),
        };
        reader.end(reply)
    }
}

pub(crate) fn put_claim(out: &mut Vec<u8>, claim: Claim) {
    out.extend(claim.engine.to_be_bytes());
    out.extend(claim.lease.to_be_bytes());
}

fn put_notice_id(out: &mut Vec<u8>, id: NoticeId) {
    out.extend(id.sender.to_be_bytes());
    out.extend(id.sequence.to_be_bytes());
}

/// The bytes that a word takes.
pub(crate) fn word_bytes(word: u64) -> usize {
    (word | 1).ilog2() as usize / 7 + 1
}

/// As unsigned LEB128: 7 bits a byte, the lowest first.
fn put_word(out: &mut Vec<u8>, mut word: u64) {
    while word >= 0x80 {
        out.push(word as u8 | 0x80);
        word >>= 7;
    }
    out.push(word as u8);
}

/// The bytes that are still to be decoded.
pub(crate) struct Reader<'a>(pub(crate) &'a [u8]);

impl<'a> Reader<'a> {
    fn bytes(&mut self, len: usize) -> Result<&'a [u8]> {
        self.0.split_off(..len).ok_or_else(|| Error::protocol("the message is cut short"))
    }

    pub(crate) fn array<const N: usize>(&mut self) -> Result<[u8; N]> {
        Ok(self.bytes(N)?.try_into().expect("it has N bytes"))
    }

    pub(crate) fn u8(&mut self) -> Result<u8> {
        self.array().map(u8::from_be_bytes)
    }

    fn u32(&mut self) -> Result<u32> {
        self.array().map(u32::from_be_bytes)
    }

    pub(crate) fn u64(&mut self) -> Result<u64> {
        self.array().map(u64::from_be_bytes)
    }

    fn u128(&mut self) -> Result<u128> {
        self.array().map(u128::from_be_bytes)
    }

    pub(crate) fn claim(&mut self) -> Result<Claim> {
        Ok(Claim { engine: self.u64()?, lease: self.u128()? })
    }

    fn notice_id(&mut self) -> Result<NoticeId> {
        Ok(NoticeId { sender: self.u64()?, sequence: self.u64()? })
    }

    fn word(&mut self) -> Result<u64> {
        let mut word = 0;
        for shift in (0..64).step_by(7) {
            let byte = self.u8()?;
            if shift == 63 && byte > 1 {
                break;
            }
            word |= u64::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(word);
            }
        }
        Err(Error::protocol("the peer sent a number of more than 64 bits"))
    }

    /// Items up to the end.
    pub(crate) fn rest<T>(&mut self, item: impl Fn(&mut Self) -> Result<T>) -> Result<Vec<T>> {
        let mut items = Vec::new();
        while !self.0.is_empty() {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn end<T>(self, value: T) -> Result<T> {
        match self.0.len() {
            0 => Ok(value),
            extra => Err(Error::protocol(format!("the message has {extra} bytes too many"))),
        }
    }
}
