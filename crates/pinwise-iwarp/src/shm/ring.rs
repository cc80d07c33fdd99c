//! A pair of rings, each with one writer and one reader. `docs/contributing/wire.md` has the layout.
//!
//! The peer can change its file at any moment. So each word of it is loaded once and then checked,
//! and a payload is only ever the source of a copy. No position in either file comes from the peer.
//! The module makes no system call, except to free pages.

use std::sync::atomic::{AtomicU32, Ordering, fence};

use pinwise_base::racy;
use pinwise_verbs::{Error, Result};
use zerocopy::IntoBytes;

use super::{file::Mapping, sweep::Sweep};
use crate::{
    placement::Arrived,
    wire::{
        frame::{Header, MAX_HEADER},
        terminate::Fault,
    },
};

/// The most bytes of records that wait in a ring.
pub(crate) const RING_BYTES: u32 = 256 << 10;
/// The most payload in a record. The reader copies one while the writer fills the next.
pub(crate) const MAX_PAYLOAD: u32 = 32 << 10;
/// Records start at cache lines.
const LINE: u32 = 64;
const MAX_RECORD: u32 = 2 * LINE + MAX_PAYLOAD;
/// Room that only a Terminate may use, and the line of the mark behind it.
const RESERVE: u32 = 4 * LINE;
/// A payload of up to this many bytes follows its header at once. A larger one starts in the next
/// line, as far in as its source does, since that copy is a tenth faster.
const MAX_PACKED: u32 = 1024;
/// The other end is told of progress after this many bytes, without waiting for the turn's end.
const STRIDE: u32 = 8 << 10;
/// What the writer's stride grows to in a long run of large records.
const LONGEST_STRIDE: u32 = MAX_PAYLOAD;

/// Where the words of a file are. Each group has a pair of cache lines to itself, as processors
/// fetch lines in pairs.
const VERSION_AT: usize = 0;
const WANTS_RECORD_AT: usize = 4;
const WANTS_ROOM_AT: usize = 8;
const CONSUMED_AT: usize = 128;
const RING_AT: usize = 256;
/// A record that starts near the ring's end runs on past it, so none is ever in two pieces.
pub(crate) const FILE_BYTES: usize =
    (RING_AT + (RING_BYTES + MAX_RECORD) as usize).next_multiple_of(4096);

/// It changes with the layout of a file or a record, so that ends which differ refuse each other.
const VERSION: u32 = u32::from_le_bytes(*b"pws\x02");
/// A record's first word, once the rest of it is there.
const MARK: u32 = 1;
const HEADER_AT: usize = 4;
/// A packed payload, or else the word that says how far into the next line the payload starts.
const BODY_AT: usize = HEADER_AT + MAX_HEADER;

/// Where the record at a position is in its file. The longest record fits behind that.
#[inline(always)]
fn offset(position: u32) -> usize {
    RING_AT + (position % RING_BYTES) as usize
}

#[inline(always)]
fn record_bytes(len: u32) -> u32 {
    let overhead = if len <= MAX_PACKED { BODY_AT as u32 } else { 2 * LINE };
    (overhead + len + LINE - 1) & !(LINE - 1)
}

impl Mapping {
    #[inline(always)]
    fn load(&self, offset: usize) -> u32 {
        // SAFETY: every offset in this module is of an aligned word of the file. A relaxed load of
        // one is allowed in memory that is mapped only for reading.
        unsafe { AtomicU32::from_ptr(self.at(offset).cast()) }.load(Ordering::Relaxed)
    }

    /// For our own file only.
    #[inline(always)]
    fn store(&self, offset: usize, word: u32, order: Ordering) {
        // SAFETY: as in `load`, and our file is mapped for writing.
        unsafe { AtomicU32::from_ptr(self.at(offset).cast()) }.store(word, order);
    }

    /// Marks a new file as one of this layout.
    pub(super) fn set_version(&self) {
        self.store(VERSION_AT, VERSION, Ordering::Release);
    }

    pub(super) fn check_version(&self) -> Result<()> {
        if self.load(VERSION_AT) == VERSION {
            return Ok(());
        }
        Err(Error::protocol("the peer's ring has an unknown layout")
            .with_help("run one release of pinwise at both ends"))
    }
}

/// What a sleeping end is to be woken for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Wants {
    pub(crate) record: bool,
    pub(crate) room: bool,
}

