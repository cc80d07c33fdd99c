//! A plan as a table for a terminal. It only formats, and computes no size.

use std::fmt;

use pinwise::ByteSize;
use pinwise_base::text::{columns, printable};

use crate::{Limit, Plan, Totals};

fn size(bytes: u64) -> String {
    ByteSize(bytes).to_string()
}

impl Totals {
    fn summary(self) -> String {
        format!("{} registered, {} pinned", size(self.registered_bytes), size(self.pinned_bytes))
    }
}

impl Limit {
    fn row(&self) -> Vec<String> {
        let sized = self.name.strip_suffix("_bytes");
        let number = |number: u64| sized.map_or_else(|| number.to_string(), |_| size(number));
        vec![
            format!("{}'s {}", self.of, sized.unwrap_or(self.name).replace('_', " ")),
            number(self.needed),
            self.allowed.map_or("no limit".into(), number),
            self.remedy.as_ref().map_or("ok".into(), |remedy| format!("too low: {remedy}")),
        ]
    }
}

impl fmt::Display for Plan {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(f, "{} connections on {}\n", self.connections, printable(&self.device))?;
        let mut rows = Vec::new();
        for part in &self.parts {
            // A part's name and size stand on the first line of its reasons only.
            let mut head = [part.name.clone(), size(part.bytes)];
            for reason in &part.reasons {
                rows.push([&std::mem::take(&mut head)[..], std::slice::from_ref(reason)].concat());
            }
        }
        rows.push(vec!["total".into(), size(self.totals.charged_bytes), self.totals.summary()]);
        if let Some(trial) = self.trial {
            let seen = format!("{}; VmPin {}", trial.ledger.summary(), size(trial.vm_pin_bytes));
            rows.push(vec!["when really made".into(), size(trial.ledger.charged_bytes), seen]);
        }
        writeln!(f, "{}", columns(&rows, 1..2))?;

        let titles = ["limit", "needed", "allowed"].map(String::from).to_vec();
        let rows: Vec<_> = [titles].into_iter().chain(self.limits.iter().map(Limit::row)).collect();
        writeln!(f, "{}", columns(&rows, 1..3))?;
        let verdict = if self.fits { "fits" } else { "does not fit" };
        writeln!(f, "It {verdict}: there is room for {} such connections.", self.max_connections)
    }
}
