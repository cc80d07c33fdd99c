//! Takes the completions of one poll of the device, and sums up those in a row that are alike. A
//! bandwidth test only counts most of its messages, so it then has little to do for each.

use pinwise::{Completion, ConnectionId, Event, Operation, Result, Status, Worker};

use super::tag::Tag;
use crate::{Settings, qps::completion};

/// The most completions in a batch.
const MOST: u32 = 64;

/// Completions in a row that are of one queue pair and one kind.
#[derive(Clone, Copy)]
pub(super) struct Alike {
    pub count: u32,
    /// That of the last.
    pub tag: Tag,
    pub is_receive: bool,
    pub connection: ConnectionId,
    /// What the first brought. Where that is checked, no other joins it.
    pub bytes: usize,
    pub has_immediate: bool,
}

pub(super) struct Batch {
    runs: Vec<Alike>,
    /// A receive's tag does not tell its queue pair, or what it brought is checked.
    keeps_receives_apart: bool,
}

impl Batch {
    pub(super) fn new(settings: &Settings) -> Self {
        Self {
            runs: Vec::with_capacity(MOST as usize),
            keeps_receives_apart: settings.shared_receives
                || settings.validate
                || settings.immediate,
        }
    }

    /// What the last call of [`take`](Self::take) found.
    #[inline(always)]
    pub(super) fn runs(&self) -> &[Alike] {
        &self.runs
    }

    /// Takes up to `most` completions, and returns how many.
    #[inline(never)]
    pub(super) fn take(&mut self, worker: &mut Worker, most: u32) -> Result<u32> {
        self.runs.clear();
        // The first poll brings in the others.
        let Some(first) = worker.poll()?.map(completion).transpose()?.flatten() else {
            return Ok(0);
        };
        let mut kind = self.begin(&first);
        let mut tag = Tag(first.tag());
        let mut taken = 1;
        let most = (1 + worker.queued_events() as u32).min(most).min(MOST);
        while taken < most {
            match worker.poll()? {
                Some(Event::Completed(done)) => {
                    if done.status() != Status::Success {
                        done.result()?;
                    }
                    if Tag(done.tag()).kind() != kind {
                        self.end(taken, tag);
                        kind = self.begin(&done);
                    }
                    tag = Tag(done.tag());
                    taken += 1;
                }
                Some(Event::Closed(_, cause)) => return Err(cause),
                _ => break,
            }
        }
        self.end(taken, tag);
        // Each has held the count of all completions through its last.
        for index in (1..self.runs.len()).rev() {
            self.runs[index].count -= self.runs[index - 1].count;
        }
        Ok(taken)
    }

    /// Begins a run, and returns the kind of tag that continues it.
    #[inline(always)]
    fn begin(&mut self, first: &Completion) -> u32 {
        let tag = Tag(first.tag());
        let is_receive = matches!(first.operation(), Operation::Receive | Operation::ReceiveWrite);
        self.runs.push(Alike {
            count: 0,
            tag,
            is_receive,
            connection: first.connection(),
            bytes: first.bytes(),
            has_immediate: first.immediate().is_some(),
        });
        let is_alone = tag.credit_qp().is_some() || is_receive && self.keeps_receives_apart;
        if is_alone { Tag::NO_KIND } else { tag.kind() }
    }

    #[inline(always)]
    fn end(&mut self, taken: u32, tag: Tag) {
        if let Some(run) = self.runs.last_mut() {
            run.count = taken;
            run.tag = tag;
        }
    }
}