/// One end's view of a connection's two rings. Positions count bytes, and wrap.
#[derive(Debug)]
pub(crate) struct Rings {
    own: Mapping,
    peer: Mapping,
    /// Where our next record goes.
    written: u32,
    /// The peer sees the records before this. The one here lacks its mark, which hides all behind it.
    published: u32,
    /// The peer has been woken, if it slept, for the records before this.
    announced: u32,
    /// How far the peer had read our ring when we last looked.
    freed: u32,
    /// Where the peer's next record is.
    consumed: u32,
    /// What our file says of that.
    reported: u32,
    /// Counts our sleeps. A wish to be woken is this number, so that each is answered only once.
    sleeps: u32,
    /// The peer's latest wish that we have answered.
    answered: u32,
    /// `written` at the last call of `trim`, and whether pages have been used since they were freed.
    trimmed_at: u32,
    has_pages: bool,
    pub(crate) sweep: Sweep,
}

impl Rings {
    pub(super) fn new(own: Mapping, peer: Mapping) -> Self {
        Self {
            own,
            peer,
            written: 0,
            published: 0,
            announced: 0,
            freed: 0,
            consumed: 0,
            reported: 0,
            sleeps: 0,
            answered: 0,
            trimmed_at: 0,
            has_pages: false,
            sweep: Sweep::default(),
        }
    }

    /// Whether a record of any size fits. It looks at the peer's word only if it has to.
    #[inline(always)]
    pub(crate) fn has_room(&mut self) -> bool {
        const MOST_USED: u32 = RING_BYTES - MAX_RECORD - RESERVE;
        if self.written.wrapping_sub(self.freed) <= MOST_USED {
            return true;
        }
        // A peer that claims too much spoils only what it reads itself.
        self.freed = self.peer.load(CONSUMED_AT);
        fence(Ordering::Acquire);
        self.written.wrapping_sub(self.freed) <= MOST_USED
    }

    /// Starts a record, and returns where its payload of at most [`MAX_PAYLOAD`] goes, which will be
    /// copied from `source`. Except for a Terminate, the ring [has room](Self::has_room).
    #[inline(always)]
    pub(crate) fn begin(&mut self, header: &Header, source: *const u8) -> *mut u8 {
        assert!(header.len <= MAX_PAYLOAD);
        let start = offset(self.written);
        // The reader has these lines from the last lap, and stores would wait for one after another.
        racy::prefetch_for_write(self.own.at(start).wrapping_add(8 * LINE as usize));
        let mut bytes = [0; MAX_HEADER];
        header.emit(&mut bytes);
        for (index, word) in bytes.as_chunks().0.iter().enumerate() {
            let at = start + HEADER_AT + 4 * index;
            self.own.store(at, u32::from_ne_bytes(*word), Ordering::Relaxed);
        }
        if header.len <= MAX_PACKED {
            return self.own.at(start + BODY_AT);
        }
        let skew = source.addr() as u32 % LINE;
        self.own.store(start + BODY_AT, skew, Ordering::Relaxed);
        self.own.at(start + (LINE + skew) as usize)
    }

    /// Ends the record that was begun, and returns its size. The peer sees it once it is published.
    ///
    /// If it `may_publish`, it does so for the first record since a flush, which the peer may be
    /// waiting for, and then at each stride.
    #[inline(always)]
    pub(crate) fn commit(&mut self, header: &Header, may_publish: bool) -> u32 {
        let Self { written: start, published, announced, .. } = *self;
        let size = record_bytes(header.len);
        let end = start.wrapping_add(size);
        self.written = end;
        // The reader stops there, where an earlier lap may have left anything.
        self.own.store(offset(end), 0, Ordering::Relaxed);
        if start != published {
            self.own.store(offset(start), MARK, Ordering::Relaxed);
        }
        // A reader that has caught up spins on the first unpublished line, so each publication
        // stalls the writer. A long run can afford longer strides, and a short one keeps its overlap.
        let stride = if header.len <= MAX_PACKED {
            STRIDE
        } else {
            (published.wrapping_sub(announced) / 2).clamp(STRIDE, LONGEST_STRIDE)
        };
        if may_publish && (published == announced || end.wrapping_sub(published) >= stride) {
            self.published = end;
            self.own.store(offset(published), MARK, Ordering::Release);
        }
        size
    }

    /// Lets the peer see every record. Doing so for many at once keeps it off the lines that are
    /// being written.
    #[inline(always)]
    pub(crate) fn publish(&mut self) {
        if self.published != self.written {
            self.own.store(offset(self.published), MARK, Ordering::Release);
            self.published = self.written;
        }
    }

    /// Takes back the records that were not published.
    pub(crate) fn retract(&mut self) {
        self.written = self.published;
    }

    /// Publishes every record, and says whether the peer must be woken for them.
    #[inline(always)]
    pub(crate) fn flush(&mut self) -> bool {
        if self.announced == self.written {
            return false;
        }
        self.publish();
        self.announced = self.written;
        self.takes_wish(WANTS_RECORD_AT)
    }

