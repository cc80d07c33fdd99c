//! One transfer's state: what is left to post, and where its notice stands.

use std::time::Instant;

use pinwise::Error;
use smallvec::SmallVec;

use crate::{
    rules::walk::{Extent, Plan},
    wire::{Claim, NoticeId},
};

pub(super) type JobId = u64;

/// A transfer as it is submitted.
#[derive(Clone, Debug)]
pub(crate) struct Order {
    pub(crate) claim: Claim,
    /// Without one it is a look-up, which only fetches the lease's table.
    pub(crate) plan: Option<Plan>,
    /// A table that was fetched earlier will not do.
    pub(crate) is_fresh: bool,
    pub(crate) notice: Option<Vec<u8>>,
    pub(crate) deadline: Instant,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Notice {
    Unwanted,
    Unsent,
    /// It, or a query about it, awaits a reply.
    Sent,
    /// Its path was lost first. If it did arrive, the owner may be using the bytes, so none is written
    /// again until a query has said that it did not.
    Unsure,
    Delivered,
}

pub(super) struct Job<U> {
    pub(super) user: U,
    pub(super) claim: Claim,
    pub(super) plan: Option<Plan>,
    /// What is not posted, or must be posted again.
    pub(super) todo: SmallVec<[Extent; 1]>,
    /// Its slices in flight.
    pub(super) slices: usize,
    /// The slice that the notice went right behind. Only the notice's reply shows that it is placed.
    pub(super) covered: Option<Extent>,
    pub(super) notice: Notice,
    pub(super) notice_id: Option<NoticeId>,
    pub(super) message: Vec<u8>,
    /// When to ask again what the target was too busy for.
    pub(super) retry_at: Option<Instant>,
    /// Paths that it has lost since it last made progress.
    pub(super) losses: u8,
    pub(super) failure: Option<Error>,
    /// When it times out, and after a failure, when the paths that still carry it are destroyed.
    pub(super) deadline: Instant,
    pub(super) is_ready: bool,
    /// How often it has gone to the front of the queue. Only its latest place there counts.
    pub(super) hurries: u32,
}

impl<U> Job<U> {
    pub(super) fn new(order: Order, user: U) -> Self {
        let whole = order.plan.as_ref().map(Extent::whole);
        Self {
            user,
            claim: order.claim,
            plan: order.plan,
            todo: whole.filter(|whole| whole.bytes > 0).into_iter().collect(),
            slices: 0,
            covered: None,
            notice: if order.notice.is_some() { Notice::Unsent } else { Notice::Unwanted },
            notice_id: None,
            message: order.notice.unwrap_or_default(),
            retry_at: None,
            losses: 0,
            failure: None,
            deadline: order.deadline,
            is_ready: false,
            hurries: 0,
        }
    }

    pub(super) fn unposted_bytes(&self) -> u64 {
        self.todo.iter().map(|extent| extent.bytes).sum()
    }

    /// Whether it has nothing under way.
    pub(super) fn is_quiet(&self) -> bool {
        self.slices == 0 && self.notice != Notice::Sent
    }

    /// Whether a job that [is quiet](Self::is_quiet) has done all that it was to do.
    pub(super) fn has_succeeded(&self) -> bool {
        match self.notice {
            Notice::Delivered => true,
            Notice::Unwanted => self.plan.is_some() && self.todo.is_empty(),
            _ => false,
        }
    }
}
