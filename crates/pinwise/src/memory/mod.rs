//! The memory core: mappings, memory regions (MRs), and the buffers that lie in them.
//!
//! All three kinds of buffer are counted references to a [`slot`], and differ in what they let
//! their holder do. A posted work request keeps a reference until the device is done
//! ([`in_flight`]).
//!
//! This is where the crate's `unsafe` code lives. The only other is in the worker's modules that
//! hand memory to the device and take it back.

mod arena;
mod assembly;
mod buffer;
mod cache;
mod contents;
mod count;
mod exposed;
mod extents;
mod foreign;
mod frozen;
mod gpu;
pub(crate) mod grant;
mod headers;
pub(crate) mod in_flight;
mod mapping;
mod pages;
pub(crate) mod parts;
mod pool;
mod registration;
mod remote;
pub(crate) mod segments;
mod sharing;
mod slot;
mod sync;
mod window;

use std::ops::{Bound, Range, RangeBounds};

pub use arena::{Arena, ArenaBuilder};
pub use assembly::Assembly;
pub use buffer::Buffer;
pub use cache::{RegionCache, RegionCacheBuilder};
pub use exposed::Exposed;
pub use frozen::Frozen;
pub use pages::{Pages, page_size};
pub use parts::{Memory, Part, Sink, Source};
pub use pool::{ClassStats, Pool, PoolBuilder, PoolStats};
pub(crate) use registration::KEY_RECORDS;
pub use registration::RegionOptions;
pub use remote::Remote;
pub use window::Window;

use crate::{Error, Result};

/// `range` within `0..len`. Offsets often come from a peer, so a bad one is an error, not a panic.
#[inline]
fn within(range: impl RangeBounds<usize>, len: usize) -> Result<Range<usize>> {
    let start = match range.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    let end = match range.end_bound() {
        Bound::Included(&last) => last.saturating_add(1),
        Bound::Excluded(&end) => end,
        Bound::Unbounded => len,
    };
    if start <= end && end <= len { Ok(start..end) } else { Err(outside(start, end, len)) }
}

#[cold]
fn outside(start: usize, end: usize, len: usize) -> Error {
    Error::invalid_input(format!(
        "the range {start}..{end} does not lie within the {len} bytes there are"
    ))
}
