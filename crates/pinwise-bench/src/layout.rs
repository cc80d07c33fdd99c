//! Where each queue pair's messages lie in its MR. This is arithmetic only, and both ends must come
//! to the same offsets.

use pinwise::ServiceType;

use crate::{Kind, Settings};

/// The offset in the extra area at which a sender finds its credit.
pub(crate) const CREDIT_IN: usize = 0;
/// The offset in the extra area from which a receiver writes the next credit.
pub(crate) const CREDIT_OUT: usize = 64;
/// The offset in the extra area at which a fence's byte lands.
pub(crate) const FENCE_SINK: usize = 128;

/// The global route header, which precedes a datagram in its receive buffer.
const GRH_BYTES: usize = 40;

/// One queue pair's memory: areas of whole pages, the same on both ends.
///
/// | Area | Holds |
/// |---|---|
/// | Operands, at 0 | What this end's requests send, or fetch into |
/// | [Target](Self::target) | What the peer's requests reach, and receives |
/// | [Extra](Self::extra) | Writes that were read back, or a page for credits and fences; otherwise absent |
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Layout {
    pub area: usize,
    extra: usize,
    page: usize,
    line: usize,
    /// The slots in an area, unless small messages step through a page.
    slots: Option<usize>,
}

/// The offsets within an area that successive messages use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Slots {
    stride: usize,
    end: usize,
}

impl Slots {
    /// The offset that follows `offset`, wrapping at the end of the area.
    #[inline]
    pub(crate) fn after(self, offset: usize) -> usize {
        if offset + self.stride < self.end { offset + self.stride } else { 0 }
    }

    /// The offset of the message with this number.
    pub(crate) fn of(self, number: u64) -> usize {
        (number % self.count()) as usize * self.stride
    }

    pub(crate) fn count(self) -> u64 {
        (self.end / self.stride) as u64
    }
}

impl Layout {
    /// What a receive needs for the largest message. A datagram follows room for a route header.
    pub(crate) fn room(settings: &Settings) -> usize {
        settings.largest() as usize
            + if settings.service == ServiceType::Datagram { GRH_BYTES } else { 0 }
    }

    /// For the page and cache line sizes that the two ends agreed.
    pub(crate) fn new(settings: &Settings, scratch: bool, page: usize, line: usize) -> Self {
        let slots = match settings.test.kind {
            Kind::Latency => Some(1),
            _ if settings.validate => Some(settings.tx_depth.max(settings.rx_depth) as usize),
            Kind::Bandwidth => None,
        };
        let stride = Self::room(settings).next_multiple_of(line);
        let area = (stride * slots.unwrap_or(1)).next_multiple_of(page);
        let extra = if settings.reads_back() { area } else { usize::from(scratch) * page };
        Self { area, extra, page, line, slots }
    }

    pub(crate) fn len(&self) -> usize {
        2 * self.area + self.extra
    }

    #[inline]
    pub(crate) fn target(&self) -> usize {
        self.area
    }

    pub(crate) fn extra(&self) -> usize {
        2 * self.area
    }

    /// As in perftest, messages of up to half a page step through the page, a cache line apart.
    pub(crate) fn slots(&self, size: usize) -> Slots {
        let stride = size.next_multiple_of(self.line);
        Slots { stride, end: stride * self.slots.unwrap_or((self.page / stride).max(1)) }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Options;

    fn layout(size: u64, validate: bool, page: usize) -> Layout {
        let options = Options { size: Some(size), validate, ..Options::default() };
        Layout::new(&Settings::new("write-bw".parse().unwrap(), &options).unwrap(), false, page, 64)
    }

    #[test]
    fn a_queue_pair_takes_two_pages_or_two_messages() {
        assert_eq!(layout(2, false, 4096).len(), 8 << 10);
        assert_eq!(layout(2, false, 65536).len(), 128 << 10);
        assert_eq!(layout(5000, false, 4096).len(), 16 << 10);
        assert_eq!(layout(5000, true, 4096).len(), 3 * 128 * 5056);
    }

    #[test]
    fn messages_stay_within_what_a_stock_peer_advertises() {
        for size in [1, 64, 65, 1365, 2048, 2049, 4096, 4097, 100_000] {
            let slots = layout(size as u64, false, 4096).slots(size);
            let mut offset = 0;
            for number in 0..200 {
                assert_eq!(offset, slots.of(number));
                assert!(offset % 64 == 0 && offset + size <= size.max(4096));
                offset = slots.after(offset);
            }
            assert_eq!(slots.of(1) != 0, size <= 2048);
        }
    }
}
