//! Replacing a file whole or not at all, by way of a draft beside it.
//!
//! It creates, renames and removes names in the target's directory on the server. A cancelled `put` starts
//! a thread, to remove its draft.

use std::{
    io::{Read, Seek},
    path::Path,
    time::Duration,
};

use pinwise::{Error, Result};
use pinwise_files::{Reread, Source, Times, rules};
use rustix::io::Errno;

use crate::{
    Client,
    client::attempt,
    operation::{Create, Handle, Name, Node, Remove, Rename, SetAttribute, Setting},
    paths::{Last, ends_as_directory},
    reader::check_regular,
    rights::{self, Rights},
    status::{self, is_refusal, unless_missing},
    upload::{Pieces, upload},
    waiting::{RetryDeadline, block, lost_reply, on_thread, within},
};

/// How long a `put` that has failed goes on trying to remove its draft.
const CLEAN_UP: Duration = Duration::from_secs(5);

/// What a new file gets besides its bytes, and how they are written.
pub(crate) struct Plan {
    pub mode: u32,
    pub times: Option<Times>,
    pub pieces: Pieces,
    /// This copy made the directory, and no other user may write it. So nobody takes the name meanwhile.
    pub is_private: bool,
}

/// A name for the new contents. Dropped, it is removed.
#[derive(Clone)]
pub(crate) struct Draft {
    /// `None` once there is nothing to remove.
    client: Option<Client>,
    directory: Handle,
    name: String,
}

impl Draft {
    pub(crate) fn new(client: &Client, directory: &[u8], name: String) -> Self {
        Self { client: Some(client.clone()), directory: directory.to_vec(), name }
    }

    /// It has been renamed.
    pub(crate) fn forget(mut self) {
        self.client = None;
    }

    pub(crate) fn at(&self) -> Name<'_> {
        Name { directory: &self.directory, name: self.name.as_bytes() }
    }

    /// Whether it is gone.
    pub(crate) async fn remove(&mut self) -> bool {
        let Some(client) = &self.client else { return true };
        // No other file ever has this name, so the call may be sent twice.
        let call = Remove { at: self.at(), is_directory: false };
        let removed = within(CLEAN_UP, client.connection().run(&call)).await;
        // Only now, as this future too may be dropped.
        self.client = None;
        removed.is_some_and(|removed| unless_missing(removed).is_ok())
    }
}

/// This is reached with work to do only when a `put` is cancelled or panics.
impl Drop for Draft {
    fn drop(&mut self) {
        let Some(client) = self.client.take() else { return };
        let mut draft = self.clone();
        let cleaning = client.connection().background.try_read_arc();
        drop(on_thread(move || {
            let _cleaning = cleaning;
            draft.client = Some(client);
            block(async { Ok(draft.remove().await) })
        }));
    }
}

impl Client {
    /// As [`put`](Self::put), under any runtime. `source` is read on the task's own thread, so it should
    /// be memory or a local file. If the future is dropped, the draft is removed in the background.
    pub async fn put_async(
        &self,
        path: impl AsRef<Path>,
        source: impl Read + Seek,
        mode: u32,
    ) -> Result<u64> {
        let path = path.as_ref();
        attempt("write", path, self.replace(path, Reread::new(source), None, mode)).await
    }

    /// As [`put_from`](Self::put_from), under any runtime. `source` is read on the task's own thread. If
    /// the future is dropped, the draft is removed in the background.
    pub async fn put_from_async(&self, path: impl AsRef<Path>, source: Source) -> Result<u64> {
        let path = path.as_ref();
        let mode = source.mode();
        let len = source.size();
        attempt("write", path, self.replace(path, source, len, mode)).await
    }

    async fn replace(
        &self,
        path: &Path,
        source: impl Read + Seek,
        len: Option<u64>,
        mode: u32,
    ) -> Result<u64> {
        let place = self.locate(path, Last::Follow).await?;
        match &place.node {
            Some(node) => check_regular(&node.attributes)?,
            None if place.is_link_target => return Err(rules::dangling()),
            None => {}
        }
        if ends_as_directory(path) {
            return Err(Error::os("the path ends as a directory's does", Errno::ISDIR));
        }
        let target = place.name()?;
        let most = self.connection().piece_within(len, target.directory, |limits| limits.write);
        let pieces = Pieces::of(len, most.await?);
        let plan = Plan { mode, times: None, pieces, is_private: false };
        self.replace_at(target, place.node.clone(), rules::draft_name(), source, &plan).await
    }

