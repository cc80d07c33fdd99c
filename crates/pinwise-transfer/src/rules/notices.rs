//! Which notices a lease has had, so that none is delivered twice.
//!
//! Each notice says below which number its sender has settled them all. So a sender takes one record,
//! and one number for each notice that it has under way.

use std::collections::{BTreeMap, BTreeSet, btree_map::Entry};

use pinwise::{Charge, Owner};

use crate::wire::{NoticeId, Refusal};

/// About the most heap that a sender's record takes, and a number in it.
pub(super) const SENDER_BYTES: usize = 1024;
const NUMBER_BYTES: usize = 32;

#[derive(Default)]
pub(super) struct Seen(BTreeMap<u64, Sender>);

struct Sender {
    floor: u64,
    numbers: BTreeSet<u64>,
    charge: Charge,
}

impl Seen {
    pub(super) fn contains(&self, id: NoticeId) -> bool {
        let has =
            |sender: &Sender| id.sequence < sender.floor || sender.numbers.contains(&id.sequence);
        self.0.get(&id.sender).is_some_and(has)
    }

    /// Calls `deliver` unless the notice has been seen, and records it if that succeeds.
    pub(super) fn once(
        &mut self,
        id: NoticeId,
        floor: u64,
        owner: &Owner,
        deliver: impl FnOnce() -> Result<(), Refusal>,
    ) -> Result<(), Refusal> {
        if self.contains(id) {
            return Ok(());
        }
        let sender = match self.0.entry(id.sender) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => {
                let charge = owner.charge(SENDER_BYTES).map_err(|_| Refusal::Busy)?;
                new.insert(Sender { floor, numbers: BTreeSet::new(), charge })
            }
        };
        sender.floor = sender.floor.max(floor);
        while sender.numbers.first().is_some_and(|&first| first < sender.floor) {
            sender.numbers.pop_first();
        }
        // In steps, so that the usual notice leaves the budget alone.
        let bytes = ((sender.numbers.len() + 1) * NUMBER_BYTES + SENDER_BYTES / 2)
            .next_multiple_of(SENDER_BYTES);
        if bytes != sender.charge.bytes() {
            sender.charge.resize(bytes).map_err(|_| Refusal::Busy)?;
        }
        deliver()?;
        sender.numbers.insert(id.sequence);
        Ok(())
    }
}
