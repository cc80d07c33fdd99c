//! A worker's stock of unbound windows, so that a loan asks nothing of the kernel.

use std::{
    collections::HashMap,
    time::{Duration, Instant},
};

use pinwise_verbs::WindowKind;

use super::lend::LOAN_RECORDS;
use crate::{Domain, Result, budget::Counter, device::DomainId, memory::grant::LoanWindow};

/// Before the worker sleeps, a domain's stock that is below the first is filled to the second.
const LOW: usize = 4;
const HIGH: usize = 8;
/// Windows in all of a worker's stocks. One that comes back beyond this is destroyed.
const MOST: usize = 4096;
/// Windows that no loan has needed for this long are destroyed.
const AGE: Duration = Duration::from_secs(30);
/// A window's key changes in 8 bits, so it repeats at the 256th binding. This is well short of that.
const LOANS_IN_AN_EPOCH: u64 = 128;

struct Stock {
    domain: Domain,
    idle: Vec<LoanWindow>,
    /// The fewest that were idle at once in this period.
    unneeded: usize,
    used: bool,
}

#[derive(Default)]
pub(super) struct Windows {
    stocks: HashMap<DomainId, Stock>,
    idle: usize,
    /// Stocks that have fallen below the low mark.
    low: Vec<DomainId>,
    period_ends: Option<Instant>,
    /// How many windows have been taken, and how many made.
    taken: u64,
    made: u64,
}

impl Windows {
    /// A number that changes between any two loans that have the same key. A key comes back when its
    /// window has been bound often enough, or when a new window gets that of a destroyed one.
    pub(super) fn key_epoch(&self) -> u64 {
        self.taken / LOANS_IN_AN_EPOCH + self.made
    }

    /// None if the stock is empty and the device makes no more.
    pub(super) fn take(&mut self, domain: &Domain) -> Result<Option<LoanWindow>> {
        let fresh = || Stock { domain: domain.clone(), idle: Vec::new(), unneeded: 0, used: true };
        let stock = self.stocks.entry(domain.id()).or_insert_with(fresh);
        let window = stock.idle.pop();
        stock.unneeded = stock.unneeded.min(stock.idle.len());
        stock.used = true;
        if stock.idle.len() < LOW && self.low.last() != Some(&domain.id()) && self.low.len() < MOST
        {
            self.low.push(domain.id());
        }
        self.idle -= usize::from(window.is_some());
        self.taken += 1;
        if window.is_some() {
            return Ok(window);
        }
        self.made += 1;
        domain.owner().count(Counter::WindowMisses, 1);
        make(domain)
    }

    pub(super) fn give(&mut self, domain: DomainId, window: Option<LoanWindow>) {
        let Some(window) = window else { return };
        let Some(stock) = self.stocks.get_mut(&domain) else { return };
        // The budget cannot take from a stock, so one keeps no more than it needs while others wait.
        let is_spare = stock.idle.len() >= HIGH && stock.domain.owner().budget().has_waiters();
        if self.idle < MOST && !is_spare {
            stock.idle.push(window);
            self.idle += 1;
        }
    }

    /// Refills and ages the stocks, off the hot path. Returns when to call it again.
    pub(super) fn tend(&mut self) -> Option<Instant> {
        if self.stocks.is_empty() {
            return None;
        }
        for id in self.low.drain(..) {
            let Some(stock) = self.stocks.get_mut(&id).filter(|stock| stock.idle.len() < LOW)
            else {
                continue;
            };
            while stock.idle.len() < HIGH && self.idle < MOST {
                // A refill pushes out nobody's idle memory.
                if stock.domain.owner().available() < LOAN_RECORDS {
                    break;
                }
                let Ok(Some(window)) = make(&stock.domain) else { break };
                stock.idle.push(window);
                self.idle += 1;
                self.made += 1;
            }
        }
        let now = Instant::now();
        if *self.period_ends.get_or_insert(now + AGE) <= now {
            self.age();
            self.period_ends = (!self.stocks.is_empty()).then(|| now + AGE);
        }
        self.period_ends
    }

    fn age(&mut self) {
        self.stocks.retain(|_, stock| {
            stock.idle.truncate(stock.idle.len() - stock.unneeded.saturating_sub(HIGH));
            stock.unneeded = stock.idle.len();
            std::mem::take(&mut stock.used)
        });
        self.idle = self.stocks.values().map(|stock| stock.idle.len()).sum();
    }
}

/// None if the device makes no more.
fn make(domain: &Domain) -> Result<Option<LoanWindow>> {
    let records = domain.owner().charge_records(LOAN_RECORDS, "a loan")?;
    let raw = domain.raw().create_window(WindowKind::Type2).ok();
    Ok(raw.map(|raw| LoanWindow { raw, _records: records }))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::Device;

    #[test]
    fn a_stock_refills_then_shrinks_to_what_is_needed() {
        let device = Device::open("soft").unwrap();
        let domain = device.domain();
        let mut windows = Windows::default();
        let burst: Vec<_> = (0..100).map(|_| windows.take(domain).unwrap()).collect();
        assert!(windows.tend().is_some());
        assert_eq!(windows.idle, HIGH);
        burst.into_iter().for_each(|window| windows.give(domain.id(), window));
        windows.age();
        assert_eq!(windows.idle, 100 + HIGH, "they were all needed in that period");
        let one = windows.take(domain).unwrap();
        windows.give(domain.id(), one);
        windows.age();
        assert_eq!(windows.idle, 1 + HIGH);
        windows.age();
        assert_eq!((windows.idle, windows.tend()), (0, None));
    }
}
