//! The search for idle memory that comes before a refusal.
//!
//! It calls holders one at a time with no lock held, and ends when none is left that can help.

use std::sync::Arc;

use super::{Budget, IdleMemory, Owner, accounts::Shortfall, attempt};

struct Candidate {
    holder: Arc<dyn IdleMemory>,
    /// It holds memory of the owner who is short. No other can make room under that owner's cap.
    is_own: bool,
}

/// The holders that one charge has yet to ask.
pub(super) struct Search<'a> {
    owner: &'a Owner,
    /// They are asked from the back.
    holders: Vec<Candidate>,
    /// The shortfall before the last call, and the holder that was called.
    last: Option<(Shortfall, usize)>,
    /// The holders are those of pinned memory, in every budget.
    is_for_pins: bool,
}

impl<'a> Search<'a> {
    pub(super) fn new(owner: &'a Owner) -> Self {
        let holders = owner.budget().holders().into_iter();
        let holders = holders
            .map(|(index, holder)| Candidate { holder, is_own: index == owner.index() })
            .collect();
        Self { owner, holders, last: None, is_for_pins: false }
    }

    /// Asks a holder to make up `short`, and says whether the charge is worth another try.
    pub(super) fn release_for(&mut self, short: Shortfall) -> bool {
        // A holder frees no more than it is asked for. So one that has helped is asked again, as
        // when it has made room under a cap and the budget is still short.
        if let Some((before, called)) = self.last.take()
            && !short.is_less_than(before)
        {
            self.holders.swap_remove(called);
        }
        if matches!(short, Shortfall::Locked(_)) && !self.is_for_pins {
            self.turn_to_pins();
            return true;
        }
        let own_only = matches!(short, Shortfall::Cap(_));
        let Some(next) = self.holders.iter().rposition(|candidate| candidate.is_own || !own_only)
        else {
            return false;
        };
        let holder = &self.holders[next].holder;
        attempt::releasing(|| match short {
            Shortfall::Cap(bytes) | Shortfall::Budget(bytes) => holder.release(bytes),
            Shortfall::Locked(refused) => holder.unpin(refused.excess),
        });
        self.last = Some((short, next));
        true
    }

    /// The locked-memory limit is the process's, so what is wanted may be idle, or be freed, under
    /// any budget. The charge's own budget is asked first.
    fn turn_to_pins(&mut self) {
        self.is_for_pins = true;
        let ours = self.owner.budget();
        self.holders.clear();
        for other in Budget::all().iter().filter(|budget| !budget.is(ours)) {
            ours.follow(other);
            let holders = other.holders();
            let accounts = other.accounts();
            let pins: Vec<_> = holders
                .iter()
                .map(|(index, _)| {
                    accounts.by_index.get(*index).is_some_and(|it| it.held.pinned > 0)
                })
                .collect();
            // Letting go of a holder may refund its charges.
            drop(accounts);
            let pinning = holders.into_iter().zip(pins).filter(|(_, pins)| *pins);
            self.holders
                .extend(pinning.map(|((_, holder), _)| Candidate { holder, is_own: false }));
        }
        self.holders.extend(Self::new(self.owner).holders);
    }
}
