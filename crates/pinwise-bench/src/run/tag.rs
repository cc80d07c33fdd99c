//! What the bandwidth loops keep in a work request's tag (`wr_id`), so that a completion needs no
//! look-up.

/// The tag of a message, a fence, a credit's write or a receive.
///
/// | Kind | Bit 63 | Bits 33 to 62 | Bit 32 | Bits 0 to 31 |
/// |---|---|---|---|---|
/// | Message | 0 | Queue pair | 0 | Count |
/// | Fence | 0 | Queue pair | 1 | Count |
/// | Credit | 1 | 0 | 0 | Queue pair |
/// | Receive | 1 | Queue pair | 1 | 0 |
///
/// The queue pair is its index in its thread. The count is the low 32 bits of that queue pair's
/// number of messages, this one included. Requests complete in order, so one signalled completion
/// accounts for all the unsignalled ones before it.
#[derive(Clone, Copy, Debug)]
pub(super) struct Tag(pub u64);

impl Tag {
    const QP_SHIFT: u32 = 33;
    const FENCE: u64 = 1 << 32;
    const CREDIT: u64 = 1 << 63;
    /// The [kind](Self::kind) of no tag.
    pub(super) const NO_KIND: u32 = u32::MAX;

    #[inline(always)]
    pub(super) fn message(qp: usize, count: u32) -> Self {
        Self((qp as u64) << Self::QP_SHIFT | u64::from(count))
    }

    #[inline]
    pub(super) fn fence(qp: usize, count: u32) -> Self {
        Self(Self::message(qp, count).0 | Self::FENCE)
    }

    pub(super) fn credit(qp: usize) -> Self {
        Self(Self::CREDIT | qp as u64)
    }

    #[inline(always)]
    pub(super) fn receive(qp: usize) -> Self {
        Self(Self::CREDIT | Self::fence(qp, 0).0)
    }

    /// What the tags of one queue pair's messages have in common, or those of its receives.
    #[inline(always)]
    pub(super) fn kind(self) -> u32 {
        (self.0 >> 32) as u32
    }

    #[inline(always)]
    pub(super) fn is_fence(self) -> bool {
        self.0 & Self::FENCE != 0
    }

    /// The queue pair, if this is a credit's tag.
    #[inline(always)]
    pub(super) fn credit_qp(self) -> Option<usize> {
        (self.0 & (Self::CREDIT | Self::FENCE) == Self::CREDIT)
            .then_some((self.0 & !Self::CREDIT) as usize)
    }

    /// The queue pair of a message, a fence or a receive.
    #[inline(always)]
    pub(super) fn qp(self) -> usize {
        ((self.0 & !Self::CREDIT) >> Self::QP_SHIFT) as usize
    }

    /// The messages that this tag counts beyond the `known` ones.
    #[inline(always)]
    pub(super) fn messages_since(self, known: u64) -> u64 {
        u64::from((self.0 as u32).wrapping_sub(known as u32))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_count_survives_wrapping_and_the_kinds_stay_apart() {
        let known = u64::from(u32::MAX) - 1;
        let message = Tag::message(16383, (known + 5) as u32);
        assert_eq!((message.qp(), message.messages_since(known)), (16383, 5));
        assert!(!message.is_fence() && message.credit_qp().is_none());
        let fence = Tag::fence(3, 9);
        assert_eq!((fence.is_fence(), fence.qp(), fence.messages_since(2)), (true, 3, 7));
        assert_eq!(Tag::credit(3).credit_qp(), Some(3));
        let receive = Tag::receive(3);
        assert_eq!((receive.qp(), receive.credit_qp()), (3, None));
        let others = [Tag::message(3, 0), fence, Tag::credit(3), Tag::receive(2)];
        assert!(others.iter().all(|other| other.kind() != receive.kind()));
    }
}