    #[inline(always)]
    pub(crate) fn has_record(&self) -> bool {
        self.peer.load(offset(self.consumed)) != 0
    }

    /// A copy of the next record's header. The ring [has a record](Self::has_record).
    #[inline(always)]
    fn header_words(&self) -> [u32; MAX_HEADER / 4] {
        fence(Ordering::Acquire);
        std::array::from_fn(|index| self.peer.load(offset(self.consumed) + HEADER_AT + 4 * index))
    }

    /// The next record's payload, if that is small and the whole of Send number `msn`. The ring
    /// [has a record](Self::has_record).
    #[inline(always)]
    pub(crate) fn small_send(&self, msn: u32) -> Option<Arrived<'_>> {
        let len =
            Header::predict_send(self.header_words(), msn).filter(|&len| len <= MAX_PACKED)?;
        let at = self.peer.at(offset(self.consumed) + BODY_AT);
        // SAFETY: the longest record fits behind any offset, and the mapping is borrowed.
        Some(unsafe { Arrived::from_raw(at, len as usize) })
    }

    /// The next record's header, copied and checked, and its payload. The ring
    /// [has a record](Self::has_record).
    ///
    /// # Safety
    ///
    /// The payload is not used after the rings have been dropped.
    #[inline(always)]
    pub(crate) unsafe fn record<'a>(&self) -> Result<(Header, Arrived<'a>), Fault> {
        let start = offset(self.consumed);
        let words = self.header_words();
        let header = Header::parse(words.as_bytes())?.filter(|header| header.len <= MAX_PAYLOAD);
        let header = header.ok_or(Fault::FRAMING)?;
        let at = if header.len <= MAX_PACKED {
            self.peer.at(start + BODY_AT)
        } else {
            let skew = self.peer.load(start + BODY_AT) % LINE;
            self.peer.at(start + (LINE + skew) as usize)
        };
        // SAFETY: the longest record fits behind any offset, and the caller keeps the mapping.
        Ok((header, unsafe { Arrived::from_raw(at, header.len as usize) }))
    }

    /// Moves past the record with `len` bytes of payload, and returns its size.
    #[inline(always)]
    pub(crate) fn consume(&mut self, len: u32) -> u32 {
        let size = record_bytes(len);
        self.consumed = self.consumed.wrapping_add(size);
        if self.consumed.wrapping_sub(self.reported) >= STRIDE {
            self.report();
        }
        size
    }

    #[inline(always)]
    fn report(&mut self) {
        self.reported = self.consumed;
        self.own.store(CONSUMED_AT, self.consumed, Ordering::Release);
    }

    /// Gives the peer the room of what was consumed, and says whether it must be woken for that.
    #[inline(always)]
    pub(crate) fn give_room(&mut self) -> bool {
        self.report();
        self.takes_wish(WANTS_ROOM_AT)
    }

    /// Whether the peer has a wish at this word that has not been answered, as it now will be.
    #[inline(always)]
    fn takes_wish(&mut self, at: usize) -> bool {
        // This pairs with the fence in `wish`. Either the sleeper sees what we have just stored, or
        // we see its wish.
        fence(Ordering::SeqCst);
        let wish = self.peer.load(at);
        wish != 0 && wish != std::mem::replace(&mut self.answered, wish)
    }

    /// Asks the peer for one wake-up. Look at the rings again afterwards, and only then sleep.
    pub(crate) fn wish(&mut self, wants: Wants) {
        self.sleeps = self.sleeps.wrapping_add(1).max(1);
        let word = |is_wanted| if is_wanted { self.sleeps } else { 0 };
        self.own.store(WANTS_RECORD_AT, word(wants.record), Ordering::Relaxed);
        self.own.store(WANTS_ROOM_AT, word(wants.room), Ordering::Relaxed);
        fence(Ordering::SeqCst);
    }

    /// Spares the peer a wake-up that is no longer needed.
    pub(crate) fn withdraw_wish(&mut self) {
        self.own.store(WANTS_RECORD_AT, 0, Ordering::Relaxed);
        self.own.store(WANTS_ROOM_AT, 0, Ordering::Relaxed);
    }

    /// Frees our ring's pages if it is empty, and has not gone round since the last call. Says
    /// whether it still has pages.
    pub(crate) fn trim(&mut self) -> bool {
        let moved = self.written.wrapping_sub(self.trimmed_at);
        self.trimmed_at = self.written;
        self.has_pages |= moved > 0;
        if self.has_pages && moved < RING_BYTES && self.peer.load(CONSUMED_AT) == self.written {
            fence(Ordering::Acquire);
            self.own.free_pages();
            self.has_pages = false;
        }
        self.has_pages
    }
}
