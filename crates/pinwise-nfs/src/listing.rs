//! Listing a directory, within the budget.
//!
//! It only asks the server. A listing's length is the server's choice, so each page is charged and bounded.

use std::{
    collections::HashSet,
    os::unix::ffi::OsStrExt,
    path::Path,
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
};

use pinwise::{ByteSize, Charge, Error, ErrorKind, Owner, Result};
use rustix::io::Errno;

use crate::{
    Client, Entry, Kind,
    client::attempt,
    operation::{Detail, Name, ReadDirectory},
    paths::Last,
    status::{self, is_refusal, server_sent},
};

/// The most that one call lists.
pub(crate) const PAGE: usize = 64 << 10;
/// The most memory for a listing, or for all that a walk of a tree holds at once.
const MAX_LISTED: usize = 1 << 30;
/// What the allocator adds to an entry's texts, and what a page's cookie takes.
const OVERHEAD: usize = 64;

/// The memory that the listings of one call share.
#[derive(Clone)]
pub(crate) struct Room {
    owner: Owner,
    used: Arc<AtomicUsize>,
}

/// A directory's entries. Their memory is charged until this is dropped.
pub(crate) struct Listing {
    pub entries: Vec<Entry>,
    room: Room,
    spent: usize,
    charges: Vec<Charge>,
}

impl Listing {
    pub(crate) fn new(room: &Room) -> Self {
        Self { entries: Vec::new(), room: room.clone(), spent: 0, charges: Vec::new() }
    }

    fn spend(&mut self, bytes: usize) -> Result<()> {
        let bytes = bytes + OVERHEAD + size_of::<Charge>();
        self.spent += bytes;
        if self.room.used.fetch_add(bytes, Relaxed) + bytes > MAX_LISTED {
            let limit = ByteSize::from(MAX_LISTED);
            let message = format!("its entries pass the limit of {limit}");
            return Err(Error::new(ErrorKind::SystemLimit, message));
        }
        let charge = self.room.owner.charge(bytes);
        self.charges.push(charge.map_err(|error| error.context("cannot hold its entries"))?);
        Ok(())
    }

    /// Adds a page, without `.` and `..`. A name that would lead out of the directory fails it.
    pub(crate) fn extend(&mut self, page: Vec<Entry>) -> Result<()> {
        self.spend(page.iter().map(cost).sum())?;
        for entry in page {
            match entry.name.as_bytes() {
                b"." | b".." => {}
                name if name.is_empty() || name.contains(&b'/') || name.contains(&0) => {
                    return Err(server_sent(format_args!("the name {:?}", entry.name)));
                }
                _ => self.entries.push(entry),
            }
        }
        Ok(())
    }
}

impl Drop for Listing {
    fn drop(&mut self) {
        self.room.used.fetch_sub(self.spent, Relaxed);
    }
}

fn cost(entry: &Entry) -> usize {
    let owners = entry.attributes.as_ref().map_or(0, |found| found.owner.len() + found.group.len());
    let handle = entry.handle.as_ref().map_or(0, Vec::len);
    OVERHEAD + size_of::<Entry>() + entry.name.len() + owners + handle
}

impl Client {
    pub(crate) fn room(&self) -> Room {
        Room { owner: self.connection().rpc.pool().owner().clone(), used: Arc::default() }
    }

    /// As [`list`](Self::list), under any runtime.
    pub async fn list_async(&self, path: impl AsRef<Path>) -> Result<Vec<Entry>> {
        let path = path.as_ref();
        attempt("list", path, async {
            let place = self.locate(path, Last::Follow).await?;
            let node = place.existing()?;
            if node.attributes.kind != Kind::Directory {
                return Err(Error::os("it has no entries", Errno::NOTDIR));
            }
            let mut listing = self.listing(&node.handle, Detail::Attributes, &self.room()).await?;
            self.fill_in(&node.handle, &mut listing).await?;
            Ok(std::mem::take(&mut listing.entries))
        })
        .await
    }

    /// Asks for the attributes that the listing lacks, and drops the names that have gone meanwhile.
    async fn fill_in(&self, directory: &[u8], listing: &mut Listing) -> Result<()> {
        let mut kept = 0;
        for index in 0..listing.entries.len() {
            let entry = &mut listing.entries[index];
            if entry.attributes.is_none() {
                match self.lookup(Name { directory, name: entry.name.as_bytes() }).await {
                    Ok(node) => {
                        let owners = node.attributes.owner.len() + node.attributes.group.len();
                        entry.attributes = Some(node.attributes);
                        listing.spend(owners)?;
                    }
                    Err(error) if status::is(&error, Errno::NOENT) => continue,
                    Err(error) if is_refusal(&error) => {}
                    Err(error) => return Err(error),
                }
            }
            listing.entries.swap(kept, index);
            kept += 1;
        }
        listing.entries.truncate(kept);
        Ok(())
    }

    /// The entries as the server lists them, which may be without attributes.
    pub(crate) async fn listing(
        &self,
        directory: &[u8],
        detail: Detail,
        room: &Room,
    ) -> Result<Listing> {
        // With its headers, a page still fits a buffer of its size.
        let bytes = (self.connection().piece.min(PAGE) - 1024) as u32;
        let mut call = ReadDirectory { directory, cookie: 0, verifier: [0; 8], bytes, detail };
        let mut listing = Listing::new(room);
        let mut cookies = HashSet::from([0]);
        loop {
            let page = match self.connection().run(&call).await {
                // READDIRPLUS is optional.
                Err(error)
                    if call.detail > Detail::Name && status::is(&error, Errno::OPNOTSUPP) =>
                {
                    call.detail = Detail::Name;
                    continue;
                }
                page => page?,
            };
            listing.extend(page.entries)?;
            if page.is_last {
                return Ok(listing);
            }
            if !cookies.insert(page.cookie) {
                return Err(server_sent("a listing that goes round in a circle"));
            }
            call.cookie = page.cookie;
            call.verifier = page.verifier;
        }
    }
}
