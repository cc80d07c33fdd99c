//! Finds a budget that is enough, for an error or a plan to name.
//!
//! A server's sizes follow from its budget, so what it lacks under one budget may not be enough under the
//! next. A budget is therefore named only after the server's own check has passed with it.

use std::{fmt::Display, iter::successors};

use pinwise::{Budget, ByteSize, Device, Error, ErrorKind, Result};

const MIB: usize = 1 << 20;

/// A budget above `limit` that `is_enough`. It is whole MiB, so it prints exactly. The steps are 1 MiB,
/// or a 64th of a larger budget.
pub fn larger_budget(limit: usize, mut is_enough: impl FnMut(usize) -> bool) -> Option<usize> {
    let next = |&mib: &usize| Some(mib + (mib / 64).max(1));
    successors(Some(limit / MIB + 1), next)
        .map_while(|mib| mib.checked_mul(MIB))
        .find(|&budget| is_enough(budget))
}

/// What bounds the owner of a device: its budget, or its own cap.
pub(crate) struct Bound<'a> {
    device: &'a Device,
    name: &'static str,
    limit: usize,
    /// What is held or reserved of that already.
    taken: usize,
}

impl<'a> Bound<'a> {
    pub(crate) fn of(device: &'a Device) -> Self {
        let owner = device.domain().owner();
        let available = owner.available();
        let ledger = owner.budget().ledger();
        let own_name = owner.name();
        let cap = (ledger.owners.iter().filter(|it| it.name == own_name))
            .find_map(|it| it.cap.filter(|cap| cap.saturating_sub(it.usage.charged) == available));
        let (name, limit) = cap.map_or(("budget", ledger.limit), |cap| ("cap", cap));
        Self { device, name, limit, taken: limit.saturating_sub(available) }
    }

    /// A higher limit that `is_enough`, which is shown the device as it would be under each.
    pub(crate) fn raised(&self, is_enough: impl Fn(&Device) -> Result<bool>) -> Option<usize> {
        larger_budget(self.limit, |limit| {
            let budget = Budget::new(limit);
            let Ok(_taken) = budget.owner("others").charge(self.taken) else { return false };
            is_enough(&self.device.charged_to(&budget.owner("trial"))).unwrap_or(false)
        })
    }
}

/// Fails with [`ErrorKind::SystemLimit`] unless what the owner of `device` has left `is_enough`.
///
/// The error says that `what` needs a certain budget, under which `is_enough` holds. Its help ends with
/// `otherwise`, the other thing that a user can do.
pub fn require_budget(
    device: &Device,
    what: impl Display,
    otherwise: Option<&str>,
    is_enough: impl Fn(&Device) -> Result<bool>,
) -> Result<()> {
    if is_enough(device)? {
        return Ok(());
    }
    let bound = Bound::of(device);
    let name = bound.name;
    let Some(needed) = bound.raised(is_enough) else {
        return Err(Error::new(ErrorKind::SystemLimit, format!("{what} fits in no {name}")));
    };
    let needed = needed / MIB;
    let limit = ByteSize::from(bound.limit);
    let message = format!("{what} needs a {name} of {needed} MiB, and the {name} is {limit}");
    let mut help = format!("raise the {name} to {needed} MiB");
    if name == "budget" {
        help += " with `--memory`";
    }
    if let Some(otherwise) = otherwise {
        help += &format!(", or {otherwise}");
    }
    Err(Error::new(ErrorKind::SystemLimit, message).with_help(help).with_limit("memory"))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As a server that gives half of its budget to receives, and needs 3 MiB beside them.
    fn start(device: &Device) -> Result<()> {
        let is_enough = |device: &Device| Ok(device.domain().owner().available() / 2 >= 3 * MIB);
        require_budget(device, "it", None, is_enough)
    }

    #[test]
    fn the_named_budget_allows_for_sizes_that_follow_it_and_for_what_is_held() {
        let budget = Budget::new(MIB);
        let _held = budget.owner("other").charge(1).unwrap();
        let device = Device::open("soft").unwrap().charged_to(&budget.owner("server"));
        let error = start(&device).unwrap_err().to_string();
        assert!(error.contains("it needs a budget of 7 MiB, and the budget is 1 MiB"), "{error}");
        budget.set_limit(7 * MIB).unwrap();
        start(&device).unwrap();
    }

    #[test]
    fn a_cap_is_named_where_no_budget_would_help() {
        let owner = Budget::new(64 * MIB).owner_builder("server").cap(MIB).build().unwrap();
        let error = start(&Device::open("soft").unwrap().charged_to(&owner)).unwrap_err();
        assert_eq!(error.help(), Some("raise the cap to 6 MiB"));
    }

    #[test]
    fn the_search_ends() {
        assert_eq!(larger_budget(0, |_| false), None);
        assert_eq!(larger_budget(usize::MAX, |_| true), None);
    }
}