    /// Puts `source` in the place of `old`, which has the name `target`, by way of the name `draft`.
    pub(crate) async fn replace_at(
        &self,
        target: Name<'_>,
        old: Option<Node>,
        draft: String,
        source: impl Read + Seek,
        plan: &Plan,
    ) -> Result<u64> {
        let old = match old {
            Some(node) => Some(Rights::of_replaceable(self.connection(), node).await?),
            None => None,
        };
        let mut draft = Draft::new(self, target.directory, draft);
        let outcome = self.publish(draft.at(), target, old, source, plan).await;
        match outcome {
            Ok(_) => draft.forget(),
            Err(error) if !draft.remove().await && !is_refusal(&error) => {
                return Err(error.context(format_args!("{:?} may be left", draft.name)));
            }
            Err(_) => {}
        }
        outcome
    }

    /// Makes and fills `draft`, and renames it to `target`.
    async fn publish(
        &self,
        draft: Name<'_>,
        target: Name<'_>,
        old: Option<Rights>,
        source: impl Read + Seek,
        plan: &Plan,
    ) -> Result<u64> {
        let connection = self.connection();
        let mode = plan.mode;
        // A new file's mode is given here, where the server holds it to the directory's default ACL.
        let first_mode = rules::PRIVATE | if old.is_some() { 0 } else { mode & 0o777 };
        let file = self.create(&Create { at: draft, mode: first_mode }).await?;
        if let Some(old) = &old {
            old.give_owners(connection, &file).await?;
        }
        let size = upload(connection, &file, source, plan.pieces).await?;
        // The target may have been protected, linked or made during the upload.
        let found = if plan.is_private { None } else { unless_missing(self.lookup(target).await)? };
        let latest = match found {
            Some(node) => Some(Rights::of_replaceable(connection, node).await?),
            None => None,
        };
        match latest.as_ref().or(old.as_ref()) {
            Some(rights) => rights.give_access(connection, &file).await?,
            None if mode != first_mode => rights::finish_new(connection, &file, mode).await?,
            None => {}
        }
        if let Some(times) = plan.times {
            self.set_times(&file, times).await?;
        }
        let replaced = latest.as_ref().map(Rights::handle);
        self.rename(Rename { from: draft, to: target }, &file, replaced).await?;
        Ok(size)
    }

    pub(crate) async fn set_times(&self, file: &[u8], times: Times) -> Result<()> {
        let set = self.connection().run(&SetAttribute(file, Setting::Times(times))).await;
        set.map_err(|error| error.context("its times cannot be set"))
    }

    async fn create(&self, call: &Create<'_>) -> Result<Handle> {
        let answer = self.connection().call(call).await?;
        match answer.decode(call) {
            Ok(Some(handle)) => Ok(handle),
            // No other file has a draft's name, so EXIST for a repeated call is its own earlier effect.
            Err(error) if !(answer.repeated && status::is(&error, Errno::EXIST)) => Err(error),
            _ => Ok(self.lookup(call.at).await?.handle),
        }
    }

    /// Puts `file` in the place of `replaced`. After a lost reply, any other file there is left alone.
    pub(crate) async fn rename(
        &self,
        call: Rename<'_>,
        file: &[u8],
        replaced: Option<&[u8]>,
    ) -> Result<()> {
        let mut retry = RetryDeadline::new(self.connection().timeout);
        while self.connection().run_once(&call).await?.is_none() {
            retry.pause(lost_reply()).await?;
            let holder = self.handle_at(call.to).await?;
            if holder.as_deref() == Some(file) {
                break;
            }
            if holder.as_deref() != replaced {
                let why =
                    "the rename's reply was lost, and someone else has since changed the name";
                return Err(Error::os(why, Errno::BUSY));
            }
        }
        Ok(())
    }
}
