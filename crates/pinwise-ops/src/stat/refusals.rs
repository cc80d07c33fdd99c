//! Refused connections, as they travel and as `pinwise stat` prints them in JSON.

use pinwise::Budget;
use pinwise_runtime::traffic;
use serde::{Deserialize, Serialize};

use super::shorten;

/// The connections of one protocol that one limit has refused.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default)]
pub(super) struct Refusals {
    pub protocol: String,
    pub limit: String,
    pub count: u64,
}

impl Refusals {
    fn key(&self) -> (&str, &str) {
        (&self.protocol, &self.limit)
    }
}

pub(super) fn of(budget: &Budget) -> Vec<Refusals> {
    let convert = |row: traffic::Refusals| Refusals {
        protocol: row.protocol.into(),
        limit: row.limit.into(),
        count: row.count,
    };
    traffic::refusals(budget).into_iter().map(convert).collect()
}

/// Holds another process's rows to what one of ours would send: short names, and each row once.
pub(super) fn tidy(rows: &mut Vec<Refusals>) {
    for row in rows.iter_mut() {
        shorten(&mut row.protocol);
        shorten(&mut row.limit);
    }
    rows.sort_by(|a, b| a.key().cmp(&b.key()));
    rows.dedup_by(|a, b| a.key() == b.key());
}
