//! The two directions of a copy of a tree, and how each copies one regular file.
//!
//! For small files the number of calls is what counts:
//!
//! | | Version 4.1 | Version 3 |
//! |---|---|---|
//! | Get | 1 | 2: READ, GETATTR |
//! | Put, in a new folder that only its owner may write | 1 | 4: CREATE, WRITE, SETATTR, RENAME |
//! | Put of a new file elsewhere | 5, with a LOOKUP before the RENAME | 5 |

use std::{ffi::OsStr, io::Seek, os::unix::fs::MetadataExt};

use pinwise::{Error, Result};
use pinwise_files::{Source, Times, Unsynced, rules};
use pinwise_runtime::time::{take_within, yield_now};

use super::{
    entries::Copier,
    local::Local,
    remote::{Remote, at},
    side::{Side, Step},
    tally::{Meter, is_server_gone},
};
use crate::{
    Kind, Reader,
    attributes::time,
    operation::{Limits, Name, Node},
    put::{Draft, Plan},
    upload::{Pieces, fill},
    v4::{session::Sessions, store::Store},
};

pub(super) type SourceFolder<D> = <<D as Direction>::From as Side>::Folder;
pub(super) type TargetFolder<D> = <<D as Direction>::To as Side>::Folder;

/// A regular file that is to be copied.
pub(super) struct File<'a, D: Direction> {
    pub from: &'a SourceFolder<D>,
    pub name: &'a OsStr,
    /// As it was listed.
    pub node: Node,
    pub to: &'a TargetFolder<D>,
    pub target: &'a OsStr,
    /// The regular file that it replaces.
    pub old: Option<Node>,
    /// See [`Plan::is_private`].
    pub is_private: bool,
}

pub(super) struct Copied {
    pub bytes: u64,
    /// A local draft, which is still to be published.
    pub draft: Option<Unsynced>,
}

pub(super) trait Direction: Sized + 'static {
    type From: Side;
    type To: Side;

    fn copy(copier: &Copier<Self>, file: File<'_, Self>, meter: Meter) -> impl Step<Copied>;
}

/// The server's limit for one call is asked once. Another export of it with a lower one reads or writes short.
async fn piece<D: Direction>(
    copier: &Copier<D>,
    handle: &[u8],
    limit: fn(Limits) -> u64,
) -> Result<usize> {
    let ask = || copier.client.connection().piece_for(handle, limit);
    copier.piece.get_or_try_init(ask).await.copied()
}

pub(super) struct Get;

impl Direction for Get {
    type From = Remote;
    type To = Local;

    async fn copy(copier: &Copier<Self>, file: File<'_, Self>, mut meter: Meter) -> Result<Copied> {
        let error = match download(copier, &file, file.node.clone(), &mut meter).await {
            Err(error) if !is_server_gone(&error) && !copier.tally.is_stopped() => error,
            outcome => return outcome,
        };
        // The listing may be old. A file that was changed or replaced since then gets one more try.
        match copier.from.lookup(file.from, file.name).await {
            Ok(Some(now))
                if now.attributes.kind == Kind::File
                    && now.attributes.differ_from(&file.node.attributes) =>
            {
                download(copier, &file, now, &mut meter).await
            }
            _ => Err(error),
        }
    }
}

async fn download(
    copier: &Copier<Get>,
    file: &File<'_, Get>,
    node: Node,
    meter: &mut Meter,
) -> Result<Copied> {
    let piece = piece(copier, file.from, |limits| limits.read).await?;
    let mut draft = file.to.draft(file.target, node.attributes.mode, copier.maker)?;
    let mut reader = Reader::new(&copier.client, file.name.as_ref(), node, piece);
    let mut bytes = 0;
    loop {
        reader.advance().await?;
        let data = reader.current()?.unwrap_or_default();
        draft.write(data)?;
        bytes += data.len() as u64;
        meter.reach(bytes).map_err(|cause| Error::os("it is unfinished", cause))?;
        if bytes == reader.attributes().size {
            break;
        }
        // Behind a slow disk every piece is there already, and no other file would get a turn.
        yield_now().await;
    }
    draft.set_times(reader.attributes().times())?;
    Ok(Copied { bytes, draft: Some(draft) })
}

pub(super) struct Put;

impl Direction for Put {
    type From = Local;
    type To = Remote;

    async fn copy(copier: &Copier<Self>, file: File<'_, Self>, mut meter: Meter) -> Result<Copied> {
        let piece = piece(copier, file.to, |limits| limits.write).await?;
        let (source, metadata) = file.from.source(file.name)?;
        let source = if copier.read_once { source.read_once() } else { source };
        let mut source = source.watch(move |position| meter.reach(position));
        let times = Times {
            accessed: time(metadata.atime(), metadata.atime_nsec() as u32)?,
            modified: time(metadata.mtime(), metadata.mtime_nsec() as u32)?,
        };
        let pieces = Pieces::of(source.size(), piece);
        let mode = metadata.mode() & 0o777 & !copier.to.umask;
        let mut plan = Plan { mode, times: Some(times), pieces, is_private: file.is_private };
        let target = at(file.to, file.target);
        let client = &copier.client;
        // The other half of a piece leaves room for the names.
        let is_small = pieces.stable && pieces.size <= piece / 2;
        let needs_no_chmod = mode & rules::PRIVATE == rules::PRIVATE;
        if let Some(sessions) = &client.connection().sessions
            && file.is_private
            && is_small
            && needs_no_chmod
        {
            let stored = store(copier, sessions, target, &mut source, &plan, times).await?;
            if let Some(bytes) = stored {
                return Ok(Copied { bytes, draft: None });
            }
            source.rewind().map_err(|cause| Error::os("cannot read the source", cause))?;
            // The compound may have come as far as its rename.
            plan.is_private = false;
        }
        let draft = copier.maker.draft_name();
        let bytes = client.replace_at(target, file.old, draft, source, &plan).await?;
        Ok(Copied { bytes, draft: None })
    }
}

/// Tries to make a small file in one call. After `None` it is to be made step by step, which outlasts more
/// and names the cause of a refusal.
async fn store(
    copier: &Copier<Put>,
    sessions: &Sessions,
    target: Name<'_>,
    source: &mut Source,
    plan: &Plan,
    times: Times,
) -> Result<Option<u64>> {
    let connection = copier.client.connection();
    let size = plan.pieces.size;
    let mut buffer = take_within(&connection.rpc.pool(), size, connection.timeout).await?;
    if !fill(&mut buffer, size, source)? {
        return Ok(None);
    }
    let bytes = buffer.len() as u64;
    let mut draft = Draft::new(&copier.client, target.directory, copier.maker.draft_name());
    let data = buffer.freeze();
    let call = Store { draft: draft.at(), name: target.name, mode: plan.mode, times, data };
    match sessions.try_once(&call).await {
        Ok(Some(())) => {
            draft.forget();
            Ok(Some(bytes))
        }
        Err(error) if is_server_gone(&error) => Err(error),
        _ => {
            draft.remove().await;
            Ok(None)
        }
    }
}
