//! Whether a server's file may be replaced, and what its replacement takes over: owner, group, mode and ACL.
//!
//! It asks about the old file, and changes only the draft.

use std::fmt::Display;

use pinwise::{Error, ErrorKind, Result};
use pinwise_files::rules;
use rustix::io::Errno;

use crate::{
    acl::Acl,
    connection::Connection,
    operation::{GetAcl, GetAttributes, MayWrite, Node, SetAcl, SetAttribute, Setting},
    reader::check_regular,
    status::{self, is_refusal},
    v4::TestLock,
};

/// Who may do what with a file.
pub(crate) struct Rights {
    node: Node,
    acl: Option<Acl>,
}

/// `None` where the server, or the file system behind it, has no ACLs.
async fn acl_of(connection: &Connection, file: &[u8]) -> Result<Option<Acl>> {
    match connection.run(&GetAcl(file)).await {
        Err(error) if error.kind() == ErrorKind::Unsupported => Ok(None),
        Err(error) if status::is(&error, Errno::OPNOTSUPP) => Ok(None),
        found => found.map_err(|error| error.context("its ACL cannot be read")),
    }
}

/// Fails if anyone has locked `file`, as that program would go on writing a file with no name. Version 3
/// cannot ask: its locks belong to another protocol, NLM.
async fn check_unlocked(connection: &Connection, file: &[u8]) -> Result<()> {
    let Some(sessions) = &connection.sessions else { return Ok(()) };
    match sessions.run(&TestLock(file)).await {
        Err(error) if status::is(&error, Errno::BUSY) => Err(rules::locked()),
        // The server has no locks, or does not tell a caller who may only write the file.
        Err(error) if status::is(&error, Errno::OPNOTSUPP) => Ok(()),
        Err(error) if status::is(&error, Errno::ACCESS) => Ok(()),
        tested => tested.map_err(|error| error.context("its locks cannot be tested")),
    }
}

/// Says what the server's refusal means for the copy.
fn cannot_keep(what: impl Display, error: Error) -> Error {
    if is_refusal(&error) { rules::cannot_keep(what, error) } else { error }
}

impl Rights {
    /// It fails if the file must not be replaced.
    pub(crate) async fn of_replaceable(connection: &Connection, node: Node) -> Result<Self> {
        check_regular(&node.attributes)?;
        // A rename asks only for the right to write the directory.
        if !connection.run(&MayWrite(&node.handle)).await? {
            return Err(Error::os("it is write-protected, or its export is", Errno::ACCESS));
        }
        rules::check_one_name(node.attributes.links.into())?;
        check_unlocked(connection, &node.handle).await?;
        let acl = acl_of(connection, &node.handle).await?;
        Ok(Self { node, acl })
    }

    pub(crate) fn handle(&self) -> &[u8] {
        &self.node.handle
    }

    /// Whether the mode says all.
    fn is_plain(&self) -> bool {
        let bits = self.node.attributes.mode & 0o077;
        self.acl.as_ref().is_none_or(|acl| acl.as_mode == Some(bits))
    }

    fn suits_any_group(&self) -> bool {
        self.is_plain() && rules::suits_any_group(self.node.attributes.mode)
    }

    /// Gives `draft` the owner and the group. This comes first, so that a refusal costs no transfer.
    pub(crate) async fn give_owners(&self, connection: &Connection, draft: &[u8]) -> Result<()> {
        let old = &self.node.attributes;
        let own = connection.run(&GetAttributes(draft)).await?;
        if own.owner != old.owner {
            (connection.run(&SetAttribute(draft, Setting::Owner(&old.owner))).await)
                .map_err(|error| cannot_keep(format_args!("owner {:?}", old.owner), error))?;
        }
        if own.group != old.group
            && let Err(error) =
                connection.run(&SetAttribute(draft, Setting::Group(&old.group))).await
            && !(is_refusal(&error) && self.suits_any_group())
        {
            return Err(cannot_keep(format_args!("group {:?}", old.group), error));
        }
        Ok(())
    }

    /// Gives `draft` the permissions, without set-id bits, which a write would have cleared.
    pub(crate) async fn give_access(&self, connection: &Connection, draft: &[u8]) -> Result<()> {
        let old = &self.node.attributes;
        let own = connection.run(&GetAttributes(draft)).await?;
        if own.owner != old.owner || (own.group != old.group && !self.suits_any_group()) {
            return Err(rules::changed_hands());
        }
        // A mode would bring the entries of the directory's default ACL into force.
        let has_inherited =
            acl_of(connection, draft).await?.is_some_and(|acl| acl.as_mode.is_none());
        if self.is_plain() && !has_inherited {
            return set_mode(connection, draft, own.mode, old.mode & 0o777).await;
        }
        let Some(acl) = &self.acl else {
            return Err(rules::irreplaceable("it has no ACL, and a new file inherits one"));
        };
        // This sets the mode too. Setting that afterwards could widen the ACL, or on some servers drop it.
        connection.run(&SetAcl(draft, acl)).await.map_err(|error| cannot_keep("ACL", error))?;
        if !acl_of(connection, draft).await?.is_some_and(|found| found.grants_as(acl)) {
            return Err(rules::irreplaceable("the server does not give a new file the same ACL"));
        }
        Ok(())
    }
}

/// Gives a new file the set-id bits of `mode`, and takes back the owner's bits that it had only to be
/// written. It adds no permission, as a default ACL may have withheld some.
pub(crate) async fn finish_new(connection: &Connection, draft: &[u8], mode: u32) -> Result<()> {
    let own = connection.run(&GetAttributes(draft)).await?.mode;
    let borrowed = rules::PRIVATE & !mode;
    set_mode(connection, draft, own, (own & !borrowed) | (mode & 0o7000)).await
}

async fn set_mode(connection: &Connection, draft: &[u8], from: u32, to: u32) -> Result<()> {
    if from == to { Ok(()) } else { connection.run(&SetAttribute(draft, Setting::Mode(to))).await }
}
