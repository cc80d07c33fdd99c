//! What an initiator knows of one lease.
//!
//! It is kept after a transfer, until the target recalls it, so that the next needs no round trip.

use std::{collections::BTreeSet, mem, sync::Arc};

use pinwise::{Owner, Result};
use smallvec::SmallVec;

use super::job::JobId;
use crate::{
    rules::table::Table,
    wire::{Claim, Key, Opened, PathId},
};

#[derive(Default)]
enum Fetch {
    #[default]
    Unknown,
    Partial(Table),
    Whole(Arc<Table>),
}

#[derive(Default)]
pub(super) struct Hold {
    /// The jobs that name it.
    pub(super) users: BTreeSet<JobId>,
    fetch: Fetch,
    /// The request for the next part of the table, by its path and tag.
    pub(super) fetching: Option<(PathId, u8)>,
    /// A path is listed from when its key is asked for.
    keys: SmallVec<[(PathId, Option<Key>); 2]>,
}

impl Hold {
    pub(super) fn is_unused(&self) -> bool {
        self.users.is_empty() && self.keys.is_empty()
    }

    pub(super) fn table(&self) -> Option<&Arc<Table>> {
        match &self.fetch {
            Fetch::Whole(table) => Some(table),
            _ => None,
        }
    }

    /// The lease that the table is of, which for a directory is known only from the first reply.
    pub(super) fn table_claim(&self) -> Option<Claim> {
        match &self.fetch {
            Fetch::Unknown => None,
            Fetch::Partial(table) => Some(table.claim()),
            Fetch::Whole(table) => Some(table.claim()),
        }
    }

    /// The first word of the table that is missing.
    pub(super) fn next_word(&self) -> u32 {
        match &self.fetch {
            Fetch::Partial(table) => table.words().len() as u32,
            _ => 0,
        }
    }

    pub(super) fn forget_table(&mut self) {
        self.fetch = Fetch::Unknown;
        self.fetching = None;
    }

    /// Takes the reply to the request that was [`fetching`](Self::fetching).
    pub(super) fn extend_table(&mut self, opened: &Opened, owner: &Owner) -> Result<()> {
        self.fetching = None;
        let mut table = match mem::take(&mut self.fetch) {
            Fetch::Partial(table) => table,
            _ => Table::new(opened, owner)?,
        };
        let is_whole = table.extend(opened)?;
        self.fetch = if is_whole { Fetch::Whole(table.into()) } else { Fetch::Partial(table) };
        Ok(())
    }

    /// Whether nothing can move until a request that has not been made is answered.
    pub(super) fn must_ask(&self) -> bool {
        self.keys.is_empty() || self.table().is_none() && self.fetching.is_none()
    }

    pub(super) fn has_paths(&self) -> bool {
        !self.keys.is_empty()
    }

    /// Whether the path has a key, or has asked for one.
    pub(super) fn has_path(&self, path: PathId) -> bool {
        self.keys.iter().any(|&(id, _)| id == path)
    }

    pub(super) fn key(&self, path: PathId) -> Option<Key> {
        self.keys.iter().find(|&&(id, _)| id == path)?.1
    }

    pub(super) fn note_asked(&mut self, path: PathId) {
        if !self.has_path(path) {
            self.keys.push((path, None));
        }
    }

    pub(super) fn set_key(&mut self, path: PathId, key: Key) {
        self.keys.retain(|(id, _)| *id != path);
        self.keys.push((path, Some(key)));
    }

    /// Forgets a path's key, and says whether there was one.
    pub(super) fn drop_path(&mut self, path: PathId) -> bool {
        let had_path = self.has_path(path);
        self.keys.retain(|(id, _)| *id != path);
        self.fetching.take_if(|(id, _)| *id == path);
        had_path
    }
}
